"""Django's database connections during a run.

A run never gets a connection that is broken, or that an earlier run left in a transaction or changed. Within that rule
a thread keeps its connections from one run to the next, since opening one costs many times what a short task does.
"""

import os
import re
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from operator import attrgetter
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
_SQLITE_DATA_ACTIONS = {
    getattr(sqlite3, f"SQLITE_{name}")
    for name in ("SELECT", "READ", "RECURSIVE", "FUNCTION", "INSERT", "UPDATE", "DELETE", "TRANSACTION", "SAVEPOINT")
}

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
    return any(isinstance(each, _Watch) and each.finds_unchanged(database) for each in database.execute_wrappers)


class _Watch:
    """An execute wrapper for a session that its driver cannot reset. It tells whether anything has changed it."""

    def __init__(self) -> None:
        self._changed = False

    def finds_unchanged(self, database: Any) -> bool:
        return not self._changed and database.execute_wrappers == [self]


class _MySQLWatch(_Watch):
    def __call__(self, execute: Callable[..., Any], sql: str, params: Any, many: bool, context: Any) -> Any:
        if not (isinstance(sql, str) and _DATA_STATEMENT.match(sql)) or _SESSION_STATE.search(sql):
            self._changed = True
        return execute(sql, params, many, context)


class _SQLiteWatch(_Watch):
    """SQLite tells an authorizer what each new statement does, also one that is given to the bare driver."""

    def __init__(self, raw: sqlite3.Connection) -> None:
        super().__init__()
        self._at_first = _sqlite_state(raw)
        self._cursors: weakref.WeakSet[sqlite3.Cursor] = weakref.WeakSet()
        raw.set_authorizer(self._note)

    def __call__(self, execute: Callable[..., Any], sql: str, params: Any, many: bool, context: Any) -> Any:
        self._cursors.add(context["cursor"].cursor)
        return execute(sql, params, many, context)

    def finds_unchanged(self, database: Any) -> bool:
        try:
            for cursor in self._cursors:  # One that is half read holds a lock, or a snapshot that later runs would see.
                cursor.close()
            return super().finds_unchanged(database) and _sqlite_state(database.connection) == self._at_first
        except sqlite3.Error:  # The run has closed the bare connection.
            return False

    def _note(self, action: int, *_: object) -> int:
        self._changed |= action not in _SQLITE_DATA_ACTIONS
        return sqlite3.SQLITE_OK


_sqlite_state = attrgetter("in_transaction", "isolation_level", "row_factory", "text_factory")


@receiver(connection_created)
def _prepare(connection: Any, **_: Any) -> None:
    if not _in_run.get() or connection.vendor not in ("mysql", "sqlite"):
        return
    if connection.vendor == "sqlite":
        # Runs go side by side, and SQLite has one writer. A transaction that has read cannot wait for its turn to
        # write, so each takes the write lock as it begins. No page waits for a run, so it can wait long.
        connection.transaction_mode = connection.transaction_mode or "IMMEDIATE"
        seconds = max(_SQLITE_WAIT_SECONDS, connection.settings_dict["OPTIONS"].get("timeout", 0))
        connection.connection.execute(f"PRAGMA busy_timeout = {int(1000 * seconds)}")
    watch = _MySQLWatch() if connection.vendor == "mysql" else _SQLiteWatch(connection.connection)
    others = [each for each in connection.execute_wrappers if not isinstance(each, _Watch)]
    connection.execute_wrappers[:] = [watch, *others]  # First, since Django removes the last.
