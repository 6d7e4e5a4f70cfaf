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
from scheduler.errors import InvalidInput
from scheduler.store.base import StoreBase
from scheduler.store.conditions import cancelled_retries, not_cancelled
from scheduler.store.connection.session import Session
from scheduler.store.dialects.base import chunks
from scheduler.store.events import visible_rows
from scheduler.store.runs import is_open
from scheduler.store.waiting_attempts import WaitingAttempts


class Cancellations:
    def __init__(self, store: StoreBase, waiting: WaitingAttempts) -> None:
        self._store = store
        self._waiting = waiting

    def cancel(self, session: Session, hook: str, key: str | None = None, args: Sequence[Any] | None = None) -> int:
        """Returns how many pending events it removed."""
        events, runs = self._store.tables.events, self._store.tables.runs
        pending = self._pending().where(events.c.hook == hook)
        running = sa.select(sa.literal(0), runs.c.origin_id, sa.literal(1), sa.literal(0), runs.c.args).where(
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
        """Removes these events and their waiting attempts. Returns how many of the ids were pending."""
        events, store = self._store.tables.events, self._store

        def pending(column: sa.Column[int], ids: Sequence[int]) -> list[Any]:
            queries = (self._pending().where(column.in_(some)) for some in chunks(ids, 500))
            return [row for query in queries for row in visible_rows(store, session, query)]

        rows = pending(events.c.id, event_ids)
        # An attempt goes alone: a note would stop the other attempts of an event that stays.
        whole = [row for row in rows if row.id == row.origin_id]
        removed = self._waiting.remove(session, [row.id for row in rows if row.id != row.origin_id])
        attempts = pending(events.c.origin_id, [row.id for row in whole])
        removed += self._remove(session, whole)
        self._waiting.remove(session, [row.id for row in attempts])
        return removed

    def lift(self, session: Session, event_id: int) -> None:
        """Before an attempt that somebody asks for: removes the event's notes, and first the attempts that they hide.

        Raises InvalidInput while a run that they are meant for goes on.
        """
        tables = self._store.tables
        events, runs, notes = tables.events, tables.runs, tables.cancellations
        if not (found := session.execute(sa.select(notes.c.id).filter_by(origin_id=event_id)).scalars().all()):
            return
        still_running = sa.select(runs.c.id).where(is_open(runs), runs.c.origin_id + 0 == event_id)
        if (other := session.execute(still_running).scalar()) is not None:
            raise InvalidInput(f"run {other} of the same event was cancelled and has not ended: retry once it has")
        hidden = cancelled_retries(tables).where(events.c.origin_id == event_id)
        self._waiting.remove(session, session.execute(hidden).scalars().all())
        for note in found:
            session.execute(notes.delete().where(notes.c.id == note))

    def _pending(self) -> "sa.Select[*tuple[Any, ...]]":
        events = self._store.tables.events
        return sa.select(
            events.c.id,
            sa.func.coalesce(events.c.origin_id, events.c.id).label("origin_id"),
            sa.case((events.c.recurrence.is_(None), 0), else_=1).label("may_retry"),
            events.c.retry_of,
            sa.null().label("args"),
        ).where(not_cancelled(self._store.tables))

    def _remove(self, session: Session, rows: Sequence[Any], only: int | None = None) -> int:
        """A row without an id is a run in progress. ``only`` spares an event that has other arguments by now."""
        ids = {row.id for row in rows if row.id}
        attempts = {row.id for row in rows if row.retry_of}
        removed = self._delete(session, ids - attempts, only) + self._waiting.remove(session, attempts, only)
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
