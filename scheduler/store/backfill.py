"""Gives the runs that releases 0.1 and 0.2 wrote what they lack: a verdict, and their occurrence.

A first attempt that succeeded lacks neither, so only the other runs are changed.
"""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import sqlalchemy as sa

from scheduler.domain.lifecycle import Verdict, Wait, wait_ends
from scheduler.store.base import StoreBase
from scheduler.store.conditions import is_cancelled, not_cancelled
from scheduler.store.connection.session import Session
from scheduler.store.events import Events
from scheduler.store.run_stats import RunStats
from scheduler.store.runs import of_occurrence
from scheduler.store.shortlists import Listed, Shortlist
from scheduler.store.waiting_attempts import WaitingAttempts

_IDS = 20_000  # read in one query
_BATCH = 200  # changed in one commit


class Backfill:
    def __init__(self, store: StoreBase) -> None:
        self._store = store
        self._runs = runs = store.tables.runs
        self._events = Events(store)
        self._waiting = WaitingAttempts(store)
        self.progress = Shortlist(store, "backfilled")
        lacks_verdict = (runs.c.status + "" != "succeeded") & runs.c.verdict.is_(None)
        self._lacks_anything = lacks_verdict | ((runs.c.retry_of > 0) & runs.c.occurrence_id.is_(None))

    def run(self, seconds: float | None = None) -> None:
        """To the end, or for about so long. Housekeeping goes on from there."""
        began = time.monotonic()
        for _ in self.batches():
            if seconds is not None and time.monotonic() - began > seconds:
                return

    def batches(self) -> Iterator[None]:
        """It yields between commits, where it may be broken off. Oldest first, as a run hands its occurrence on."""
        store, runs = self._store, self._runs
        with store.session() as session:
            done = self.progress.read(session)
            last = session.execute(sa.select(sa.func.max(runs.c.id))).scalar() or 0
            first = session.execute(sa.select(sa.func.min(runs.c.id))).scalar() or 1
            counted, _ = RunStats(store).progress(session)  # No claim with an id up to it is still on its way.
        after, undecided = max(min(done.ceiling, counted), first - 1), set(done.ids)
        while True:
            end = min(after + _IDS, last)
            query = sa.select(runs.c.id, runs.c.finished_at).where(self._lacks_anything).order_by(runs.c.id)
            with store.session() as session:
                rows = session.execute(query.where(runs.c.id.in_(undecided))).all() if undecided else []
                rows = [*rows, *session.execute(query.where(runs.c.id.between(after + 1, end)))]
            undecided = {row.id for row in rows if row.finished_at is None}
            ended = [row.id for row in rows if row.finished_at is not None]
            for start in range(0, len(ended), _BATCH):
                store.write(partial(self._judge, ended[start : start + _BATCH]))
                yield
            ceiling = min(end, counted)
            progress = Listed(ceiling, {run_id for run_id in undecided if run_id <= ceiling})
            if progress != (done.ceiling, set(done.ids)):
                store.write(partial(self.progress.write, listed=progress))
            after, done = end, progress
            if after >= last:
                return
            yield

    def _judge(self, run_ids: list[int], session: Session) -> None:
        runs, given_up = self._runs, []
        columns = (column for column in runs.c if column.name != "error")
        this = sa.select(*columns).where(runs.c.id == sa.bindparam("run"))
        for run_id in run_ids:
            run = session.execute(this.where(self._lacks_anything).with_for_update(), {"run": run_id}).first()
            if run is not None and run.occurrence_id is None and (run.retry_of or 0) > 0:
                earlier = session.execute(this, {"run": run.retry_of}).first()  # It may have been pruned.
                self._join(session, run, {"occurrence_id": run.retry_of} if earlier is None else _occurrence(earlier))
                run = session.execute(this, {"run": run_id}).one()
            if run is None or run.verdict is not None or run.status == "succeeded":
                continue
            followed = False
            if run.retry_delay is not None or run.status == "snoozed" or run.resolution == "retried":
                # The waiting attempt first, so that one which starts meanwhile is found as the one or the other.
                followed = self._tie_waiting_attempt(session, run)
                if not followed and (later := self._next_attempt(session, run)) is not None:
                    self._join(session, later, _occurrence(run))
                    followed = True
            verdict = self._verdict(session, run, followed)
            session.execute(runs.update().where(runs.c.id == run.id).values(verdict=verdict))
            given_up += [run.id] if verdict == "given_up" and run.resolution is None else []
        self._waiting.list_as_given_up(session, given_up)

    def _join(self, session: Session, run: Any, occurrence: dict[str, int]) -> None:
        """Makes a run part of an occurrence, with the attempts that took it for the first."""
        runs, events = self._runs, self._store.tables.events
        waiting = sa.select(events.c.id).where(events.c.origin_id == run.origin_id, events.c.occurrence_id == run.id)
        for attempt in session.execute(waiting).scalars().all():
            self._events.change(session, attempt, **occurrence)
        for each in session.execute(sa.select(runs.c.id).where(of_occurrence(runs, run.id))).scalars().all():
            session.execute(runs.update().where(runs.c.id == each).values(occurrence))

    def _tie_waiting_attempt(self, session: Session, run: Any) -> bool:
        """Whether the run has one. 0.2's ``cron.retry`` made a new event, which only its key ties to the run."""
        tables, events = self._store.tables, self._store.tables.events
        kind: Wait = "snooze" if run.status == "snoozed" else "by hand" if run.retry_delay is None else "retry"
        values = {**_occurrence(run), "waits": kind, "by_hand": int(kind == "by hand" or run.by_hand)}
        queries = [(events.c.origin_id == run.origin_id) & (events.c.retry_of + 0 == run.id) & not_cancelled(tables)]
        if run.resolution == "retried":
            keyed = (events.c.hook == run.hook) & (events.c.event_key == f"retry of run {run.id}")
            queries.append(keyed & ~is_cancelled(tables, run.origin_id, events.c.digest))
        for query in queries:
            attempt = session.execute(sa.select(events.c.id).where(query)).scalar()
            if attempt and self._events.change(session, attempt, origin_id=run.origin_id, retry_of=run.id, **values):
                self._waiting.link(session, {run.id: attempt})
                self._shorten_wait(session, run, attempt, kind)
                return True
        return False

    def _shorten_wait(self, session: Session, run: Any, attempt: int, kind: Wait) -> None:
        """Rule 4. The attempt now holds its event, so a long backoff would stop the schedule."""
        events = self._store.tables.events
        query = sa.select(events.c.due_at)
        merging = session.execute(query.where(events.c.id == run.origin_id, events.c.recurrence.is_not(None))).scalar()
        if merging is not None and not self._waiting.has_checkpoint(session, run.id):
            due_at = session.execute(query.where(events.c.id == attempt)).scalar_one()
            self._events.change(session, attempt, due_at=wait_ends(kind, due_at, merging, run.finished_at))

    def _next_attempt(self, session: Session, run: Any) -> Any:
        """0.1 noted no ``retry_of``."""
        runs = self._runs
        same = (runs.c.attempt == run.attempt + 1) & (runs.c.args == run.args)
        follows = (runs.c.retry_of == run.id) | (runs.c.retry_of.is_(None) & same)
        for condition in (runs.c.event_key == f"retry of run {run.id}", (runs.c.origin_id == run.origin_id) & follows):
            query = sa.select(runs.c.id, runs.c.origin_id).where(condition, runs.c.id > run.id)
            if (later := session.execute(query.order_by(runs.c.id).limit(1)).first()) is not None:
                return later
        return None

    def _verdict(self, session: Session, run: Any, followed: bool) -> Verdict:
        if run.status == "cancelled":
            return "cancelled"
        if run.status == "expired":
            return "given_up" if run.retry_of or run.attempt != 1 else "expired"
        if run.retry_delay is None and run.status != "snoozed":
            return "given_up"
        if followed:
            return "continued"
        # It had a retry left and took none. Either its callback returned late, or its retry was cancelled.
        details = self._store.tables.run_details
        had_retry = session.execute(sa.select(details.c.retry_id).filter_by(run_id=run.id)).scalar()
        return "succeeded" if run.status == "timed_out" and had_retry is None else "cancelled"


def _occurrence(run: Any) -> dict[str, int]:
    return {"occurrence_id": run.occurrence_id or run.id, "scheduled_for": run.scheduled_for or run.due_at}
