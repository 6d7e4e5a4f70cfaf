"""Removing events, so that no retry or Snooze brings them back.

A run in progress has no pending event to delete, and its row cannot be written without waiting for its
fence. So cancelling leaves a note under the id of the event that the run came from, and retries check for it.
Any run may snooze, which queues a retry of the same attempt, so every run in progress gets a note.
"""

import json
from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from scheduler.domain.arguments import canonical, digest
from scheduler.store.base import StoreBase
from scheduler.store.connection.session import Session
from scheduler.store.dialects.base import chunks
from scheduler.store.events import not_cancelled, visible_rows
from scheduler.store.runs import is_open


class Cancellations:
    def __init__(self, store: StoreBase) -> None:
        self._store = store

    def cancel(self, session: Session, hook: str, key: str | None = None, args: Sequence[Any] | None = None) -> int:
        """Returns how many pending events it removed."""
        events, runs = self._store.tables.events, self._store.tables.runs
        pending = self._pending().where(events.c.hook == hook)
        running = sa.select(sa.literal(0), runs.c.origin_id, sa.literal(1), runs.c.args).where(
            runs.c.hook == hook, is_open(runs)
        )
        if key is not None:
            pending = pending.where(events.c.event_key == key)
            running = running.where(runs.c.event_key == key)
        if (only := None if args is None else digest(hook, args)) is not None:
            pending = pending.where(events.c.digest == only)
        # One statement, so that an event on its way to a run or a retry is seen as the one or the other.
        rows = visible_rows(self._store, session, sa.union_all(pending, running))
        if args is not None:
            rows = [row for row in rows if row.id or _same(row.args, args)]
        return self._remove(session, rows, only)

    def cancel_events(self, session: Session, event_ids: Sequence[int]) -> int:
        """Removes these events and the retries of their runs. Returns how many of them were pending."""
        events = self._store.tables.events
        queries = (self._pending().where(events.c.id == event_id) for event_id in event_ids)
        rows = [row for query in queries for row in visible_rows(self._store, session, query)]
        # A retry goes alone: a note would stop the other retries of an event that stays.
        retries = {row.id for row in rows if row.id != row.origin_id}
        return self._delete(session, retries) + self._remove(session, [row for row in rows if row.id not in retries])

    def _pending(self) -> "sa.Select[*tuple[Any, ...]]":
        events = self._store.tables.events
        return sa.select(
            events.c.id,
            sa.func.coalesce(events.c.origin_id, events.c.id).label("origin_id"),
            sa.case((events.c.recurrence.is_(None), 0), else_=1).label("may_retry"),
            sa.null().label("args"),
        ).where(not_cancelled(self._store.tables))

    def _remove(self, session: Session, rows: Sequence[Any], only: int | None = None) -> int:
        """A row without an id is a run in progress. ``only`` spares an event that has other arguments by now."""
        ids = {row.id for row in rows if row.id}
        removed = self._delete(session, ids, only)
        # If one was claimed just now we cannot tell which, so each gets a note.
        origins = {row.origin_id for row in rows if row.may_retry or removed < len(ids)}
        if origins:
            now = self._store.now(session)
            notes = [{"origin_id": origin, "digest": only, "cancelled_at": now} for origin in origins]
            session.execute(self._store.tables.cancellations.insert(), notes)
        return removed

    def _delete(self, session: Session, ids: Collection[int], only: int | None = None) -> int:
        events = self._store.tables.events
        delete = events.delete().where(events.c.id.in_(sa.bindparam("events", expanding=True)))
        if only is not None:
            delete = delete.where(events.c.digest + 0 == only)  # + 0 keeps planners on the primary key
        # MySQL may scan for a list of ids, and then waits for every row that it passes.
        size = 1 if self._store.dialect.reads_from_snapshot else 500
        return sum(session.execute(delete, {"events": some}).rowcount for some in chunks(sorted(ids), size))


def _same(stored: str, args: Sequence[Any]) -> bool:
    return canonical(json.loads(stored)) == canonical(args)
