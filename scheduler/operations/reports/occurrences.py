"""Where a run's occurrence stands: its latest run, the attempt that waits, and how it ended."""

from bisect import bisect_left
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from scheduler.store.base import StoreBase
from scheduler.store.conditions import not_cancelled
from scheduler.store.connection.session import Session
from scheduler.store.failures import Failures
from scheduler.store.runs import of_occurrence

# The last four follow "given_up". "retried" is a failure that shares the retry of a later occurrence.
State = Literal[
    "running", "waiting", "succeeded", "cancelled", "expired", "unknown",
    "given_up", "dismissed", "superseded", "retried",
]  # fmt: skip
_ENDED: dict[str, State] = {"succeeded": "succeeded", "cancelled": "cancelled", "expired": "expired"}
_RESOLVED: dict[str, State] = {"dismissed": "dismissed", "superseded": "superseded", "retried": "retried"}


class Occurrence(NamedTuple):
    state: State
    latest: Any  # Only this run can be retried.
    waiting: Any  # the event of the next attempt, or None
    has_checkpoint: bool  # which the next attempt would go on from


def occurrence_id(run: Any) -> int:
    return int(run.occurrence_id or run.id)


class Occurrences:
    def __init__(self, store: StoreBase, session: Session) -> None:
        self._store = store
        self._session = session
        self._runs = runs = store.tables.runs
        life = runs.c["origin_id", "occurrence_id", "attempt", "verdict", "resolution"]
        self._brief = sa.select(*runs.c["id", "status", "started_at", "finished_at", "token"], *life)

    def of(self, rows: Collection[Any]) -> dict[int, Occurrence]:
        """By the id of each of these runs."""
        runs, checkpoints, execute = self._runs, self._store.tables.checkpoints, self._session.execute
        # The waiting attempts first, so that one which starts meanwhile is seen as the one or the other.
        waiting = self.waiting_attempts(rows)
        newest = sa.select(sa.func.max(runs.c.id)).where(runs.c.occurrence_id.in_({*map(occurrence_id, rows)}))
        later = execute(newest.group_by(runs.c.occurrence_id)).scalars().all()
        known = [*rows, *(execute(self._brief.where(runs.c.id.in_(later))) if later else ())]
        latest = {occurrence_id(run): run for run in sorted(known, key=lambda run: run.id)}
        given_up = [run.id for run in latest.values() if run.verdict == "given_up" and run.resolution is None]
        superseded = Failures(self._store).later_successes(self._session, given_up)
        resumable = [run.id for run in latest.values() if run.verdict == "given_up" or run.id in waiting]
        checkpointed = set(
            execute(sa.select(checkpoints.c.run_id).where(checkpoints.c.run_id.in_(resumable))).scalars()
        )

        def occurrence(run: Any) -> Occurrence:
            state = "waiting" if run.id in waiting else "superseded" if run.id in superseded else _state(run)
            return Occurrence(state, run, waiting.get(run.id), run.id in checkpointed)

        return {run.id: occurrence(latest[occurrence_id(run)]) for run in rows}

    def waiting_attempts(self, rows: Collection[Any]) -> dict[int, Any]:
        """Those of these runs' events, each by the run that it follows."""
        events = self._store.tables.events
        query = sa.select(*events.c["id", "due_at", "revision", "recurrence", "retry_of", "waits"])
        query = query.where(events.c.origin_id.in_({run.origin_id for run in rows}), not_cancelled(self._store.tables))
        return {event.retry_of: event for event in self._session.execute(query)}

    def runs_with(self, run: Any, most: int) -> tuple[list[Any], int]:
        """Its occurrence's runs in order, up to ``most`` on each side of it, and how many there are in all."""
        runs, execute = self._runs, self._session.execute
        ids = sorted(execute(sa.select(runs.c.id).where(of_occurrence(runs, occurrence_id(run)))).scalars())
        place = bisect_left(ids, run.id)
        near = runs.c.id.in_(ids[max(place - most, 0) : place + most + 1])
        return list(execute(self._brief.where(near).order_by(runs.c.id))), len(ids)

    def neighbours(self, run: Any) -> tuple[Any, Any]:
        """The first runs of the event's occurrences just before and just after this run's."""
        runs, this, execute = self._runs, occurrence_id(run), self._session.execute
        firsts = self._brief.where(runs.c.origin_id == run.origin_id, (runs.c.occurrence_id + 0).is_(None)).limit(1)
        before = execute(firsts.where(runs.c.id < this).order_by(runs.c.id.desc())).first()
        return before, execute(firsts.where(runs.c.id > this).order_by(runs.c.id)).first()


def _state(latest: Any) -> State:
    if latest.finished_at is None:
        return "running"
    if latest.verdict == "given_up":
        return _RESOLVED.get(latest.resolution, "given_up")
    # A success of an earlier release has no verdict.
    return _ENDED.get(latest.verdict or latest.status, "unknown")
