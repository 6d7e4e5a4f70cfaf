"""Pending events: their rows as values, and finding, locking, changing and deleting those rows."""

import logging
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from scheduler.domain import lifecycle
from scheduler.domain.arguments import digest, load_arguments, load_carried
from scheduler.domain.lifecycle import Timetable
from scheduler.domain.model import DEFAULT_PRIORITY, Event
from scheduler.domain.times import LAST_INSTANT, to_datetime
from scheduler.errors import InvalidInput
from scheduler.store.base import StoreBase
from scheduler.store.conditions import is_paused, not_cancelled
from scheduler.store.connection.session import Session
from scheduler.store.dialects.base import chunks
from scheduler.system.logs import QuietLog

_quiet = QuietLog()


class NewEvent(NamedTuple):
    """An event to store. But for ``max_delay``, the fields are columns, which schema.py explains."""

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
    carried: str | None = None
    created_at: int | None = None
    planned_at: int | None = None
    earlier: str | None = None
    group_id: int | None = None
    max_delay: int | None = None

    def row(self) -> dict[str, Any]:
        return dict(zip(self._fields[:-1], self, strict=False))


def to_event(row: Any) -> Event:
    """Raises InvalidInput for a corrupt row."""
    return as_added(row.id, row, paused=bool(getattr(row, "paused", False)))


def as_added(event_id: int, row: Any, *, paused: bool = False) -> Event:
    args, kwargs = load_arguments(row.args, row.kwargs)
    if type(row.due_at) is not int or not 0 <= row.due_at <= LAST_INSTANT:
        raise InvalidInput(f"its due time {row.due_at!r} is out of range")
    recurrence = None if row.recurrence is None else timetable_of(row).recurrence
    options = row.event_key, row.attempt, row.priority, row.lock_name, paused, load_carried(row.carried)
    return Event(event_id, row.hook, args, kwargs, to_datetime(row.due_at), recurrence, *options)


def timetable_of(row: Any) -> Timetable:
    return Timetable.load(row.recurrence, row.due_at, row.earlier)


def readable(row: Any) -> Event | None:
    """One corrupt row must block nothing else."""
    try:
        return to_event(row)
    except InvalidInput as error:
        _quiet.log(row.hook, logging.ERROR, "event %s of hook %r is skipped: %s", row.id, row.hook, error)
        return None


class Events:
    def __init__(self, store: StoreBase) -> None:
        self._store = store
        self._table = store.tables.events

    def planned_ahead(self, session: Session, hook: str, now: int) -> list[Any]:
        """The hook's events whose due time was worked out under a clock that was ahead."""
        events = self._table
        ahead = events.c.planned_at > now + lifecycle.CLOCK_TOLERANCE
        return list(session.execute(sa.select(events).where(events.c.hook == hook, events.c.due_at > now, ahead)))

    def get(self, event_id: int) -> Event | None:
        query = self._listed().where(self._table.c.id == event_id)
        row = self._store.read(lambda session: session.execute(query).first())
        return None if row is None else to_event(row)

    def find(
        self,
        hook: str | None = None,
        *,
        key: str | None = None,
        args: Sequence[Any] | None = None,
        due_from: int | None = None,
        due_by: int | None = None,
        retries: bool = True,
        session: Session | None = None,
    ) -> Iterator[Event]:
        """By due time. ``args`` needs ``hook``."""
        events, query = self._table, self._listed()
        if hook is not None:
            query = query.where(events.c.hook == hook)
            if args is not None:
                query = query.where(events.c.digest == digest(hook, args))
        if key is not None:
            query = query.where(events.c.event_key == key)
        if due_from is not None:
            query = query.where(events.c.due_at >= due_from)
        if due_by is not None:
            query = query.where(events.c.due_at <= due_by)
        if not retries:  # A snoozed first attempt comes back with the same number, so the number alone does not tell.
            query = query.where(events.c.attempt == 1, events.c.retry_of == 0)
        # + 0 keeps a planner from reading all of a hook's events, in order, to find the few that match.
        few = hook is not None and (key is not None or args is not None)
        place = (events.c.due_at + 0 if few else events.c.due_at, events.c.id)
        rows = self._store.pages(
            query.order_by(*place), lambda row: self._store.dialect.after(place, (row.due_at, row.id)), session=session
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

    def lock(self, session: Session, ids: Sequence[int], *, wait: bool = True) -> list[Any]:
        """The whole rows of those events that are still pending. Without ``wait``, of those that nobody holds."""
        events, dialect = self._table, self._store.dialect
        query = sa.select(events).where(events.c.id.in_(sa.bindparam("ids", expanding=True)))
        query = query.with_for_update(skip_locked=not wait)
        # Without the range and the order, PostgreSQL would read the whole table for each few hundred ids.
        query = query.where(events.c.id.between(sa.bindparam("first"), sa.bindparam("last"))).order_by(events.c.id)
        batches = ({"ids": some, "first": min(some), "last": max(some)} for some in self._store.by_id(session, ids))
        rows = [row for batch in batches for row in session.execute(query, batch)]
        for row in rows if session.lent and dialect.is_cluster else ():
            dialect.replicate_lock(session, events.c.attempt, events.c.id == row.id)
        return rows

    def change(self, session: Session, event_id: int, **values: Any) -> bool:
        events = self._table
        update = events.update().where(events.c.id == event_id).values(revision=events.c.revision + 1, **values)
        return session.execute(update).rowcount == 1

    def delete(self, session: Session, ids: Collection[int], only: int | None = None) -> int:
        """Returns how many were still there. ``only`` is a digest to match."""
        events = self._table
        delete = events.delete().where(events.c.id.in_(sa.bindparam("events", expanding=True)))
        if only is not None:
            delete = delete.where(events.c.digest + 0 == only)  # + 0 keeps planners on the primary key
        # MySQL may scan for a list of ids, and then waits for every row that it passes.
        size = 1 if self._store.dialect.reads_from_snapshot else 500
        return sum(session.execute(delete, {"events": some}).rowcount for some in chunks(sorted(ids), size))

    def _listed(self) -> "sa.Select[*tuple[Any, ...]]":
        tables = self._store.tables
        return sa.select(self._table, is_paused(tables).label("paused")).where(not_cancelled(tables))
