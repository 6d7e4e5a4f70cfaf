"""What all queries build on: a database whose schema is ready, its time, and the transactions of callers."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import sqlalchemy as sa

from scheduler.domain.settings import Settings
from scheduler.domain.times import parse_instant
from scheduler.errors import ConfigurationError, InvalidInput, StoreUnavailable
from scheduler.store.connection.database import Database
from scheduler.store.connection.session import OwnSession, Session
from scheduler.store.dialects.base import chunks
from scheduler.store.migrations import ensure_schema, migrate_inside, read_schema
from scheduler.store.schema import Tables
from scheduler.system.logs import logger

T = TypeVar("T")

_PAGE = 500


class StoreBase:
    def __init__(self, database: Database, settings: Settings) -> None:
        self.database = database
        self.dialect = database.dialect
        dialect = self.dialect
        self.tables = Tables(settings.table_prefix, dialect.names[0], dialect.table_options, dialect.encoding)
        self.heartbeat = settings.heartbeat
        self.late_after = settings.late_after
        self.rewinds_seen = 0  # How often this process has found that the store lost commits.
        # Hears the hook and due time of each one-off, retry and snooze that this process stores, before its commit.
        self.on_stored: Callable[[Session, str, int], None] = lambda session, hook, due_at: None
        self.clock = settings.clock
        self._id: str | None = None

    def ready(self) -> str:
        """Sets the schema up if need be, and returns the store's id."""
        store_id = self._id
        if store_id is None:
            new_file = not self.dialect.is_server and not os.path.exists(self.database.label)
            store_id, migrated = ensure_schema(self.database, self.tables)
            self._id = store_id
            if new_file:
                logger.info("created the store %s", self.database.label)
            elif migrated:
                self._after_migration()
        return store_id

    def _after_migration(self) -> None:
        """For the rows that the new columns leave to be filled in."""

    @contextmanager
    def session(self) -> Iterator[OwnSession]:
        self.ready()
        try:
            with self.database.session() as session:
                yield session
        except StoreUnavailable:
            self._id = None  # It may come back as another database, or an empty one.
            raise

    def read(self, work: Callable[[OwnSession], T]) -> T:
        with self.session() as session:
            return work(session)

    def pages(
        self,
        query: Any,
        after: Callable[[Any], sa.ColumnElement[bool]],
        *,
        size: int | None = None,
        session: Session | None = None,
    ) -> Iterator[Any]:
        """An ordered query's rows, with no connection held between pages. ``after`` selects what follows a row."""
        page = query = query.limit(size := min(size or _PAGE, _PAGE))
        while True:
            with self.session() if session is None else nullcontext(session) as reader:
                rows = reader.execute(page).all()
            yield from rows
            if len(rows) < size:
                return
            page = query.where(after(rows[-1]))

    def is_behind(self, session: Session) -> bool:
        """Whether the session is a caller's, whose plain reads may come from an old snapshot."""
        return session.lent and self.dialect.reads_from_snapshot

    def committed(self, session: Session, query: sa.Executable) -> list[Any]:
        """The rows as they are now, for a query about what the session itself has not written."""
        if not self.is_behind(session):
            return list(session.execute(query))
        return session.run_blocking(lambda: self.read(lambda fresh: list(fresh.execute(query))))

    def visible(self, session: Session, query: sa.Executable, own: sa.Executable | None = None) -> list[Any]:
        """Rows by id: all that are committed, and the session's own. ``own`` is the part of the query that finds those.

        Changing rows by id, after a read that locks nothing, keeps a MySQL caller's transaction from locking
        gaps that other writers need.
        """
        rows = list(session.execute(query if own is None else own)) if self.is_behind(session) else []
        return sorted({*rows, *self.committed(session, query)}, key=lambda row: row.id)

    def by_id(self, session: Session, ids: Sequence[int]) -> Iterator[Sequence[int]]:
        """Batches to lock. A MySQL caller keeps a lock on every row that it scans, so it gets one lookup a row."""
        return chunks(ids, 1 if self.is_behind(session) else 500)

    def write(self, work: Callable[[Session], T], connection: Any = None) -> T:
        """In a transaction of our own, or as part of the one on a caller's connection."""
        if connection is None:
            self.ready()
            return self.database.write(work)
        session = self.borrow(connection)
        if session is None:
            raise ConfigurationError(
                f"connection= leads to another database than the store at {self.database.label}, where no "
                "trigger would see the change: leave it out, or give the Scheduler that database's URL"
            )
        return self.write_in(session, work)

    def write_in(self, session: Session, work: Callable[[Session], T]) -> T:
        """As part of the transaction of a borrowed session."""
        self.dialect.join(session, self.tables.events)
        with self.dialect.past_snapshot(session):
            return work(session)

    def storable(self, text: str) -> str:
        """Any text, escaped where this database cannot hold it. For SQL that goes straight to the driver."""
        return self.dialect.encoding.storable(text)

    def now(self, session: Session) -> int:
        """The time that schedules see. Leases always go by the database's."""
        if self.clock is not None:
            return parse_instant(self.clock(), "clock()")
        return self.dialect.now(session)

    def stopwatch(self, session: Session) -> Callable[[], int]:
        """Goes on telling that time without asking the database again. It errs on the early side."""
        if self.clock is not None:
            return partial(self.now, session)
        if not self.dialect.is_server:
            return partial(self.dialect.now, session)
        offset = self.now(session) - time.monotonic_ns() // 1000
        return lambda: offset + time.monotonic_ns() // 1000

    def borrow(self, connection: Any) -> Session | None:
        """A caller's connection or ORM session, if it leads to the store's own database.

        Its statements name the store's schema, so the caller's search path or USE cannot send them elsewhere.
        """
        session = Session(self.database, _core_connection(connection))
        if session.connection.dialect.name not in self.dialect.names:
            return None
        known = ("hookcron", self.database.label, self.tables.schema.name)
        store_id, schema = session.connection.info.get(known, (None, None))
        if store_id is not None and store_id == self._id:
            session.schema = schema
        elif self._reaches_server_store(session) if self.dialect.is_server else self._reaches_file(session):
            session.connection.info[known] = self._id, session.schema
        else:
            return None
        return session

    def _reaches_file(self, session: Session) -> bool:
        name = session.execute(sa.text(self.dialect.database_name_sql)).scalar()
        if not name or os.path.realpath(name) != self.database.label:
            return False
        session.schema = "main"
        if getattr(session.connection.connection.driver_connection, "in_transaction", False):
            # The caller may hold the file's one write lock, and then nobody else can set the store up.
            migrate_inside(session, self.tables)
        else:
            session.run_blocking(self.ready)
        return True

    def _reaches_server_store(self, session: Session) -> bool:
        current = session.execute(sa.text(self.dialect.database_name_sql)).scalar()
        if session.run_blocking(self.database.name) not in (current, session.connection.engine.url.database):
            return False
        store_id, session.schema = session.run_blocking(self._id_and_schema)
        row = read_schema(session, self.tables)
        return row is not None and row.store_id == store_id

    def _id_and_schema(self) -> tuple[str, str]:
        with self.session() as session:
            return self.ready(), self.dialect.schema_of(session, self.tables.schema.name)


def inserted_id(session: Session, insert: sa.Insert, row: dict[str, Any]) -> int:
    key = session.execute(insert, row).inserted_primary_key
    assert key is not None
    return int(key[0])


def _core_connection(given: Any) -> sa.Connection:
    if isinstance(given, sa.Connection):
        return given
    if hasattr(given, "run_sync"):
        raise InvalidInput("connection= is asynchronous: await aschedule(), acancel(), afence() or acheckpoint()")
    # Told by its methods, which scoped sessions share, and so that the ORM need not be imported.
    if hasattr(given, "get_bind") and isinstance(connection := given.connection(), sa.Connection):
        return connection
    raise InvalidInput(f"connection= takes a SQLAlchemy Connection or Session, not {type(given).__name__}")
