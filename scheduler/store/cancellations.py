"""Removing events, so that no retry or Snooze brings them back.

A run in progress has no pending event to delete, and its row cannot be written without waiting for its
fence. So cancelling leaves a note under the id of the event that the run came from, and retries check for it.
Any run may snooze, which queues a retry of the same attempt, so every run in progress gets a note.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from scheduler.domain.arguments import canonical, digest
from scheduler.errors import InvalidInput
from scheduler.store.base import StoreBase
from scheduler.store.conditions import cancelled_retries, not_cancelled
from scheduler.store.connection.session import Session
from scheduler.store.dialects.base import chunks
from scheduler.store.events import Events
from scheduler.store.runs import is_open
from scheduler.store.waiting_attempts import WaitingAttempts


class Cancellations:
    def __init__(self, store: StoreBase, events: Events, waiting: WaitingAttempts) -> None:
        self._store = store
        self._events = events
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
        rows = self._store.visible(session, sa.union_all(pending, running))
        if args is not None:
            rows = [row for row in rows if row.id or canonical(json.loads(row.args)) == canonical(args)]
        return self._remove(session, rows, only)

    def cancel_events(self, session: Session, event_ids: Sequence[int]) -> int:
        """Removes these events and their waiting attempts. Returns how many of the ids were pending."""
        events, store = self._store.tables.events, self._store

        def pending(column: sa.Column[int], ids: Sequence[int]) -> list[Any]:
            queries = (self._pending().where(column.in_(some)) for some in chunks(ids, 500))
            return [row for query in queries for row in store.visible(session, query)]

        rows = pending(events.c.id, event_ids)
        # An attempt goes alone: a note would stop the other attempts of an event that stays.
        whole = [row for row in rows if row.id == row.origin_id]
        removed = self._waiting.remove(session, [row.id for row in rows if row.id != row.origin_id])
        attempts = pending(events.c.origin_id, [row.id for row in whole])
        removed += self._remove(session, whole)
        self._waiting.remove(session, [row.id for row in attempts])
        return removed

    def lift(self, session: Session, event_id: int) -> None:
        """Before an attempt that somebody asks for. Raises InvalidInput while a run that was cancelled goes on."""
        runs = self._store.tables.runs
        if notes := self._notes(session, [event_id]):
            still_running = sa.select(runs.c.id).where(is_open(runs), runs.c.origin_id + 0 == event_id)
            if (other := session.execute(still_running).scalar()) is not None:
                raise InvalidInput(f"run {other} of the same event was cancelled and has not ended: retry once it has")
            self._forget(session, notes)

    def lift_arguments(self, session: Session, digests: Mapping[int, int]) -> None:
        """An edit may give events arguments back that were cancelled. The note of that would stop all their retries."""
        notes = self._notes(session, digests) if digests else []
        self._forget(session, [note for note in notes if note.digest == digests[note.origin_id]])

    def _notes(self, session: Session, event_ids: Collection[int]) -> list[Any]:
        notes = self._store.tables.cancellations
        return self._store.visible(session, sa.select(notes).where(notes.c.origin_id.in_(event_ids)))

    def _forget(self, session: Session, notes: Sequence[Any]) -> None:
        """First the attempts that these notes hide, which would otherwise run."""
        tables = self._store.tables
        for note in notes:
            hidden = cancelled_retries(tables).where(tables.events.c.origin_id == note.origin_id)
            self._waiting.remove(session, [row.id for row in self._store.visible(session, hidden)])
            session.execute(tables.cancellations.delete().filter_by(id=note.id))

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
        removed = self._events.delete(session, ids - attempts, only) + self._waiting.remove(session, attempts, only)
        # If one was claimed just now we cannot tell which, so each gets a note.
        origins = {row.origin_id for row in rows if row.may_retry or removed < len(ids)}
        if origins:
            now = self._store.now(session)
            notes = [{"origin_id": origin, "digest": only, "cancelled_at": now} for origin in origins]
            session.execute(self._store.tables.cancellations.insert(), notes)
        return removed
