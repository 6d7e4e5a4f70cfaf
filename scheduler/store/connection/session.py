"""A connection as the store's queries see it: one of our own, or one that a caller lent."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Protocol, TypeVar

import sqlalchemy as sa

from scheduler.errors import StoreUnavailable
from scheduler.store.connection.watchdog import Watchdog

T = TypeVar("T")
Parameters = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


class Contended(StoreUnavailable):
    """Another transaction was in the way. Ours was rolled back, and the connection is sound."""


class Refused(StoreUnavailable):
    """The database will refuse this statement however often it is sent, as for lack of a right."""


class SessionSource(Protocol):
    """What a session knows of the ``Database`` that made it, which imports this module and the dialects."""

    label: str
    schema: str | None
    errors: tuple[type[Exception], ...]

    @property
    def dialect(self) -> Any: ...  # Dialects take sessions. For its type, ask the Database or the Store.

    @property
    def schema_map(self) -> dict[None, str] | None: ...

    def name(self, session: "OwnSession | None" = None) -> str: ...

    def session(self) -> AbstractContextManager["OwnSession"]: ...

    def table_sql(self, table: sa.Table) -> str: ...

    def watchdog(self) -> Watchdog | None: ...

    def explain(self, error: Exception) -> StoreUnavailable: ...


class Session:
    """Inside somebody else's transaction: they commit, and the database's errors are theirs to handle."""

    lent = True

    def __init__(self, database: SessionSource, connection: sa.Connection) -> None:
        self.database = database
        self.connection = connection

    def execute(self, statement: sa.Executable, parameters: Parameters = None) -> "sa.CursorResult[*tuple[Any, ...]]":
        # The caller's own map is about the caller's tables.
        options = {"schema_translate_map": self.database.schema_map}
        return self.connection.execute(statement, parameters, execution_options=options)

    def run_blocking(self, work: Callable[[], T]) -> T:
        """Does blocking work of our own, off the event loop if the caller's connection is on one."""
        if not self.connection.dialect.is_async:
            return work()
        import asyncio

        # SQLAlchemy has no public way to await inside run_sync. tests/test_private_names.py watches this one.
        from sqlalchemy.util import await_only

        return await_only(asyncio.to_thread(work))


class OwnSession(Session):
    """In autocommit mode, so that a lone statement leaves no row locked if this process freezes.

    It never reconnects: a lock that it held would be gone unnoticed.
    """

    lent = False

    def __init__(self, database: SessionSource, connection: sa.Connection, patience: float) -> None:
        super().__init__(database, connection)
        raw: Any = connection.connection.dbapi_connection
        self.raw: Any = raw
        self.mutex = threading.RLock()
        self.closed = False
        self.reusable = True
        self.fuses = False  # Whether it takes the dialect's fused request.
        self._patience = patience
        self._watchdog = database.watchdog()
        self._cursor = raw.cursor()

    def execute(self, statement: sa.Executable, parameters: Parameters = None) -> "sa.CursorResult[*tuple[Any, ...]]":
        return self._watched(self.connection.execute, statement, parameters)

    def run(self, sql: str, *parameters: Mapping[str, Any]) -> Any:
        """Straight to the driver, for the statements that every run pays for. Returns the cursor."""
        if self._watchdog is None:
            self._cursor.execute(sql, *parameters)
        else:
            self._watched(self._cursor.execute, sql, *parameters)
        return self._cursor

    def next_result(self) -> Any:
        """Of a request with several statements. Returns the cursor."""
        self._watched(self._cursor.nextset)
        return self._cursor

    def _watched(self, call: Callable[..., T], *args: Any) -> T:
        if self._watchdog is None:
            return call(*args)
        self._watchdog.watch(self.raw, self._patience)
        try:
            return call(*args)
        finally:
            self._watchdog.forget(self.raw)

    @contextmanager
    def use(self) -> Iterator["OwnSession"]:
        """One thread at a time, with the driver's errors turned into ours."""
        with self.mutex:
            if self.closed:
                raise StoreUnavailable(f"the connection to {self.database.label} was lost")
            try:
                yield self
            except self.database.errors as error:
                failure = self.database.explain(error)
                if not isinstance(failure, Contended):
                    self.close(broken=True)
                raise failure from error

    @contextmanager
    def transaction(self, begin: str | None = None, *parameters: Mapping[str, Any]) -> Iterator[None]:
        """``begin`` is a request that opens it and does more besides."""
        try:  # A signal's exception may come just after the request has succeeded.
            self.run(begin or self.database.dialect.begin, *parameters)
            yield
            self.run("COMMIT")
        except BaseException:
            try:
                self.run("ROLLBACK")
            except Exception:
                self.close(broken=True)
            raise

    def close(self, *, broken: bool = False) -> None:
        with self.mutex:
            if self.closed:
                return
            self.closed = True
            with suppress(*self.database.errors):
                self._cursor.close()
            if broken or not self.reusable:
                self.connection.invalidate()
            with suppress(*self.database.errors):  # Its rollback may find the connection lost, with nothing to undo.
                self.connection.close()
