"""The way of every run in this process: choose, claim, call, finish.

One commit records the runs that have ended, and claims an event for each thread that is free now. That is a *step*.
Only the thread that is in a step touches the lanes and slots; the others hand it their news through queues.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial

from scheduler.dispatch.choosing import Chooser
from scheduler.dispatch.commit import Checkpoints, Commits, Result, StoreClock
from scheduler.dispatch.lane import ActiveRun
from scheduler.dispatch.lanes import Lanes
from scheduler.dispatch.lines import Lines
from scheduler.dispatch.passes import Assignment, Pass
from scheduler.dispatch.reporting import report_end, report_finish, report_start
from scheduler.dispatch.slots import Slots
from scheduler.dispatch.stuck_runs import StuckRuns
from scheduler.dispatch.threads import Threads
from scheduler.domain.settings import Settings
from scheduler.domain.times import SECOND
from scheduler.errors import SchedulerError
from scheduler.execution.calling import failure
from scheduler.execution.execute import Executor
from scheduler.execution.notifications import Listeners
from scheduler.execution.run_state import Ending
from scheduler.guard.guard import Guard
from scheduler.store import Store
from scheduler.store.claim_statements import RunEnd
from scheduler.store.claims import Finish
from scheduler.store.rate_limits import Counted
from scheduler.system.logs import logger
from scheduler.system.signals import wait_for

# A lane is given up when this many of its claims in a row have failed with an error.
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
        self._executor = executor
        self._listeners = listeners
        self._stuck = stuck
        self._look_again = look_again
        holder = guard.holder()
        self._clock = StoreClock(store, holder, exact=settings.clock is not None)
        self._slots = Slots(holder)
        lines = Lines(store, holder, self._clock.checked_now)
        self._lanes = Lanes(store, guard, lines, self._slots, self._clock, look_again)
        self._chooser = Chooser(store, holder, self._lanes, lines, self._slots, self._clock)
        self._commits = Commits(store, settings, holder, self._clock.now)
        self._threads = Threads(self._step_safely, self._call)
        self._checkpoints = Checkpoints(self._threads.request_step)
        self._postponed: list[ActiveRun] = []  # Their end is to be sent again.
        self._postponed_until = math.inf
        self._ended: deque[ActiveRun] = deque()
        self._got_stuck: deque[ActiveRun] = deque()
        self._changed = threading.Condition()  # It guards the next two.
        self._arrived: list[Assignment] = []
        self._passes: set[Pass] = set()  # Those that were admitted and are not done.

    def submit(self, assignments: Collection[Assignment]) -> None:
        with self._changed:
            self._arrived += assignments
            if self._threads.request_step():
                return
            assignments, self._arrived = self._arrived, []
            self._changed.notify_all()
        for each in assignments:
            error = SchedulerError("can't start new thread")
            each.current_pass.note_failure(f"hook {each.hook.name!r} was not run", error)

    def wait(self, current_pass: Pass | None = None, seconds: float | None = None) -> bool:
        """Until the runs of one pass, or all, are recorded or stuck. False if time ran out."""

        def is_done() -> bool:
            passes = self._passes | {each.current_pass for each in self._arrived}
            return not passes if current_pass is None else current_pass not in passes

        with self._changed:
            if not is_done() and (current_pass is None or current_pass.stopped):
                self._threads.request_step()  # A lane that waits for a thread must learn that it is stopped.
            return wait_for(self._changed, is_done, seconds)

    # A step: in one thread at a time

    def _step(self, started: list[ActiveRun]) -> float:
        """Fills ``started`` with the runs to call. Returns when to step again even if none ends; 0 is at once."""
        self._send_postponed()
        ended = self._collect_ended()
        self._lanes.admit(self._collect_arrived())
        if any(slot.spent for slot in self._slots.idle):  # A lane cannot take such a slot anew until it is released.
            self._release_idle_slots(ended)

        now = time.monotonic()
        chosen = self._chooser.choose(self._free_threads())
        self._release_idle_slots(ended)
        result = self._commits.send(ended, chosen, self._checkpoints.take())

        self._checkpoints.answer(result.saved)
        self._settle_claims(chosen, result, started)
        self._settle_ends(ended, result)
        choose_at = self._lanes.close_finished(now, thread_is_free=self._free_threads() > 0)
        if self._slots.idle or self._lanes.passes(()) != self._passes:
            return 0  # The next step releases those slots, and then tells the passes that are done.
        return min(choose_at, self._postponed_until, self._stuck.drain_ends)

    def _step_safely(self) -> tuple[list[ActiveRun], float]:
        started: list[ActiveRun] = []
        try:
            return started, self._step(started)
        except BaseException:  # The threads must outlive anything, such as a log handler that raises.
            self._checkpoints.take()
            self._checkpoints.answer(saved=())
            with suppress(Exception):
                logger.exception("the dispatcher failed and will go on")
            return started, time.monotonic() + self._settings.heartbeat

    def _collect_ended(self) -> list[ActiveRun]:
        """Their slots and names are free for the next choice, since finish and claim share a commit."""
        ended = [self._ended.popleft() for _ in range(len(self._ended))]
        while self._got_stuck:
            self._stuck.add(self._got_stuck.popleft(), self._lanes.runs())
        for run in ended:
            self._lanes.vacate(run)
        if self._stuck.process_must_exit:
            self._stuck.move_towards_exit(self._lanes.runs())
        return ended

    def _collect_arrived(self) -> list[Assignment]:
        if not self._arrived:
            return []
        with self._changed:
            arrived, self._arrived = self._arrived, []
            self._passes |= {each.current_pass for each in arrived}
        return arrived

    def _free_threads(self) -> int:
        calling = self._lanes.runs()
        if self._stuck or self._postponed:
            calling = [run for run in calling if not (run.stuck or run in self._postponed)]
        return 0 if self._stuck.draining else self._settings.threads - len(calling)

    def _release_idle_slots(self, ended: Sequence[ActiveRun]) -> None:
        """Then it tells the passes that are done, so that none of them returns with a slot held."""
        crashed = self._slots.release_idle({slot for run in ended for slot in run.slots}) if self._slots.idle else []
        if self._stuck:
            self._stuck.forget_recorded([*ended, *self._lanes.runs()])
        passes = self._lanes.passes(ended)
        for each in (self._passes - passes or passes) if crashed else ():
            each.crashed.update(crashed)
        if passes != self._passes:
            with self._changed:
                self._passes = passes
                self._changed.notify_all()

    def _settle_claims(self, chosen: Sequence[ActiveRun], result: Result, started: list[ActiveRun]) -> None:
        for run, run_id in result.started.items():
            run.id = run_id
            started.append(run)
            run.current_pass.started += 1
            run.lane.errors_in_a_row = 0
        for slot in result.spent:
            slot.spent = True
        for run in chosen if result.rate_until or len(started) < len(chosen) else ():
            until, now = result.rate_until.get(Counted(run.hook.name, None), 0), run.claim.start.started_at
            if until > now:
                self._lanes.wait_for_rate(run.lane, (until - now) / SECOND)
            if not run.id:
                name_until = result.rate_until.get(Counted(run.hook.name, run.row.lock_name or ""), 0)
                self._lanes.did_not_start(run, refused=run in result.refused, name_until=name_until)
        for run, error in result.errors.items():
            run.lane.errors_in_a_row += 1
            if run in result.refused and run.lane.errors_in_a_row < _MOST_ERRORS:
                run.current_pass.note_failure(f"an event of hook {run.hook.name!r} stays due", error)
            else:
                run.lane.give_up(error)

    def _settle_ends(self, ended: Sequence[ActiveRun], result: Result) -> None:
        for run in ended:
            if run not in result.recorded and run not in result.lost:
                self._lanes.occupy(run)
                self._postponed.append(run)
                self._postponed_until = time.monotonic() + min(_FINISH_AGAIN_SECONDS, self._settings.heartbeat / 4)
                continue
            if run.id in result.cancelled:
                run.ending = run.ending._replace(status="cancelled", announced=False)
            for slot in run.slots if run in result.lost else ():
                slot.spent = True  # Releasing it records the run as crashed.
            report_finish(run, result.lost.get(run), self._listeners)
            self._lanes.offer_again(run)
            if not run.lane.is_open or run.finish.has_sequel:
                self._look_again(0)  # Events may have come, or waited, behind this run.

    def _send_postponed(self) -> None:
        if self._postponed and time.monotonic() >= self._postponed_until:
            runs, self._postponed, self._postponed_until = self._postponed, [], math.inf
            for run in runs:
                self._lanes.vacate(run)
            self._settle_ends(runs, self._commits.send_again(runs))

    # Calling: in any of the threads

    def _call(self, run: ActiveRun) -> None:
        """Calls a claimed run and queues its finish, which the next step records."""
        began, current_pass = time.monotonic(), run.current_pass
        try:
            if run.expiry is None:
                report_start(run, self._listeners)
                run.ending = self._executor.execute(
                    run.id,
                    run.hook,
                    run.event,
                    run.claim.start,
                    run.slots,
                    origin_id=run.row.origin_id,
                    stopping=lambda: current_pass.stopped,
                    save_checkpoint=None if self._store.dialect.is_cluster else partial(self._checkpoints.save, run),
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
        run.finish = Finish.of(
            end,
            ending.details,
            names=run.claim.names,
            stop=ending.stop,
            snooze=ending.snooze or 0,
            may_be_fenced=ending.fenced,
            has_waited=bool(run.row.retry_of),
        )
        self._ended.append(run)

    def _note_stuck(self, run: ActiveRun) -> None:
        """A stuck run keeps its guard, but no longer counts against the threads or is waited for."""
        self._got_stuck.append(run)
        self._threads.request_step()
