"""Django's database connections during a run.

A run never gets a connection that is broken, or that an earlier run left in a transaction or changed. Within that rule
a thread keeps its connections from one run to the next, since opening one costs many times what a short task does.
"""

import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from django.db import Error, connections
from django.db.backends.signals import connection_created
from django.dispatch import receiver

from scheduler.integrations.django.private_names import own_sync_thread, reset_postgresql_session

# How long past CONN_MAX_AGE a connection serves runs that follow one another.
_EXTRA_SECONDS = 10
_SQLITE_WAIT_SECONDS = 300
_DATA_STATEMENT = re.compile(r"\(*(SELECT\s.*\sFROM|INSERT|UPDATE|DELETE|SAVEPOINT|RELEASE|ROLLBACK TO)\s", re.I | re.S)
_SESSION_STATE = re.compile(r"(?<!@)@(?!@)|_LOCK\s*\(|;\s*\S", re.I)

_in_run = ContextVar("hookcron_django_run", default=False)
_thread = threading.local()


@contextmanager
def run_connections() -> Iterator[None]:
    callers = {database.alias for database in connections.all(initialized_only=True) if database.in_atomic_block}
    idle = vars(_thread).pop("idle", None)
    kept = [] if idle is None else idle.take()
    _drop_unless(lambda database: database.alias in callers or (database in kept and database.is_usable()))
    token = _in_run.set(True)
    try:
        # An async callback's ORM calls get a thread, and so connections, of their own.
        with own_sync_thread(lambda: _drop_unless(lambda database: False)):
            yield
    finally:
        _in_run.reset(token)
        left = _drop_unless(lambda database: database.alias in callers or _make_as_new(database))
        if kept := [database for database in left if database.alias not in callers]:
            _thread.idle = _IdleConnections(kept)


class _IdleConnections:
    """A thread's connections between two runs. They are closed if the thread or the process ends first."""

    def __init__(self, databases: list[Any]) -> None:
        self._databases = databases
        self._closer = weakref.finalize(self, _close_idle, databases, os.getpid())

    def take(self) -> list[Any]:
        return self._databases if self._closer.detach() else []


def _close_idle(databases: list[Any], pid: int) -> None:
    for database in databases if os.getpid() == pid else ():  # A forked child must leave its parent's alone.
        database.inc_thread_sharing()
        with suppress(Error):
            database.close()


def _drop_unless(keep: Callable[[Any], bool]) -> list[Any]:
    """Returns this thread's connections that are left. Django's object goes too, since a run may have changed it."""
    left = []
    for database in connections.all(initialized_only=True):
        if database.connection is not None and keep(database):
            left.append(database)
        else:
            with suppress(Error):  # The server has gone, which is no failure of the run.
                database.close()
            del connections[database.alias]
    return left


def _make_as_new(database: Any) -> bool:
    """False where that cannot be done for certain, or would cost as much as connecting again."""
    if (
        not type(database).__module__.startswith("django.")  # Another backend may remember what it has set.
        or database.settings_dict["OPTIONS"].get("pool")
        or not database.autocommit
        or database.errors_occurred
        or (database.close_at is not None and time.monotonic() > database.close_at + _EXTRA_SECONDS)
    ):
        return False
    if database.vendor == "postgresql":
        return reset_postgresql_session(database)
    return bool(database.execute_wrappers == [_watch_mysql_session])


def _watch_mysql_session(execute: Callable[..., Any], sql: str, params: Any, many: bool, context: Any) -> Any:
    """MySQL's drivers cannot reset a session, so this wrapper marks one that nothing has changed, by being there."""
    database = context["connection"]
    harmless = isinstance(sql, str) and _DATA_STATEMENT.match(sql) and not _SESSION_STATE.search(sql)
    if not harmless:
        database.execute_wrappers.remove(_watch_mysql_session)
    return execute(sql, params, many, context)


@receiver(connection_created)
def _prepare(connection: Any, **_: Any) -> None:
    if not _in_run.get():
        return
    if connection.vendor == "mysql" and _watch_mysql_session not in connection.execute_wrappers:
        connection.execute_wrappers.insert(0, _watch_mysql_session)  # First, since Django removes the last.
    elif connection.vendor == "sqlite":
        # Runs go side by side, and SQLite has one writer. A transaction that has read cannot wait for its turn to
        # write, so each takes the write lock as it begins. No page waits for a run, so it can wait long.
        connection.transaction_mode = connection.transaction_mode or "IMMEDIATE"
        seconds = max(_SQLITE_WAIT_SECONDS, connection.settings_dict["OPTIONS"].get("timeout", 0))
        connection.connection.execute(f"PRAGMA busy_timeout = {int(1000 * seconds)}")
