"""The way of every run in this process: choose, claim, call, finish.

One commit records the runs that have ended, and claims an event for each thread that is free now. That is a *step*.
Only the thread that is in a step touches this state; the others hand it their news through the two queues.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial

from scheduler.dispatch.active_run import ActiveRun
from scheduler.dispatch.backlog import Backlog
from scheduler.dispatch.backlogs import Backlogs
from scheduler.dispatch.commits import Commits
from scheduler.dispatch.passes import Pass
from scheduler.dispatch.reporting import report_end, report_finish, report_start
from scheduler.dispatch.selection import Selection
from scheduler.dispatch.slot_pool import SlotPool
from scheduler.dispatch.store_clock import StoreClock
from scheduler.dispatch.stuck_runs import StuckRuns
from scheduler.dispatch.threads import Threads
from scheduler.domain.settings import Settings
from scheduler.domain.times import SECOND
from scheduler.errors import SchedulerError, StoreUnavailable
from scheduler.execution.calling import failure
from scheduler.execution.execute import Executor
from scheduler.execution.notifications import Listeners
from scheduler.execution.run_state import Ending
from scheduler.guard.guard import Guard, describe_holders
from scheduler.store import Store
from scheduler.store.claim_statements import RunEnd
from scheduler.store.claims import Finish
from scheduler.system.logs import logger

# A backlog is given up when this many of its claims in a row have failed with an error.
_MOST_ERRORS = 20
_FINISH_AGAIN_SECONDS = 0.1


class Engine:
    def __init__(
        self,
        store: Store,
        settings: Settings,
        guard: Guard,
        executor: Executor,
        listeners: Listeners,
        stuck: StuckRuns,
        look_again: Callable[[float], None],
    ) -> None:
        """``look_again`` asks for another pass in so many seconds, if passes are being made."""
        self._store = store
        self._settings = settings
        self._guard = guard
        self._executor = executor
        self._listeners = listeners
        self._stuck = stuck
        self._look_again = look_again
        holder = guard.holder()
        self._clock = StoreClock(store, exact=settings.clock is not None)
        self._slots = SlotPool(holder)
        open_backlogs: dict[str, Backlog] = {}
        self._selection = Selection(store, holder, self._slots, self._clock, open_backlogs.values())
        self._commits = Commits(store, settings, holder, self._clock.now)
        self._backlogs = Backlogs(open_backlogs, self._selection, self._slots, self._describe_holders)
        self._threads = Threads(self._step, self._call)  # They take turns at _step, and _call each run it returns.
        self._runs: set[ActiveRun] = set()  # from the claim until the finish is recorded
        self._calling = 0  # Those of them that have a thread, and are not stuck.
        self._postponed: list[ActiveRun] = []  # Their finish is to be tried again.
        self._postponed_until = math.inf
        self._ended: deque[ActiveRun] = deque()
        self._got_stuck: deque[ActiveRun] = deque()

    def submit(self, backlogs: Collection[Backlog]) -> None:
        self._backlogs.add(backlogs)
        if backlogs and not self._threads.request_step():
            for backlog in filter(self._backlogs.withdraw, backlogs):
                error = SchedulerError("can't start new thread")
                backlog.current_pass.note_failure(f"hook {backlog.hook.name!r} was not run", error)

    def wait(self, current_pass: Pass | None = None, seconds: float | None = None) -> bool:
        """Until the runs of one pass, or all, are recorded or stuck. False if time ran out."""
        if self._backlogs.has_any(current_pass) and (current_pass is None or current_pass.stopped):
            self._threads.request_step()  # A backlog that waits for a thread must learn that it is stopped.
        return self._backlogs.wait(current_pass, seconds)

    # Calling: in any of the threads

    def _call(self, run: ActiveRun) -> None:
        """Calls a claimed run and queues its finish, which the next step records."""
        began, current_pass = time.monotonic(), run.backlog.current_pass
        try:
            if run.expiry is None:
                report_start(run, self._listeners)
                run.ending = self._executor.execute(
                    run.id,
                    run.hook,
                    run.event,
                    run.claim.start,
                    run.slots,
                    is_first=not run.row.origin_id,
                    stopping=lambda: current_pass.stopped,
                    on_stuck=partial(self._note_stuck, run),
                )
            else:
                run.ending = Ending("expired", run.expiry)
        except BaseException as error:  # Ours, not the callback's. The run is claimed, so it must be recorded.
            run.ending = failure(error)
        run.ended_at = time.monotonic()
        run.seconds, ending, start = run.ended_at - began, run.ending, run.claim.start
        finished_at = start.started_at + round(run.seconds * SECOND)
        with suppress(Exception):  # The user's clock and log handlers may raise.
            finished_at = self._clock.now()
            report_end(run)
        run.ending = ending.released()
        message = ending.message and self._store.storable(ending.message)
        end = RunEnd(run.id, ending.status, finished_at, message, start.token)
        retry = ending.may_retry and start.retry_delay is not None
        details = ending.details
        if details is None and (run.row.origin_id or (start.on_failure and ending.status != "succeeded")):
            details = {}  # A retry may have inherited a checkpoint, and a failure has an alert to queue.
        run.finish = Finish(end, run.claim.names, retry, ending.snooze, ending.fenced, details)
        self._ended.append(run)

    def _note_stuck(self, run: ActiveRun) -> None:
        """A stuck run keeps its guard, but no longer counts against the threads or is waited for."""
        self._got_stuck.append(run)
        self._threads.request_step()

    # A step: in one thread at a time

    def _step(self) -> tuple[list[ActiveRun], float]:
        started: list[ActiveRun] = []
        try:
            return started, self._finish_and_claim(started)
        except BaseException:  # The threads must outlive anything, such as a log handler that raises.
            with suppress(Exception):
                logger.exception("the dispatcher failed and will go on")
            return started, time.monotonic() + self._settings.heartbeat

    def _finish_and_claim(self, started: list[ActiveRun]) -> float:
        """Fills ``started`` with the runs to call. Returns when to step again even if none ends; 0 is at once."""
        if self._postponed and time.monotonic() >= self._postponed_until:
            self._finish_postponed()
        ended = self._collect_ended()
        for backlog in self._backlogs.admit():
            self._clock.has_reached(backlog.scope.due_by)

        if any(slot.spent for slot in self._slots.idle):  # First, or its hook would find that slot taken.
            self._release_idle(ended)
        now = time.monotonic()
        chosen = self._choose()
        if self._slots.idle or self._backlogs.closing:
            self._release_idle(ended)
        if ended or chosen:
            self._commits.commit(ended, chosen)

        started += [run for run in chosen if run.id]  # The commit gave an id to each run that it claimed.
        self._runs.update(started)
        self._calling += len(started)
        self._after_claims(chosen)
        for run in ended:
            if run.recorded is None:
                self._selection.occupy(run)
                self._postpone(run)
            else:
                self._after_finish(run)
        come_back_at = min(self._backlogs.close_exhausted(self._runs, now), self._postponed_until)
        unsettled = self._slots.idle or any(not backlog.runs for backlog in self._backlogs.closing)
        return 0 if unsettled or len(started) < len(chosen) else come_back_at

    def _collect_ended(self) -> list[ActiveRun]:
        """Their slots and names are free for the next choice, since finish and claim share a commit."""
        ended = [self._ended.popleft() for _ in range(len(self._ended))]
        while self._got_stuck:
            run = self._got_stuck.popleft()
            run.stuck = True
            run.backlog.runs -= 1
            self._calling -= 1
            self._stuck.add(run, [other for other in self._runs if not (other.stuck or other.ended_at)])
        for run in ended:
            self._calling -= not run.stuck
            self._selection.vacate(run)
        self._stuck.stop_claiming_if_due()
        return ended

    def _choose(self) -> list[ActiveRun]:
        chosen, backlogs = [], list(self._backlogs.open.values())
        try:
            chosen = self._selection.choose(self._settings.threads - self._calling)
        except Exception as error:
            for backlog in backlogs:
                backlog.failure = error
        for backlog in backlogs:
            if backlog.failure is not None:
                self._give_up(backlog, backlog.failure)
        return chosen

    def _release_idle(self, ended: Sequence[ActiveRun]) -> None:
        crashed = self._slots.release_idle(keep={slot for run in ended for slot in run.slots})
        for backlog in self._backlogs.closing:
            backlog.current_pass.crashed.update(crashed)
        self._stuck.forget_recorded()
        self._backlogs.finish_closed([run for run in ended if not run.stuck])

    def _after_claims(self, chosen: Sequence[ActiveRun]) -> None:
        for run in chosen:
            backlog = run.backlog
            if run.id:
                backlog.current_pass.started += 1
                backlog.errors_in_a_row = 0
            else:
                self._selection.vacate(run)
                backlog.skip(run.row) if run.refused else backlog.put_back(run.row)
            if run.failure is not None:
                backlog.errors_in_a_row += 1
                if run.refused and backlog.errors_in_a_row < _MOST_ERRORS:
                    backlog.current_pass.note_failure(f"an event of hook {run.hook.name!r} stays due", run.failure)
                else:
                    self._give_up(backlog, run.failure)
        while self._commits.rate_until:
            hook, until = self._commits.rate_until.popitem()
            run = next(run for run in chosen if run.hook.name == hook)
            if (seconds := (until - run.claim.start.started_at) / SECOND) > 0:
                run.backlog.current_pass.note_over_rate(seconds)
                self._look_again(seconds)
                self._backlogs.close(run.backlog)

    def _after_finish(self, run: ActiveRun) -> None:
        self._runs.discard(run)
        for slot in () if run.recorded else run.slots:
            slot.spent = True  # Releasing it records the run as crashed.
        report_finish(run, self._listeners)
        if run.backlog.closed or run.finish.retry or run.finish.snooze is not None or run.claim.start.on_failure:
            self._look_again(0)  # Events may have come, or waited, behind this run.

    def _postpone(self, run: ActiveRun) -> None:
        self._postponed.append(run)
        self._postponed_until = time.monotonic() + min(_FINISH_AGAIN_SECONDS, self._settings.heartbeat / 4)

    def _finish_postponed(self) -> None:
        """Each in a commit of its own, since it may well fail again."""
        runs, self._postponed, self._postponed_until = self._postponed, [], math.inf
        self._commits.commit_each(runs, [])
        for run in runs:
            if run.recorded is None:
                self._postpone(run)
            else:
                self._selection.vacate(run)
                self._after_finish(run)

    def _give_up(self, backlog: Backlog, error: Exception) -> None:
        if not backlog.closed:
            self._backlogs.close(backlog)
            backlog.current_pass.note_failure(f"hook {backlog.hook.name!r} stays due", error)

    def _describe_holders(self, lock_name: str) -> str:
        try:
            return describe_holders(self._guard.leases(lock_name))
        except StoreUnavailable:
            return "somebody else"
