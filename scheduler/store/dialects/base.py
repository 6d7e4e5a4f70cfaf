"""What the store asks of a database, with the answers that most of them share, and hints for their planners."""

import hashlib
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from scheduler.store.connection.session import OwnSession, Session
from scheduler.store.encoding import Encoding
from scheduler.store.schema import Tables

Column = sa.ColumnElement[Any]


class Dialect(ABC):
    is_server = True
    pooled = False  # Whether a pooler shares each connection with other clients.
    is_cluster = False  # Whether several nodes take writes, each with row locks of its own.
    names: ClassVar[tuple[str, ...]]  # SQLAlchemy's names for it
    table_options: ClassVar[dict[str, Any]] = {}
    # Whether a caller's transaction may miss newer rows that it could still lock and change.
    reads_from_snapshot = False

    begin: str
    now_sql: str
    database_name_sql: str
    probe_seconds: float  # Between an idle worker's looks for new events: as often as 1% of a core allows.
    placeholder = "%s"
    skip_locked = ""  # Ends a SELECT that locks the rows which nobody else holds.
    by_key = ""  # Follows a table's name, and keeps the lookup on its primary key.
    by_index = ""  # Likewise for the index whose name it is given.
    delete_by_key = "DELETE FROM %(table)s"
    keep_event = "ON CONFLICT DO NOTHING"  # Ends an INSERT of an event, which counts one row only if it is new.
    keep_lease = "ON CONFLICT DO NOTHING"  # Ends an INSERT of leases, so that a slot which is taken stays as it is.

    def __init__(self, wait_timeout: float) -> None:
        self.wait_timeout = math.ceil(wait_timeout)
        self.encoding = Encoding()
        self._upserts = lru_cache(self._upsert)  # Building a statement takes longer than sending it.

    @abstractmethod
    def engine_options(self, url: sa.URL) -> dict[str, Any]: ...

    def connect(self, driver: sa.Dialect, args: Any, options: Any) -> Any:
        return driver.connect(*args, **options)

    @abstractmethod
    def prepare(self, raw: Any) -> None:
        """Sets up a new connection."""

    @abstractmethod
    def dedicate(self, session: OwnSession) -> None:
        """Sets up the connection that carries a guard."""

    @abstractmethod
    def descriptor(self, raw: Any) -> int | None:
        """The connection's socket, if it has one open."""

    @abstractmethod
    def is_contention(self, error: BaseException | None) -> bool: ...

    @abstractmethod
    def is_deadlock(self, error: BaseException | None) -> bool: ...

    @abstractmethod
    def is_refusal(self, error: BaseException | None) -> bool:
        """Whether the same statement would fail again. An outage, a failover or a full disk may pass."""

    def is_garbled(self, error: BaseException | None) -> bool:
        """Whether an error that is none of the driver's own means that the server's answer made no sense."""
        return False

    def upsert(self, table: sa.Table, unique: Sequence[str], replace: Sequence[str] = ()) -> sa.Insert:
        """An insert that, where ``unique`` is taken, sets just ``replace`` and raises any revision."""
        return self._upserts(table, tuple(unique), tuple(replace))

    @abstractmethod
    def _upsert(self, table: sa.Table, unique: Sequence[str], replace: Sequence[str]) -> sa.Insert: ...

    def insert_event(self, session: Session, events: sa.Table, unique: Sequence[str], row: Any) -> int | None:
        """The new id, or None if ``unique`` is taken."""
        # On MySQL an upsert that changes nothing counts one row, like an insert. Ours raises the revision: two.
        result = session.execute(self.upsert(events, unique), row)
        return result.lastrowid if result.rowcount == 1 else None

    def schema_of(self, session: OwnSession, table: str) -> str:
        """Where on the server our own connections find a table."""
        return session.schema or session.database.name(session)

    def place(self, session: OwnSession, table: str) -> tuple[str, ...]:
        """What tells a table's store from others with its prefix that share the server's lock names."""
        return (self.schema_of(session, table),)

    def try_lock(self, session: OwnSession, key: bytes) -> bool:
        """Takes a lock that lasts as long as the connection."""
        raise NotImplementedError

    def unlock(self, session: OwnSession, key: bytes) -> None:
        raise NotImplementedError

    def try_named_lock(self, session: OwnSession, name: str) -> bool:
        """``try_lock`` under this very name, where the server's locks have names."""
        raise NotImplementedError

    def unlock_named(self, session: OwnSession, name: str) -> None:
        raise NotImplementedError

    def ignores_lock_case(self, session: OwnSession) -> bool:
        raise NotImplementedError

    def now(self, session: Session) -> int:
        return int(session.execute(sa.text(f"SELECT {self.now_sql}")).scalar_one())

    def pairs(self, pairs: Sequence[tuple[str, str]]) -> tuple[str, Sequence[str]]:
        """Raw SQL and its values, for rows of two texts to insert."""
        return f"VALUES {', '.join(['(?, ?)'] * len(pairs))}", [text for pair in pairs for text in pair]

    def delete_ids(self, table: str, key: str, count: int) -> str:
        """Raw SQL that deletes so many rows by their primary key."""
        return f"DELETE FROM {table} WHERE {key} IN ({', '.join('?' * count)})"

    def after(self, columns: tuple[Column, Column], values: tuple[Any, Any]) -> sa.ColumnElement[bool]:
        """Rows later than ``values``, in a form that an index can seek to."""
        return sa.tuple_(*columns) > sa.tuple_(*values)

    def before_place(self, place: tuple[int, int, int]) -> tuple[str, Sequence[int]]:
        """Raw SQL and its values, for the events before this priority, due time and id. An index can seek to it."""
        return "(priority, due_at, id) < (?, ?, ?)", place

    def join(self, session: Session, table: sa.Table) -> None:  # noqa: B027
        """Readies a caller's transaction to change this table, and for reads that lock what they find."""

    def past_snapshot(self, session: Session) -> AbstractContextManager[object]:
        """Lets a caller's transaction lock and change rows that are newer than its snapshot."""
        return nullcontext()

    def replicate_lock(self, session: Session, number: sa.Column[int], where: sa.ColumnElement[bool]) -> None:  # noqa: B027
        """Makes a lock on these rows count on a cluster's other nodes. ``number`` is any such column of theirs."""

    def hold_row(self, session: Session, table: sa.Table, where: sa.ColumnElement[bool]) -> bool:
        """Keeps others from changing a row until the session's transaction ends. False if there is none."""
        return session.execute(sa.select(table.c.id).where(where).with_for_update(read=True)).first() is not None

    def update_statistics(self, session: OwnSession, table: sa.Table) -> None:  # noqa: B027
        """Tells the planner about a table that has filled up, if it would go on taking it for nearly empty."""

    def with_keys(self, query: "sa.Select[int]", events: sa.Table, keys: Sequence[str]) -> "sa.Select[int]":
        """Narrows a query for one hook's events to these keys, by the index of keys."""
        return query.where(events.c.event_key.in_(keys))

    def first_due(self, events: sa.Table, hook: Column) -> Column:
        """A subquery for the hook's first due time."""
        return sa.select(sa.func.min(events.c.due_at)).where(events.c.hook == hook).scalar_subquery()

    def earliest_due(self, session: Session, tables: Tables, known: Collection[str], now: int) -> Mapping[str, int]:
        """For each hook that is not paused, its first due time if that has come: one index seek a hook."""
        hooks = tables.hooks
        first = self.first_due(tables.events, hooks.c.name)
        rows = session.execute(sa.select(hooks.c.name, first).where(hooks.c.paused == 0, first <= now))
        return {name: due for name, due in rows if name in known}


def lock_key(*parts: str) -> bytes:
    """Servers limit a lock name's length and share names between databases, so the name is a hash."""
    return hashlib.sha256(json.dumps(parts).encode()).digest()


def replacements(table: sa.Table, proposed: Any, replace: Sequence[str]) -> dict[str, Any]:
    changes = {name: proposed[name] for name in replace}
    if "revision" in table.c:
        # Not a parameter, which PyMySQL cannot put after the rows of a bulk insert.
        changes["revision"] = table.c.revision + sa.literal_column("1")
    return changes


def chunks(items: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))


class Rarely(FunctionElement[Any]):
    """A condition that few rows meet.

    After ANALYZE, SQLite takes each of a column's few values to be common, and reads the whole table for it.
    """

    inherit_cache = True


@compiles(Rarely)
def _as_it_is(element: Rarely, compiler: SQLCompiler, **options: Any) -> str:
    return f"({compiler.process(element.clauses, **options)})"


@compiles(Rarely, "sqlite")
def _unlikely(element: Rarely, compiler: SQLCompiler, **options: Any) -> str:
    return f"unlikely({compiler.process(element.clauses, **options)})"


class EqualByIndex(FunctionElement[Any]):
    """``column = value``, in a query that is ordered by that column and wants its first few rows.

    Where its statistics say that values repeat, PostgreSQL reads the table in the hope of early matches. Given a range,
    it must keep the order, and so takes the index.
    """

    inherit_cache = True


@compiles(EqualByIndex)
def _equal(element: EqualByIndex, compiler: SQLCompiler, **options: Any) -> str:
    column, value = element.clauses
    return compiler.process(column == value, **options)


@compiles(EqualByIndex, "postgresql")
def _between(element: EqualByIndex, compiler: SQLCompiler, **options: Any) -> str:
    column, value = element.clauses
    return compiler.process(column.between(value, value), **options)
