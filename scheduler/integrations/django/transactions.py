"""``atomic()``, as scheduling and fencing see it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from os.path import realpath
from typing import Any

import sqlalchemy as sa
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.transaction import TransactionManagementError, atomic

from scheduler.execution.current_run import current_run, state_of
from scheduler.integrations.django import outbox
from scheduler.integrations.django.databases import drivername
from scheduler.integrations.django.private_names import has_own_atomic_block
from scheduler.services import Services
from scheduler.store import Store
from scheduler.store.connection.session import lend


class Transaction:
    def __init__(self, database: Any, services: Services) -> None:
        self._database = database
        self._services = services

    def lend(self) -> AbstractContextManager[sa.Connection | None]:
        return _lent(self._database, self._services.store)

    def on_commit(self, write: Callable[[], object]) -> None:
        self._database.on_commit(write)

    def defer(self, write: Mapping[str, Any]) -> None:
        services = self._services
        if services.registry.under_test():  # That store ends with the process, and tests count their queries.
            self.on_commit(lambda: services.writes.make_deferred([write]))
        else:
            outbox.add(services, self._database, write)
            self.keep(write)
            self._after_commit(partial(outbox.move, services, self._database.alias))

    def keep(self, thing: object) -> None:
        self._after_commit(lambda: thing)

    def _after_commit(self, call: Callable[[], object]) -> None:
        """With autocommit off, Django takes a callback only in a block, and calls it once autocommit is on again."""
        with atomic(self._database.alias, savepoint=False):
            self._database.on_commit(call)


@contextmanager
def _lent(database: Any, store: Store) -> Iterator[sa.Connection | None]:
    name = drivername(database)
    # SQLite has one writer, so any other connection to Django's own file would wait for this transaction.
    if database.vendor == "sqlite" and realpath(database.settings_dict["NAME"]) == store.database.label:
        name = "sqlite+pysqlite"
    database.validate_no_broken_transaction()
    if name is None or database.vendor not in store.dialect.names:
        yield None
        return
    # The caller expects Django's errors, and a transaction that knows when it is broken.
    with database.wrap_database_errors:
        try:
            yield _connection(database, name)
        except sa.exc.DBAPIError as error:
            vars(database).pop("_hookcron_lent", None)
            database.needs_rollback = database.in_atomic_block
            raise (error.orig or error) from None


def _connection(database: Any, name: str) -> sa.Connection:
    """Kept as long as Django keeps its own, since the store remembers on it where it leads."""
    database.ensure_connection()
    raw, lent = vars(database).get("_hookcron_lent", (None, None))
    if raw is not database.connection:
        lent = lend(name, database.connection, database.alias)
        database._hookcron_lent = (database.connection, lent)
    connection: sa.Connection = lent
    return connection


def open_transaction(alias: str, services: Services) -> Transaction | None:
    """Of several, the one on the store's alias, else the default's, else the first."""
    inside = [database for database in connections.all(initialized_only=True) if _in_transaction(database)]
    inside.sort(key=lambda database: (database.alias != alias, database.alias != DEFAULT_DB_ALIAS))
    return Transaction(inside[0], services) if inside else None


def _in_transaction(database: Any) -> bool:
    if not database.in_atomic_block:
        return database.connection is not None and not database.autocommit
    # A TestCase's own blocks never commit, and the code under test does not know of them.
    return has_own_atomic_block(database)


def fence(using: str = DEFAULT_DB_ALIAS) -> None:
    """``current_run().fence`` for the ``atomic()`` block that is open. Raises RunDisplaced, which rolls it back."""
    run, database = current_run(), connections[using]
    if not database.in_atomic_block:
        raise TransactionManagementError("fence() guards a transaction: call it inside atomic()")
    with _lent(database, state_of(run).store) as connection:
        run.fence(connection)
