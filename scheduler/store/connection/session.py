"""A connection as the store's queries see it: one of our own, or one that a caller lent."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from typing import Any, Protocol, TypeVar

import sqlalchemy as sa

from scheduler.errors import StoreUnavailable
from scheduler.store.connection.watchdog import Watchdog
from scheduler.system.platforms import INTERRUPTED_SOCKET_ERRORS

T = TypeVar("T")
Parameters = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None

DEADLOCK_TRIES = 20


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

    def name(self, session: "OwnSession | None" = None) -> str: ...

    def session(self) -> AbstractContextManager["OwnSession"]: ...

    def table_sql(self, table: sa.Table) -> str: ...

    def watchdog(self) -> Watchdog | None: ...

    def is_failure(self, error: Exception) -> bool: ...

    def explain(self, error: Exception) -> StoreUnavailable: ...


class Session:
    """Inside somebody else's transaction: they commit, and the database's errors are theirs to handle."""

    lent = True

    def __init__(self, database: SessionSource, connection: sa.Connection) -> None:
        self.database = database
        self.connection = connection
        self.schema = database.schema  # Qualifies the tables' names. ``StoreBase.borrow`` always sets one.

    def execute(self, statement: sa.Executable, parameters: Parameters = None) -> "sa.CursorResult[*tuple[Any, ...]]":
        # The caller's own map is about the caller's tables.
        options = {"schema_translate_map": {None: self.schema}}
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

    def __init__(self, database: SessionSource, connection: sa.Connection, timeout: float) -> None:
        super().__init__(database, connection)
        raw: Any = connection.connection.dbapi_connection
        self.raw: Any = raw
        self.mutex = threading.RLock()
        self.closed = False
        self.reusable = True
        self.takes_several = False  # statements in one request
        self.locks: set[bytes] = set()  # The server's locks that it holds.
        self.held_up_at = 0.0  # When we last asked something, and were told that another transaction is in the way.
        self._timeout = timeout
        self._in_transaction = False
        self._watchdog = database.watchdog()
        self._cursor = raw.cursor()

    def execute(self, statement: sa.Executable, parameters: Parameters = None) -> "sa.CursorResult[*tuple[Any, ...]]":
        return self._watched(self.connection.execute, statement, parameters)

    def run(self, sql: str, *values: Sequence[Any]) -> Any:
        """Straight to the driver, for the statements that every run pays for. Returns the cursor."""
        if self._watchdog is None:
            self._cursor.execute(sql, *values)
        else:
            self._watched(self._cursor.execute, sql, *values)
        return self._cursor

    def run_together(self, statements: Sequence[str]) -> list[tuple[int, int]]:
        """In one request where the connection allows it. Returns the row count and first new id of each."""
        cursor = self._cursor
        if not self.takes_several:
            return [(self.run(statement).rowcount, cursor.lastrowid) for statement in statements]

        def send() -> list[tuple[int, int]]:
            cursor.execute("; ".join(statements))
            results = [(cursor.rowcount, cursor.lastrowid)]
            while cursor.nextset():
                results.append((cursor.rowcount, cursor.lastrowid))
            return results

        return self._watched(send)

    def _watched(self, call: Callable[..., T], *args: Any) -> T:
        if self._watchdog is None:
            return call(*args)
        tries = 1
        while True:
            self._watchdog.watch(self.raw, self._timeout)
            try:
                return call(*args)
            except INTERRUPTED_SOCKET_ERRORS as error:
                raise sa.exc.OperationalError(None, None, error) from error
            except self.database.errors as error:
                # On a cluster even a lone statement can lose to another node's commit, and has then done nothing.
                dialect = self.database.dialect
                lost = dialect.is_cluster and not self._in_transaction and dialect.is_deadlock(cause_of(error))
                if not lost or tries == DEADLOCK_TRIES:
                    raise
                tries += 1
            finally:
                self._watchdog.forget(self.raw)

    def __enter__(self) -> "OwnSession":
        """One thread at a time, with the driver's errors turned into ours."""
        self.mutex.acquire()
        if self.closed:
            self.mutex.release()
            raise StoreUnavailable(f"the connection to {self.database.label} was lost")
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if isinstance(error, Exception) and self.database.is_failure(error):
                failure = self.database.explain(error)
                # One refused row must not cost every run its lock.
                if not (isinstance(failure, Contended) or (isinstance(failure, Refused) and self.locks)):
                    self.close(broken=True)
                raise failure from error
        finally:
            self.mutex.release()

    @contextmanager
    def transaction(self, *, begin: bool = True) -> Iterator[None]:
        """Without ``begin``, the block's first request must open it."""
        try:  # A signal's exception may come just after the request has succeeded.
            self._in_transaction = True
            if begin:
                self.run(self.database.dialect.begin)
            yield
            self.run("COMMIT")
        except BaseException:
            try:
                self.run("ROLLBACK")
            except Exception:
                self.close(broken=True)
            raise
        finally:
            self._in_transaction = False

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


def cause_of(error: BaseException | None) -> BaseException | None:
    """The driver's error, without SQLAlchemy's wrapping."""
    return error.orig if isinstance(error, sa.exc.DBAPIError) else error


class _Lent:
    """Only its owner may end the transaction or the connection."""

    __slots__ = ("_raw",)

    def __init__(self, raw: Any) -> None:
        self._raw = raw

    def __getattr__(self, name: str) -> Any:
        return getattr(self._raw, name)

    def _leave_to_owner(self) -> None:
        pass

    commit = rollback = close = _leave_to_owner


def lend(drivername: str, raw: Any, server: str) -> sa.Connection:
    """Makes a framework's own connection into one that ``StoreBase.borrow`` takes.

    ``server`` is any name that tells this database apart from the caller's others.
    """
    engine, lent = _engine(drivername, server), _Lent(raw)
    connection = sa.Connection(engine, sa.NullPool(lambda: lent).connect())
    if engine.dialect.default_schema_name is None:
        engine.dialect.initialize(connection)  # It only reads: the server's version, and the like.
    return connection


@cache
def _engine(drivername: str, server: str) -> sa.Engine:
    """Not from create_engine, which would change each connection's settings."""
    url = sa.URL.create(drivername)
    kind: Any = url.get_dialect()
    options = {"use_native_hstore": False} if url.get_backend_name() == "postgresql" else {}
    never_used: Any = None
    return sa.Engine(
        sa.NullPool(lambda: never_used), kind(dbapi=kind.import_dbapi(), **options), url, hide_parameters=True
    )
