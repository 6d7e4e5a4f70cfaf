"""Connections to one database: pooled for short work, dedicated for a lock."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import sqlalchemy as sa

from scheduler.errors import ConfigurationError, StoreUnavailable
from scheduler.store.connection import forks
from scheduler.store.connection.session import DEADLOCK_TRIES, Contended, OwnSession, Refused, cause_of
from scheduler.store.connection.url_options import tls_advice
from scheduler.store.connection.urls import label, parse_url
from scheduler.store.connection.watchdog import Watchdog
from scheduler.store.dialects import dialect_for
from scheduler.system.forks import PerProcess, is_out_of_descriptors
from scheduler.system.platforms import INTERRUPTED_SOCKET_ERRORS

T = TypeVar("T")

_STATEMENT_SECONDS = 60
_SET_UP_SECONDS = 10
_PING_SECONDS = 5


class Database:
    def __init__(self, given: str | sa.URL | sa.Engine, wait_timeout: float, objection: str | None = None) -> None:
        """With an ``objection``, every use raises that as a ConfigurationError."""
        self._objection = objection
        self.url = parse_url(given)
        self.label = label(self.url)
        self.dialect = dialect_for(self.url, wait_timeout)
        self._source = given if isinstance(given, sa.Engine) and self.dialect.is_server else None
        # Where the Engine's schema_translate_map puts the tables. None leaves that to the connection.
        options = {} if self._source is None else self._source.get_execution_options()
        self.schema: str | None = (options.get("schema_translate_map") or {}).get(None)
        self._name: str | None = None
        self._watchdogs = PerProcess(lambda: Watchdog(self.dialect.descriptor))
        self._setting_up = threading.local()  # ``raw`` is the new connection that this thread is opening.
        self._pools = PerProcess(self._make_pool)
        engine = self._pools.get().engine
        driver = engine.dialect.loaded_dbapi
        self.engine_dialect = engine.dialect
        self.errors: tuple[type[Exception], ...] = (sa.exc.DBAPIError, driver.Error)

    def table_sql(self, table: sa.Table) -> str:
        """A table's quoted name, with its schema, for raw SQL with parameters. Ask once the store is ready."""
        quote = self.engine_dialect.identifier_preparer.quote
        return ".".join(quote(part) for part in (self.schema, table.name) if part is not None)

    def watchdog(self) -> Watchdog | None:
        return self._watchdogs.get() if self.dialect.is_server else None

    def name(self, session: OwnSession | None = None) -> str:
        """As the server knows it, however the URL spells it."""
        if self._name is None:
            with self.session() if session is None else session as reader:
                self._name = str(reader.run(self.dialect.database_name_sql).fetchone()[0])
        return self._name

    @contextmanager
    def session(self) -> Iterator[OwnSession]:
        session = self._connect(_STATEMENT_SECONDS)
        try:
            with session:
                yield session
        finally:
            session.close()

    def write(self, work: Callable[[OwnSession], T], *, one_statement: bool = False) -> T:
        """One transaction, tried again when the server rolls it back to end a deadlock.

        If only ``one_statement`` of the work writes, that is a transaction by itself.
        """
        tries = 0
        while True:
            try:
                with self.session() as session, nullcontext() if one_statement else session.transaction():
                    return work(session)
            except Contended as error:
                tries += 1
                if tries == DEADLOCK_TRIES or not self.dialect.is_deadlock(cause_of(error.__cause__)):
                    raise
                time.sleep(random.uniform(0, 0.01 * tries))

    def dedicated(self, timeout: float) -> OwnSession:
        """A connection that never returns to the pool, where its locks would live on."""
        session = self._connect(timeout)
        session.reusable = not self.dialect.is_server
        try:
            with session:
                self.dialect.dedicate(session)
        except BaseException:
            session.close()
            raise
        return session

    def is_failure(self, error: Exception) -> bool:
        """Whether the error is the database's or the connection's, and so one to ``explain``."""
        return isinstance(error, self.errors) or self.dialect.is_garbled(error)

    def explain(self, error: Exception) -> StoreUnavailable:
        cause = cause_of(error)
        detail = " ".join(str(cause).split()) or type(cause).__name__
        if self.dialect.is_contention(cause):
            return Contended(f"the database at {self.label} is held up by another transaction: {detail}")
        if self.dialect.is_refusal(cause):
            return Refused(f"the database at {self.label} refused a statement: {detail}")
        if self.dialect.is_garbled(cause):
            detail = f"its answer could not be read ({detail})"
        elif is_out_of_descriptors():
            detail = f"this process has run out of file descriptors, which a job may be leaking ({detail})"
        return StoreUnavailable(f"cannot use the database at {self.label}: {detail}")

    def close(self) -> None:
        self._pools.get().engine.dispose()

    def _connect(self, timeout: float) -> OwnSession:
        if self._objection is not None:
            raise ConfigurationError(self._objection)
        pool = self._pools.get()
        try:
            connection = self._open(pool.engine)
            if self.schema is not None:
                connection.execution_options(schema_translate_map={None: self.schema})
            return pool.track(OwnSession(self, connection, timeout))
        except sa.exc.InvalidRequestError as error:  # The pool gives up when two pings in a row fail.
            raise StoreUnavailable(f"cannot use the database at {self.label}: new connections are dropped") from error
        except Exception as error:
            if self.is_failure(error) or isinstance(error, INTERRUPTED_SOCKET_ERRORS):
                raise self.explain(error) from error
            raise

    def _open(self, engine: sa.Engine) -> sa.Connection:
        try:
            return engine.connect()
        except (TypeError, ValueError, AttributeError, NotImplementedError, sa.exc.ProgrammingError) as error:
            # This is how drivers refuse an option, before they connect.
            cause = cause_of(error)
            from_server = self.dialect.is_refusal(cause) or self.dialect.is_garbled(cause)
            if self._source is not None or not self.url.query or from_server:
                raise
            raise ConfigurationError(
                f"an option in the URL of {self.label} does not suit {engine.driver} ({' '.join(str(cause).split())}): "
                f"leave it out; for TLS write {tls_advice(engine.name == 'postgresql')}"
            ) from None
        finally:
            if (raw := vars(self._setting_up).pop("raw", None)) is not None:
                self._watchdogs.get().forget(raw)

    def _make_pool(self) -> forks.Pool:
        for inherited in self._pools.inherited():
            inherited.disown()
        options = self.dialect.engine_options(self.url)
        if self._source is not None:
            options = {"creator": _creator(self._source)}
        try:
            engine = sa.create_engine(
                self.url,
                poolclass=sa.QueuePool,
                pool_size=2,
                max_overflow=-1,
                pool_reset_on_return=None,
                isolation_level="AUTOCOMMIT",
                hide_parameters=True,
                **options,
            )
        except ImportError as error:
            fix = "hookcron[postgres]" if self.url.get_driver_name() == "psycopg" else "it"
            raise ConfigurationError(f"the driver for {self.label} is missing ({error}): install {fix}") from None
        except (sa.exc.ArgumentError, ValueError, TypeError) as error:
            raise ConfigurationError(f"the options in the URL of {self.label} are wrong: {error}") from None
        pool = forks.Pool(engine, self.dialect)
        if self.dialect.is_server:
            sa.event.listen(engine, "connect", self._watch_set_up, insert=True)
            sa.event.listen(engine, "checkout", self._ping)
        return pool

    def _watch_set_up(self, raw: Any, record: Any) -> None:
        """A driver's connect timeout ends at the handshake. ``_open`` ends this watch, however the set-up goes."""
        self._setting_up.raw = raw
        self._watchdogs.get().watch(raw, _SET_UP_SECONDS)

    def _ping(self, raw: Any, record: Any, proxy: Any) -> None:
        """SQLAlchemy's own pre-ping would wait for ever on a silent server."""
        watchdog = self._watchdogs.get()
        watchdog.watch(raw, _PING_SECONDS)
        try:
            self._pools.get().engine.dialect.do_ping(raw)
        except self.errors + INTERRUPTED_SOCKET_ERRORS as error:
            raise sa.exc.InvalidatePoolError from error
        finally:
            watchdog.forget(raw)


def _creator(source: sa.Engine) -> Callable[[], Any]:
    """Connects as the user's engine does (TLS, tokens), yet takes nothing from its pool."""
    pool = source.pool.recreate()

    def connect() -> Any:
        proxy = pool.connect()
        proxy.detach()
        assert proxy.dbapi_connection is not None
        proxy.dbapi_connection.rollback()
        return proxy.dbapi_connection

    return connect
