"""One hook's due events, one after another under one hold: claim, callbacks, finish."""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from scheduler.dispatch.ledger import Ledger
from scheduler.dispatch.occurrences import explain_expiry, plan_claim
from scheduler.dispatch.passes import Outcome, Task
from scheduler.dispatch.stuck_exit import StuckExit
from scheduler.dispatch.workers import Workers
from scheduler.errors import RunDisplaced
from scheduler.execution.calling import call_hook, describe_error
from scheduler.execution.current_run import CurrentRun
from scheduler.execution.listeners import Listeners
from scheduler.execution.timeout_watcher import TimeoutWatcher
from scheduler.guard.held_slot import Hold
from scheduler.logs import logger
from scheduler.model import Status
from scheduler.registry import Registry
from scheduler.settings import Settings
from scheduler.store import Store
from scheduler.store.claims import Claim, Finish, Pending, Place, TooLarge
from scheduler.times import SECOND

_SLICE_SECONDS = 1.0
_READ_AHEAD = 100
# Other slots take from the same backlog, so little of what is read ahead would still be there.
_READ_AHEAD_SHARED = 4


class _Ended(NamedTuple):
    """A run whose finish waits to share the next claim's commit."""

    finish: Finish
    seconds: float
    announced: bool


@dataclass
class Drain:
    store: Store
    settings: Settings
    registry: Registry
    listeners: Listeners
    workers: Workers
    stuck_exit: StuckExit
    on_stuck: Callable[[int], None]
    task: Task
    hold: Hold

    def __post_init__(self) -> None:
        self.gave_way = False
        self.wanted = False  # It gave way to somebody waiting in cron.lock().
        self._ledger = Ledger(self.store, self.settings, self.hold)
        self._ended: _Ended | None = None
        self._slice_ends = time.monotonic() + _SLICE_SECONDS
        self._lost_a_claim = False
        self._stopwatch: Callable[[], int] = int
        self._last_time = 0
        self._busy_until: int | None = None  # When the hook's latest run ended, once known.

    def run(self) -> None:
        task = self.task
        try:
            for pending in self._backlog() if task.chosen is None else self._chosen(task.chosen):
                claim, expired_at = plan_claim(task.hook, pending, self._now(), by_hand=task.chosen is not None)
                expiry = None if expired_at is None else self._explain_expiry(expired_at)
                run_id = self._finish_and_claim(claim)
                self._lost_a_claim = run_id is None
                if run_id is not None:
                    run = CurrentRun(run_id, claim, self.store, self.hold)
                    self._ended = self._expire(run, expiry) if expiry else self._call(run, claim)
        finally:
            if self._ended is not None:
                self._finish_and_claim(None)
        if self._ledger.failure is not None:
            raise self._ledger.failure

    def _backlog(self) -> Iterator[Pending]:
        task = self.task
        size = _READ_AHEAD if task.hook.concurrency == 1 else _READ_AHEAD_SHARED
        while self._may_go_on():
            with self.hold.session() as session:
                self._stopwatch = self.store.stopwatch(session)
                batch = self.store.claims.read_ahead(session, task.backlog, task.reached, size)
            if len(batch) > 1 and task.hook.concurrency > 1:
                self.workers.submit(replace(task))
            for place, found in batch:
                if not self._may_go_on():
                    return
                task.reached = place
                pending = self._read_large(place) if isinstance(found, TooLarge) else found
                if pending is not None:
                    yield pending
                    if self._lost_a_claim:
                        break  # What else was read ahead is likely stale too.
            else:
                if len(batch) < size:
                    return

    def _read_large(self, place: Place) -> Pending | None:
        due_at, event_id = place
        with self.hold.session() as session:
            pending = self.store.claims.read_one(session, event_id)
        return pending if pending is not None and pending.due_at == due_at else None

    def _chosen(self, event_ids: list[int]) -> Iterator[Pending]:
        while event_ids and self._may_go_on():
            with self.hold.session() as session:
                self._stopwatch = self.store.stopwatch(session)
                pending = self.store.claims.read_one(session, event_ids.pop(0))
            if pending is not None:
                yield pending

    def _may_go_on(self) -> bool:
        if self.task.during.stopped or self.task.stuck or self._ledger.failure is not None:
            return False
        if time.monotonic() >= self._slice_ends:
            with self.hold.session() as session:
                self.wanted = self.store.leases.is_wanted(session, *self.hold.holder[:3])
            self.gave_way = self.wanted or self.workers.is_in_the_way(self.task)
            self._slice_ends = time.monotonic() + _SLICE_SECONDS
        return not self.gave_way

    def _now(self) -> int:
        # Setting the stopwatch anew may put it back a little, and runs must not seem to overlap.
        now = self._stopwatch()
        self._last_time = now if self.settings.clock else max(now, self._last_time)
        return self._last_time

    def _finish_and_claim(self, claim: Claim | None) -> int | None:
        ended, self._ended = self._ended, None
        recorded, run_id = self._ledger.step(None if ended is None else ended.finish, claim)
        if ended is not None:
            try:
                self._report(ended, recorded)
            except Exception as error:  # The next event is claimed by now, and must run.
                self.task.during.note_failure(f"run {ended.finish.run} could not be reported", error)
        return run_id

    def _call(self, run: CurrentRun, claim: Claim) -> _Ended:
        hook, verbose = self.task.hook, logger.isEnabledFor(logging.INFO)
        if verbose:
            self._log(run, "started", ", %.3f s late", max(0, claim.started_at - claim.due_at) / SECOND)
        self.listeners.notify("running", run.id)
        self.stuck_exit.started(run.id)
        overrun = None
        if hook.timeout is not None:
            on_stuck = partial(self.on_stuck, run.id)
            overrun = TimeoutWatcher(self.store, self.settings, self.listeners, run, hook.timeout, on_stuck)
        began = time.monotonic()

        error = call_hook(self.registry, hook, run)

        self.stuck_exit.ended(run.id)
        seconds, finished_at = time.monotonic() - began, self._now()
        self._busy_until = finished_at
        status: Status = "succeeded" if error is None else "failed"
        text = None if error is None else describe_error(error)
        if overrun is not None:
            timed_out = run._timed_out()
            overrun.end()
            if timed_out or overrun.announced:
                status, text = "timed_out", "\n".join(filter(None, [overrun.message, text]))
        if verbose or status != "succeeded":
            self._log(run, status, " after %.3f s", seconds, error)
        # A callback that returns has done its work, however late, and is not tried again.
        retry = error is not None and claim.retry_delay is not None
        return _Ended(Finish(run.id, status, finished_at, text, retry), seconds, bool(overrun and overrun.announced))

    def _log(self, run: CurrentRun, what: str, when: str, seconds: float, error: BaseException | None = None) -> None:
        level, holder = logging.INFO if what in ("started", "succeeded") else logging.ERROR, self.hold.holder
        values = run.id, run.hook, what, holder.host, holder.pid, seconds
        extra = {"run_id": run.id, "hook": run.hook}
        logger.log(level, "run %d of %r %s on %s (pid %d)" + when, *values, exc_info=error, extra=extra)

    def _explain_expiry(self, expired_at: int) -> str:
        if self._busy_until is None:
            with self.hold.session() as session:
                self._busy_until = self.store.claims.busy_until(session, self.task.hook.name, self._now())
        return explain_expiry(self.task.hook, expired_at, self._busy_until, self.task.backlog.due_by)

    def _expire(self, run: CurrentRun, reason: str) -> _Ended:
        extra = {"run_id": run.id, "hook": run.hook}
        logger.warning("run %d of %r expired. %s", run.id, run.hook, reason, extra=extra)
        return _Ended(Finish(run.id, "expired", self._now(), reason, False), 0, False)

    def _report(self, ended: _Ended, recorded: bool) -> None:
        during, hook, run_id, status = self.task.during, self.task.hook.name, ended.finish.run, ended.finish.status
        if recorded:
            if not ended.announced:
                self.listeners.notify(status, run_id)
            if not self.task.stuck:
                during.count(status)
        else:
            reason = self._ledger.failure or RunDisplaced("it had been displaced")
            during.note_failure(f"run {run_id} of {hook!r} {status}, but counts as crashed", reason)
            during.crashed.add(run_id)
            status = "crashed"
        if during.on_outcome is not None:
            during.on_outcome(Outcome(run_id, hook, status, ended.seconds))
