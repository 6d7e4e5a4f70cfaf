"""Adding and listing pending events."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from scheduler.domain.arguments import digest, load_arguments
from scheduler.domain.model import DEFAULT_PRIORITY, Event, IfExists
from scheduler.domain.recurrence import load_recurrence
from scheduler.domain.times import LAST_INSTANT, to_datetime
from scheduler.errors import EventExists, InvalidInput
from scheduler.store.base import StoreBase
from scheduler.store.connection.session import Session
from scheduler.store.dialects.base import chunks
from scheduler.store.hooks import unpaused
from scheduler.store.schema import Tables
from scheduler.system.logs import QuietLog

_UNIQUE = ("hook", "event_key", "retry_of")
_REPLACED = ("due_at", "args", "kwargs", "digest", "recurrence", "priority", "lock_name")
_BULK = 1000
_quiet = QuietLog()


class NewEvent(NamedTuple):
    """A row to insert; ``args``, ``kwargs`` and ``recurrence`` are JSON."""

    hook: str
    due_at: int
    args: str
    kwargs: str
    digest: int
    recurrence: str | None = None
    event_key: str | None = None
    attempt: int = 1
    priority: int = DEFAULT_PRIORITY
    lock_name: str | None = None


def to_event(row: Any) -> Event:
    """Raises InvalidInput for a corrupt row."""
    return _to_event(row.id, row)


def _to_event(event_id: int, row: Any) -> Event:
    args, kwargs = load_arguments(row.args, row.kwargs)
    if type(row.due_at) is not int or not 0 <= row.due_at <= LAST_INSTANT:
        raise InvalidInput(f"its due time {row.due_at!r} is out of range")
    recurrence = None if row.recurrence is None else load_recurrence(row.recurrence)
    due_at = to_datetime(row.due_at)
    return Event(
        event_id, row.hook, args, kwargs, due_at, recurrence, row.event_key, row.attempt, row.priority, row.lock_name
    )


def readable(row: Any) -> Event | None:
    """One corrupt row must block nothing else."""
    try:
        return to_event(row)
    except InvalidInput as error:
        _quiet.log(row.hook, logging.ERROR, "event %s of hook %r is skipped: %s", row.id, row.hook, error)
        return None


def is_no_retry(events: sa.Table) -> sa.ColumnElement[bool]:
    """A snoozed first attempt comes back with the same number, so the number alone does not tell."""
    return (events.c.attempt == 1) & (events.c.retry_of == 0)


def is_cancelled(tables: Tables, origin_id: Any, of_digest: Any) -> sa.ColumnElement[bool]:
    """Whether a note forbids retries of this event with these arguments."""
    notes = tables.cancellations
    return sa.exists().where(notes.c.origin_id == origin_id, notes.c.digest.is_(None) | (notes.c.digest == of_digest))


def not_cancelled(tables: Tables) -> sa.ColumnElement[bool]:
    """Leaves out a retry that was queued while its event was being cancelled."""
    events = tables.events
    return events.c.origin_id.is_(None) | ~is_cancelled(tables, events.c.origin_id, events.c.digest)


def startable(tables: Tables, events: sa.FromClause) -> sa.ColumnElement[bool]:
    """Only such an event is offered, or holds up its line. In raw SQL this is ``{startable}``, for the events ``e``."""
    uncancelled = events.c.origin_id.is_(None) | ~is_cancelled(tables, events.c.origin_id, events.c.digest)
    return unpaused(tables, events) & uncancelled


def cancelled_retries(tables: Tables) -> "sa.Select[int]":
    events, noted = tables.events, sa.select(tables.cancellations.c.origin_id)
    return sa.select(events.c.id).where(events.c.origin_id.in_(noted), ~not_cancelled(tables))


def visible_rows(store: StoreBase, session: Session, query: sa.Executable) -> list[Any]:
    """Rows by id: all that are committed, and the session's own.

    Changing rows by id, after a read that locks nothing, keeps a MySQL caller's transaction from locking
    gaps that other writers need. That read may come from an old snapshot, so a fresh one is added.
    """
    rows = list(session.execute(query))
    if session.lent and store.dialect.reads_from_snapshot:
        rows += session.run_blocking(lambda: store.read(lambda fresh: list(fresh.execute(query))))
    return sorted(set(rows), key=lambda row: row.id)


class Events:
    def __init__(self, store: StoreBase) -> None:
        self._store = store
        self._table = store.tables.events
        self._insert = self._table.insert()

    def add(self, session: Session, new: NewEvent, if_exists: IfExists = "keep", reserved: int | None = None) -> Event:
        row = new._asdict() if reserved is None else {"id": reserved, **new._asdict()}
        if new.event_key is None:
            key = session.execute(self._insert, row).inserted_primary_key
            assert key is not None
            return as_added(key[0], new)
        while True:
            held = self._lock_keyed(session, new.hook, [new.event_key])
            if held and if_exists == "error":
                raise key_taken(new.hook, new.event_key)
            if held and if_exists == "keep":
                return to_event(held[0])
            self._delete_retries(session, held)
            changes = {name: getattr(new, name) for name in _REPLACED}
            # A caller in autocommit mode holds no lock, so the event may have been claimed by now.
            if held and not held[0].retry_of and self.change(session, held[0].id, **changes):
                return as_added(held[0].id, new)
            event_id = self._store.dialect.insert_event(session, self._table, _UNIQUE, row)
            if event_id is not None:
                return as_added(event_id, new)
            # Another writer has just committed this key; go round to see its event.

    def add_many(self, session: Session, hook: str, events: Sequence[NewEvent], if_exists: IfExists) -> int:
        """Returns how many it added or replaced. The keys must differ."""
        stored = 0
        upsert = self._store.dialect.upsert(self._table, _UNIQUE, _REPLACED if if_exists == "replace" else ())
        for chunk in chunks(events, _BULK):
            keys = [new.event_key for new in chunk if new.event_key is not None]
            held = self._lock_keyed(session, hook, keys) if keys else []
            if held and if_exists == "error":
                raise key_taken(hook, held[0].event_key)
            if if_exists == "replace":
                self._delete_retries(session, held)
            kept = {row.event_key for row in held} if if_exists == "keep" else set()
            rows = [new._asdict() for new in chunk if new.event_key not in kept]
            try:
                if rows:
                    session.execute(upsert if keys and if_exists != "error" else self._insert, rows)
            except sa.exc.IntegrityError:
                raise EventExists(f"another writer has just used one of these keys of hook {hook!r}") from None
            stored += len(rows)
        return stored

    def change(self, session: Session, event_id: int, **values: Any) -> bool:
        events = self._table
        update = events.update().where(events.c.id == event_id).values(revision=events.c.revision + 1, **values)
        return session.execute(update).rowcount == 1

    def get(self, event_id: int) -> Event | None:
        query = sa.select(self._table).where(self._table.c.id == event_id, not_cancelled(self._store.tables))
        row = self._store.read(lambda session: session.execute(query).first())
        return None if row is None else to_event(row)

    def find(
        self,
        hook: str | None = None,
        *,
        key: str | None = None,
        args: Sequence[Any] | None = None,
        due_by: int | None = None,
        retries: bool = True,
    ) -> Iterator[Event]:
        """By due time. ``args`` needs ``hook``."""
        events = self._table
        query = sa.select(events).where(not_cancelled(self._store.tables))
        if hook is not None:
            query = query.where(events.c.hook == hook)
            if args is not None:
                query = query.where(events.c.digest == digest(hook, args))
        if key is not None:
            query = query.where(events.c.event_key == key)
        if due_by is not None:
            query = query.where(events.c.due_at <= due_by)
        if not retries:
            query = query.where(is_no_retry(events))
        # + 0 keeps SQLite from reading all of a hook's events, in order, to find the few with a key.
        place = (events.c.due_at if hook is None or key is None else events.c.due_at + 0, events.c.id)
        rows = self._store.pages(
            query.order_by(*place), lambda row: self._store.dialect.after(place, (row.due_at, row.id))
        )
        return filter(None, map(readable, rows))

    def count(self, due_by: int | None = None) -> dict[str, int]:
        """For each hook that has any."""
        events = self._table
        query = sa.select(events.c.hook, sa.func.count()).where(not_cancelled(self._store.tables))
        if due_by is not None:
            query = query.where(events.c.due_at <= due_by)
        with self._store.session() as session:
            return {row[0]: row[1] for row in session.execute(query.group_by(events.c.hook))}

    def _lock_keyed(self, session: Session, hook: str, keys: Sequence[str]) -> list[Any]:
        """The pending events with these keys, retries last. Locked, so that none is claimed before we commit."""
        events = self._table
        query = sa.select(events.c.id).where(events.c.hook == hook, events.c.event_key.in_(keys))
        takes_the_key = not_cancelled(self._store.tables) | (events.c.retry_of == 0)
        found = visible_rows(self._store, session, query.where(takes_the_key))
        by_id = sa.select(events).where(events.c.id == sa.bindparam("event")).with_for_update()
        # A lent MySQL transaction keeps a lock on every row that it scans, so it gets one lookup a row.
        if session.lent and self._store.dialect.reads_from_snapshot:
            rows = [row for each in found for row in session.execute(by_id, {"event": each.id})]
            for row in rows if self._store.dialect.is_cluster else ():
                self._store.dialect.replicate_lock(session, events.c.attempt, events.c.id == row.id)
        elif found:
            ids = [row.id for row in found]
            rows = list(session.execute(sa.select(events).where(events.c.id.in_(ids)).with_for_update()))
        else:
            rows = []
        return sorted(rows, key=lambda row: row.retry_of)

    def _delete_retries(self, session: Session, rows: Sequence[Any]) -> None:
        for row in rows:
            if row.retry_of:
                session.execute(self._table.delete().where(self._table.c.id == row.id))


def as_added(event_id: int, new: NewEvent) -> Event:
    return _to_event(event_id, new)


def key_taken(hook: str, key: str) -> EventExists:
    return EventExists(f"hook {hook!r} already has a pending event with the key {key!r}")
