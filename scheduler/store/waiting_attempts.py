"""Occurrences between two attempts: retries, snoozes and hand-overs. Every one is queued and removed here.

Each is a row of ``events``, whose ``retry_of`` is its last run and whose ``origin_id`` is its event.
"""

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from scheduler.domain import lifecycle
from scheduler.domain.arguments import digest, load_arguments
from scheduler.domain.lifecycle import Wait
from scheduler.store.base import StoreBase, inserted_id
from scheduler.store.connection.session import Session
from scheduler.store.events import Events

# What an edit of a recurring event passes on to its waiting attempts.
WORK = ("args", "kwargs", "digest", "priority", "lock_name")


def digest_of(run: Any) -> int:
    """Raises InvalidInput for a corrupt run."""
    return digest(run.hook, load_arguments(run.args, run.kwargs)[0])


class WaitingAttempts:
    def __init__(self, store: StoreBase) -> None:
        self._store = store
        self._tables = store.tables
        self._events = Events(store)
        self._insert = store.tables.events.insert()

    def queue(self, session: Session, run: Any, kind: Wait, due_at: int, attempt: int, now: int, work: Any) -> int:
        """The next attempt at a run's occurrence. ``work`` maps the names in ``WORK``. Returns its id."""
        row = {
            **{name: work[name] for name in WORK},
            "hook": run.hook,
            "event_key": run.event_key,
            "carried": run.carried,
            "retry_of": run.id,
            "origin_id": run.origin_id,
            "occurrence_id": run.occurrence_id or run.id,
            "scheduled_for": run.scheduled_for or run.due_at,
            "missed": run.missed,
            "by_hand": int(kind == "by hand" or bool(run.by_hand)),
            "waits": kind,
            "attempt": attempt,
            "due_at": due_at,
            "planned_at": now,
        }
        if kind != "hand-over":  # That is for the next trigger.
            self._store.on_stored(session, run.hook, due_at)
        return inserted_id(session, self._insert, row)

    def queue_extra(self, session: Session, event: Any, now: int) -> None:
        """Run now: one more occurrence of a locked, recurring event, which waits like a retry by hand.

        It follows no run, so its ``retry_of`` is negative. Asking again only makes it due.
        """
        for row in self.of_event(session, event.id):
            if row.retry_of == -event.id:
                self._events.change(session, row.id, due_at=now)
                return
        same = {name: getattr(event, name) for name in ("hook", "event_key", "carried", *WORK)}
        extra = {"retry_of": -event.id, "origin_id": event.id, "by_hand": 1, "waits": "by hand"}
        session.execute(self._insert, {**same, **extra, "due_at": now, "planned_at": now})
        self._store.on_stored(session, event.hook, now)

    def link(self, session: Session, queued: dict[int, int]) -> None:
        """Notes each run's waiting attempt, whose id must lead to the event after its row has gone."""
        if queued:
            upsert = self._store.dialect.upsert(self._tables.run_details, ("run_id",), ("retry_id",))
            session.execute(upsert, [{"run_id": run, "retry_id": retry} for run, retry in sorted(queued.items())])

    def of_event(self, session: Session, event_id: int) -> list[Any]:
        """Whole rows, locked, by due time. One that a cancel has just hidden is among them: it still holds its key."""
        events = self._tables.events
        query = sa.select(events.c.id).where(events.c.origin_id == event_id)
        rows = self._events.lock(session, session.execute(query).scalars().all())
        return sorted(rows, key=lambda row: (row.due_at, row.id))

    def follow(self, session: Session, event: Any, waiting: Sequence[Any], now: int) -> None:
        """Rule 6: brings these waiting attempts in line with their recurring event, as it now is."""
        if not waiting:
            return
        query = sa.select(self._tables.hooks.c.catch_up).filter_by(name=event.hook)
        catch_up = any(hook.catch_up for hook in self._store.committed(session, query))
        snoozes = sa.select(self._tables.events.c.due_at).filter_by(origin_id=waiting[0].origin_id, waits="snooze")
        held = max([now, *(snooze.due_at for snooze in self._store.committed(session, snoozes))])  # Rule 5
        for row in waiting:
            if self.has_checkpoint(session, row.retry_of):
                continue
            merges = lifecycle.merges(catch_up=catch_up, by_hand=bool(row.by_hand), has_checkpoint=False)
            due_at = lifecycle.wait_ends(row.waits or "retry", row.due_at, event.due_at if merges else None, held)
            self._events.change(session, row.id, due_at=due_at, **{name: getattr(event, name) for name in WORK})

    def hold(self, session: Session, event_id: int, until: int) -> None:
        """Rule 5: a snooze holds the event's other attempts. One that somebody is changing is left to them."""
        events = self._tables.events
        query = sa.select(events.c.id).where(events.c.origin_id == event_id, events.c.due_at + 0 < until)
        for other in session.execute(query.with_for_update(skip_locked=True)).scalars().all():
            self._events.change(session, other, due_at=until)

    def has_checkpoint(self, session: Session, run_id: int) -> bool:
        """Of a run that has ended."""
        query = sa.select(self._tables.checkpoints.c.run_id).filter_by(run_id=run_id)
        return bool(self._store.committed(session, query))

    def remove(self, session: Session, ids: Collection[int], only: int | None = None) -> int:
        """Ends these attempts' occurrences, and returns how many still waited. ``only`` is a digest to match."""
        runs = self._tables.runs
        rows = [row for row in self._events.lock(session, sorted(ids)) if only in (None, row.digest)]
        self._events.delete(session, [row.id for row in rows])
        for some in self._store.by_id(session, [row.retry_of for row in rows if row.retry_of > 0]):
            these = runs.c.id.in_(some)
            found = session.execute(sa.select(runs.c.id, runs.c.verdict).where(these).with_for_update()).all()
            for verdict in {run.verdict for run in found}:
                ended = {"verdict": lifecycle.verdict_without_retry(verdict), "resolution": None}
                alike = [run.id for run in found if run.verdict == verdict]
                session.execute(runs.update().where(runs.c.id.in_(alike)).values(ended))
            self.list_as_given_up(session, [run.id for run in found if run.verdict == "given_up"])
        return len(rows)

    def list_as_given_up(self, session: Session, run_ids: Collection[int]) -> None:
        if run_ids:
            upsert = self._store.dialect.upsert(self._tables.failures, ("run_id",))
            session.execute(upsert, [{"run_id": run_id} for run_id in sorted(run_ids)])
