"""The lanes of a process: when each opens and closes, and a run's place in its lane."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from scheduler.dispatch.backlog import Backlog
from scheduler.dispatch.commit import StoreClock
from scheduler.dispatch.lane import ActiveRun, Lane, Turn
from scheduler.dispatch.lines import Lines
from scheduler.dispatch.passes import Assignment, Pass
from scheduler.dispatch.slots import Slots
from scheduler.domain.times import SECOND
from scheduler.errors import StoreUnavailable
from scheduler.guard.guard import Guard, describe_holders
from scheduler.store import Store

# A lane that waits for a moment to come looks this often whether its pass was stopped.
_LONGEST_REST_SECONDS = 0.25


class Lanes:
    def __init__(
        self,
        store: Store,
        guard: Guard,
        lines: Lines,
        slots: Slots,
        clock: StoreClock,
        look_again: Callable[[float], None],
    ) -> None:
        self._look_again = look_again
        self._store = store
        self._guard = guard
        self._holder = guard.holder()
        self._slots = slots
        self._clock = clock
        self._lines = lines
        self._lanes: dict[str, Lane] = {}  # by hook

    def open_lanes(self) -> list[Lane]:
        return [lane for lane in self._lanes.values() if lane.is_open]

    def runs(self) -> list[ActiveRun]:
        return [run for lane in self._lanes.values() for run in lane.runs]

    def passes(self, ended: Sequence[ActiveRun]) -> set[Pass]:
        """Those that have an open lane, or a run that is not stuck: in its lane, or ``ended`` and not yet recorded."""
        passes, runs = set(), list(ended)
        for lane in self._lanes.values():
            runs += lane.runs
            if lane.is_open:
                passes.add(lane.current_pass)
        for run in runs:
            if not run.stuck:
                passes.add(run.current_pass)
        return passes

    # Opening and closing

    def admit(self, assignments: Sequence[Assignment]) -> None:
        """Closes the lanes whose pass has stopped, and opens one for each assignment unless another pass has it."""
        for each in self._lanes.values():
            each.is_open = each.is_open and not each.current_pass.stopped
        for new in assignments:
            self._clock.has_reached(new.scope.due_by)
            lane, current_pass = self._lanes.get(new.hook.name), new.current_pass
            if current_pass.stopped:
                continue
            if lane and not lane.manual and current_pass.continues(lane.current_pass):
                lane.backlog.restart(new.scope)
                self._open(new, lane.backlog, lane.turn if lane.is_open else Turn(new.looked_at))
            elif lane and lane.is_open and (lane.current_pass.awaited or lane.backlog.has_events):
                current_pass.note_busy(new.hook.name, self._describe_holders(lane))
            else:
                backlog = Backlog(self._store, self._holder, self._clock.checked_now, new.scope, new.chosen)
                self._open(new, backlog, Turn(new.looked_at))

    def _open(self, new: Assignment, backlog: Backlog, turn: Turn) -> None:
        terms = new.current_pass, new.hook, self._holder.lock_names(new.hook), new.locks, backlog
        manual = new.chosen is not None
        backlog.handed_over = deque(new.handed_over)
        backlog.rate_of_names = new.hook.rate if new.hook.rate_by else None
        if (lane := self._lanes.get(new.hook.name)) is None:
            self._lanes[new.hook.name] = Lane(*terms, manual, turn, rate_ends=new.rate_ends)
            return
        if not lane.is_open:
            lane.errors_in_a_row, lane.busy_until = 0, None
        lane.current_pass, lane.hook, lane.lock_names, lane.locks, lane.backlog = terms
        lane.manual, lane.turn, lane.is_open, lane.rate_ends = manual, turn, True, new.rate_ends

    def wait_for_rate(self, lane: Lane, seconds: float) -> None:
        """Meanwhile its events do not hold up their lines."""
        lane.rate_ends = time.monotonic() + seconds
        self._look_again(seconds)
        for other in self.open_lanes():
            if other.backlog.waiting and not other.manual:
                other.backlog.restart(other.backlog.scope)

    def close_finished(self, now: float, *, thread_is_free: bool) -> float:
        """Closes those that have nothing to start, now or when a run ends. Returns when to choose again.

        ``now`` is from before the last choice, so that a wait which has ended since is not overlooked.
        """
        choose_at, blocked = 0.0 if self._lines.moved else math.inf, []
        for lane in list(self._lanes.values()):
            backlog = lane.backlog
            if not lane.is_open:
                if not (lane.runs or backlog.remembers):
                    del self._lanes[lane.hook.name]
            elif lane.rate_ends > max(now, lane.current_pass.waits_for_rates) and not backlog.handed_over:
                lane.is_open = False
            elif not backlog.has_events:
                if (until := self._next_name_within_rate(lane)) < lane.current_pass.waits_for_rates:
                    choose_at = min(choose_at, until, now + _LONGEST_REST_SECONDS)
                elif backlog.waits_for_a_holder or any(map(lane.is_due_again, lane.runs)):
                    blocked.append(lane)
                else:
                    lane.is_open = False
                    lane.current_pass.busy.discard(lane.hook.name)
            elif (until := self._slots.resting_until(lane, now)) > now:
                choose_at = min(choose_at, until, now + _LONGEST_REST_SECONDS)
            elif not self._slots.have_room(lane, now):
                blocked.append(lane)
            elif thread_is_free:
                choose_at = 0
        runs = self.runs() if blocked else []
        for lane in blocked:
            if choose_at and not any(_may_free(run, lane) for run in runs):
                lane.is_open = False
                lane.current_pass.note_busy(lane.hook.name, self._describe_holders(lane))
        return choose_at

    def _next_name_within_rate(self, lane: Lane) -> float:
        """On the monotonic clock. It also asks for a pass at that time, in case the lane has closed by then."""
        if (until := lane.backlog.next_rate_end) is None:
            return math.inf
        self._look_again(seconds := (until - self._clock.now()) / SECOND)
        return time.monotonic() + seconds

    def _describe_holders(self, lane: Lane) -> str:
        if lane.backlog.waiting and not lane.backlog.has_events:
            return f"whatever has the lock name {next(iter(lane.backlog.waiting))!r}"
        try:
            return describe_holders([lease for lease in self._guard.leases() if lease.name in lane.lock_names])
        except StoreUnavailable:
            return "somebody else"

    # A run's place in its lane

    def vacate(self, run: ActiveRun) -> None:
        """Frees the run's thread, slots and lock name for the next choice."""
        lane = run.lane
        lane.runs.remove(run)
        self._slots.give_back(run.slots)
        self._lines.let_go(run, self._lanes.values())
        if run.id:
            lane.turn.waiting_since = run.ended_at
            if run.expiry is None:
                lane.busy_until = run.finish.end.finished_at

    def occupy(self, run: ActiveRun) -> None:
        """Undoes ``vacate`` for a run whose end could not be recorded."""
        run.lane.runs.add(run)
        self._slots.occupy(run.slots)

    def did_not_start(self, run: ActiveRun, *, refused: bool, name_until: int) -> None:
        """``name_until`` is when the rate of its lock name allows a start."""
        lane = run.lane
        self.vacate(run)
        if not refused or (run.claim.rate is not None and lane.rate_ends > time.monotonic()):
            lane.backlog.offer(run.row)
            return
        if name_until > run.claim.start.started_at and not lane.manual:
            lane.backlog.wait_for_rate(run.row.lock_name or "", name_until)
        self._lines.skip(lane, run.row)

    def offer_again(self, run: ActiveRun) -> None:
        """With ``catch_up``, one pass runs every occurrence that is overdue."""
        lane = run.lane
        if lane.is_open and lane.is_due_again(run):
            with suppress(StoreUnavailable), self._holder.connection() as session:  # Or the next pass finds it.
                for row in self._store.due_events.by_id(session, [run.claim.origin or 0]):
                    if row.due_at <= lane.backlog.scope.due_by:
                        lane.backlog.offer(row)


def _may_free(run: ActiveRun, lane: Lane) -> bool:
    """Whether the run's end may let the lane go on. A pass that is waited for waits only for its own runs."""
    if run.stuck or (lane.current_pass.awaited and run.current_pass is not lane.current_pass):
        return False
    return not lane.backlog.has_events or any(slot.key.name in lane.lock_names for slot in run.slots)
