"""What follows from the end of a run: its verdict, the next attempt or the alert, and the fate of its checkpoint.

All of it is written in the transaction that ends the run, with the run's row locked, so that it happens once.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import sqlalchemy as sa

from scheduler.domain import lifecycle
from scheduler.domain.arguments import digest, dump_arguments
from scheduler.domain.lifecycle import Stop, Verdict
from scheduler.errors import InvalidInput
from scheduler.store.base import StoreBase
from scheduler.store.checkpoints import Checkpoints
from scheduler.store.conditions import is_cancelled
from scheduler.store.connection.session import Session
from scheduler.store.events import NewEvent
from scheduler.store.waiting_attempts import WORK, WaitingAttempts, digest_of

# What a verdict and the next attempt need of a run. Each column that is read costs the driver time.
_FACTS = (
    *("id", "hook", "origin_id", "occurrence_id", "retry_of", "attempt", "by_hand", "retry_delay", "on_failure"),
    *("args", "kwargs", "event_key", "priority", "lock_name", "carried", "due_at", "scheduled_for", "missed"),
)


class Stopped(NamedTuple):
    run: int
    stop: Stop
    at: int
    snooze: int = 0


class Judged(NamedTuple):
    verdict: Verdict
    on_request: bool  # Somebody had asked to cancel this very run, so its status is "cancelled" too.


class Verdicts:
    def __init__(self, store: StoreBase, waiting: WaitingAttempts, checkpoints: Checkpoints) -> None:
        self._store = store
        self._waiting = waiting
        self._checkpoints = checkpoints

    def settle(self, session: Session, stops: Sequence[Stopped]) -> dict[int, Judged]:
        """The caller stores each verdict with the run's end.

        It has written the details of each run that did not return: a request to cancel has come by now, or waits.
        """
        if not stops:
            return {}
        runs, judged, queued = self._read(session, [each.run for each in stops]), {}, {}
        for each in stops:
            run = runs[each.run]
            verdict = self._verdict(session, run, each.stop)
            judged[run.id] = Judged(verdict, verdict == "cancelled" and run.cancel_requested_at is not None)
            if verdict == "continued":
                queued[run.id] = self._queue(session, run, each)
            elif verdict == "given_up" and run.on_failure is not None:
                self._alert(session, run, each.at)
            if run.has_checkpoint:
                keep = verdict in ("continued", "given_up")
                self._checkpoints.pass_on(session, run.id, run.retry_of or 0, keep=keep, retry_id=queued.get(run.id))
        self._waiting.link(session, queued)
        self._waiting.list_as_given_up(session, [run for run, each in judged.items() if each.verdict == "given_up"])
        return judged

    def alert_of_timeout(self, session: Session, run_id: int) -> None:
        """A thread that has timed out may never end, so the alert for a last attempt does not wait for that."""
        runs, run = self._store.tables.runs, self._read(session, [run_id])[run_id]
        if run.on_failure is not None and self._verdict(session, run, "failed") == "given_up":
            self._alert(session, run, self._store.now(session))
            session.execute(runs.update().where(runs.c.id == run_id).values(on_failure=None))

    def _verdict(self, session: Session, run: Any, stop: Stop) -> Verdict:
        cancelled = run.cancel_requested_at is not None
        if stop != "returned":
            try:
                of_digest = digest_of(run)
                if run.has_note and not cancelled:
                    query = sa.select(is_cancelled(self._store.tables, run.origin_id, of_digest))
                    cancelled = bool(session.execute(query).scalar())
            except InvalidInput:
                stop = "gave_up"  # A corrupt run cannot be retried, and must not keep its hook from being freed.
        has_retry, has_waited = run.retry_delay is not None, bool(run.retry_of) or run.attempt > 1
        return lifecycle.verdict_of(stop, cancelled=cancelled, has_retry=has_retry, has_waited=has_waited)

    def _queue(self, session: Session, run: Any, stopped: Stopped) -> int:
        events, now = self._store.tables.events, stopped.at
        kind, due_at, attempt = lifecycle.next_attempt(stopped.stop, run.attempt, now, run.retry_delay, stopped.snooze)
        work: Any = {**run._mapping, "digest": digest_of(run)}
        if run.next_due is not None and not (run.by_hand or run.has_checkpoint):
            # The event may have been edited while the run went on.
            query = sa.select(*events.c[WORK]).where(events.c.id == run.origin_id)
            work = session.execute(query).mappings().first() or work
        if lifecycle.merges(catch_up=bool(run.catch_up), by_hand=bool(run.by_hand), has_checkpoint=run.has_checkpoint):
            due_at = lifecycle.wait_ends(kind, due_at, run.next_due, now)
        if kind == "snooze":
            self._waiting.hold(session, run.origin_id, due_at)
        return self._waiting.queue(session, run, kind, due_at, attempt, now, work)

    def _alert(self, session: Session, run: Any, now: int) -> None:
        alert = NewEvent(run.on_failure, now, *dump_arguments([run.id]), digest(run.on_failure, [run.id]))
        session.execute(self._store.tables.events.insert(), alert.row())
        self._store.on_stored(session, alert.hook, now)

    def _read(self, session: Session, run_ids: Sequence[int]) -> dict[int, Any]:
        return {row.id: row for row in session.execute(self._facts, {"runs": run_ids})}

    @cached_property
    def _facts(self) -> sa.Executable:
        """Each run with all that its verdict depends on. Every lookup is by a key."""
        tables, runs = self._store.tables, self._store.tables.runs
        events, checkpoints, details = tables.events, tables.checkpoints, tables.run_details
        own, inherited = (sa.exists().where(checkpoints.c.run_id == each) for each in (runs.c.id, runs.c.retry_of))
        lookups = {
            "cancel_requested_at": sa.select(details.c.cancel_requested_at).where(details.c.run_id == runs.c.id),
            "next_due": sa.select(events.c.due_at).where(
                events.c.id == runs.c.origin_id, events.c.recurrence.is_not(None)
            ),
            "catch_up": sa.select(tables.hooks.c.catch_up).where(tables.hooks.c.name == runs.c.hook),
        }
        return sa.select(
            *runs.c[_FACTS],
            *(query.scalar_subquery().label(name) for name, query in lookups.items()),
            (own | inherited).label("has_checkpoint"),
            sa.exists().where(tables.cancellations.c.origin_id == runs.c.origin_id).label("has_note"),
        ).where(runs.c.id.in_(sa.bindparam("runs", expanding=True)))
