"""The lanes of a process: when each opens and closes, and whose event gets a free thread. Hooks take turns."""

import math
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from scheduler.dispatch.backlog import Backlog
from scheduler.dispatch.commit import StoreClock
from scheduler.dispatch.lane import ActiveRun, Lane, Turn
from scheduler.dispatch.lines import Lines
from scheduler.dispatch.occurrences import explain_expiry, plan_claim
from scheduler.dispatch.passes import Assignment, Pass
from scheduler.dispatch.slots import Slots, share_out
from scheduler.domain.times import SECOND
from scheduler.errors import StoreUnavailable
from scheduler.guard.guard import Guard, describe_holders
from scheduler.guard.held_slot import HeldSlot
from scheduler.store import Store
from scheduler.store.due_events import DueEvent
from scheduler.store.events import readable
from scheduler.store.hooks import HookLock

# A hook keeps its turn this long, since changing slots costs two commits.
_TURN_SECONDS = 0.1
# A hook that has waited this long for a thread goes before any priority.
_LONGEST_WAIT_SECONDS = 1.0
# After finding a hook's other slots taken, we make do with ours for this long.
_FULL_SECONDS = 0.25
# A lane that waits for a moment to come looks this often whether its pass was stopped.
_LONGEST_REST_SECONDS = 0.25
# A lock that fails so slowly is taken to be down, and is not asked again for each of the other hooks.
_SLOW_FAILURE_SECONDS = 1.0


class Lanes:
    def __init__(
        self, store: Store, guard: Guard, slots: Slots, clock: StoreClock, look_again: Callable[[float], None]
    ) -> None:
        self._look_again = look_again
        self._store = store
        self._guard = guard
        self._holder = guard.holder()
        self._slots = slots
        self._clock = clock
        self._lines = Lines(store, self._holder, clock.checked_now)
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
            elif (until := self._resting_until(lane, now)) > now:
                choose_at = min(choose_at, until, now + _LONGEST_REST_SECONDS)
            elif not self._has_room(lane, now):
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
        self._skip(lane, run.row)

    def _skip(self, lane: Lane, row: DueEvent) -> None:
        """The event has changed, somebody else has it, or it must wait. Another may be first in its line."""
        if not lane.manual:
            lane.backlog.skip(row)
            self._lines.look_at(lane, row.lock_name)

    def offer_again(self, run: ActiveRun) -> None:
        """With ``catch_up``, one pass runs every occurrence that is overdue."""
        lane = run.lane
        if lane.is_open and lane.is_due_again(run):
            with suppress(StoreUnavailable), self._holder.connection() as session:  # Or the next pass finds it.
                for row in self._store.due_events.by_id(session, [run.claim.origin or 0]):
                    if row.due_at <= lane.backlog.scope.due_by:
                        lane.backlog.offer(row)

    # Choosing

    def choose(self, threads: int) -> list[ActiveRun]:
        """Up to ``threads`` runs, each with its slots and its claim. An error ends every lane's work for now."""
        chosen: list[ActiveRun] = []
        lanes = self.open_lanes()
        try:
            self._lines.follow(lanes)
            while True:
                first_new = len(chosen)
                self._pick(lanes, threads, chosen)
                if not (lacking := self._provide_slots(chosen[first_new:])):
                    break
                chosen = [run for run in chosen if run not in lacking]
            self._plan(chosen)
        except Exception as error:
            for run in chosen:
                if run in run.lane.runs:
                    self.vacate(run)
            for lane in lanes:
                lane.give_up(error)
            return []
        return chosen

    def _has_room(self, lane: Lane, now: float, picked: int = 0) -> bool:
        """Whether the hook may get a further slot, as far as this process knows."""
        most = lane.turn.most_slots if now < lane.turn.full_until else lane.hook.concurrency
        has_slot = self._slots.in_use(lane.hook.lock_name) + picked < most
        return has_slot and lane.is_open and self._resting_until(lane, now) <= now

    def _resting_until(self, lane: Lane, now: float) -> float:
        return max(
            0 if lane.backlog.handed_over else lane.rate_ends, self._slots.giving_way_until(lane.lock_names, now)
        )

    def _pick(self, lanes: Collection[Lane], threads: int, chosen: list[ActiveRun]) -> None:
        now, held = time.monotonic(), {run.row.lock_name or "" for run in self.runs()}
        picked: dict[str, int] = {}  # The runs that have yet to get a slot, by their hooks' lock names.
        while len(chosen) < threads:
            offers = {
                lane: row
                for lane in lanes
                if self._has_room(lane, now, picked.get(lane.hook.lock_name, 0)) and (row := lane.backlog.first(held))
            }
            if not offers:
                return
            lanes, lane = offers, next(iter(offers)) if len(offers) == 1 else _next_in_turn(offers, now)
            if (run := self._take(lane)) is not None:
                chosen.append(run)
                held.add(run.row.lock_name or "")
                picked[run.hook.lock_name] = picked.get(run.hook.lock_name, 0) + 1

    def _take(self, lane: Lane) -> ActiveRun | None:
        row = whole = lane.backlog.take()
        if row.args is None:
            with self._holder.connection() as session:
                found = self._store.due_events.by_id(session, [row.id], whole=True)
            if not found or found[0].revision != row.revision:
                self._skip(lane, row)
                return None
            whole = found[0]
        if (event := readable(whole)) is None:
            self._lines.drop_corrupt(lane, row)
            return None
        run = ActiveRun(lane, lane.current_pass, lane.hook, row, event, [])
        lane.runs.add(run)
        return run

    def _provide_slots(self, runs: Sequence[ActiveRun]) -> list[ActiveRun]:
        """Returns the runs that must wait after all, which it has vacated."""
        by_lane: dict[Lane, list[ActiveRun]] = {}
        for run in runs:
            by_lane.setdefault(run.lane, []).append(run)
        lacking: list[ActiveRun] = []
        for lane, wanting in by_lane.items():
            lacking += self._provide_own_slots(lane, wanting)
        for run in runs:
            if run.row.lock_name is not None and run not in lacking and not self._provide_named_slots(run):
                run.lane.backlog.skip(run.row)
                self.vacate(run)  # At once: the next run may lack just this run's slot.
                lacking.append(run)
        return lacking

    def _provide_own_slots(self, lane: Lane, runs: list[ActiveRun]) -> list[ActiveRun]:
        served = len(runs)
        for name in lane.lock_names:
            slots = _from_guard(lane, self._slots.provide, HookLock(name, lane.hook.concurrency), served) or []
            served = len(slots)
            share_out(slots, runs[:served])
        for run in runs[served:]:
            self.vacate(run)
            lane.backlog.offer(run.row)
            lane.turn.most_slots = self._slots.in_use(lane.hook.lock_name)
            lane.turn.full_until = time.monotonic() + _FULL_SECONDS
        return runs[served:]

    def _provide_named_slots(self, run: ActiveRun) -> bool:
        """A lock name that is a hook's stands for all of that hook's slots."""
        name = run.row.lock_name or ""
        if (lock := run.lane.locks.get(name) or self._holder.lock_of_event(name, run.slots)) is None:
            return True
        slots = _from_guard(run.lane, self._slots.provide_rest, lock, run.slots)
        run.slots += slots or []
        return slots is not None

    def _plan(self, chosen: Sequence[ActiveRun]) -> None:
        holder, now = self._holder, self._clock.checked_now() if chosen else 0
        for run in chosen:
            run.claim, expired_at = plan_claim(run, now, holder.host, holder.pid, exact_clock=self._clock.exact)
            if expired_at is not None:
                lane = run.lane
                if lane.busy_until is None:
                    with holder.connection() as session:
                        lane.busy_until = self._store.runs.busy_until(session, run.hook.name, now)
                began = lane.backlog.scope.due_by
                run.expiry = explain_expiry(run.hook, run.row.lock_name, expired_at, lane.busy_until, began)


def _next_in_turn(offers: dict[Lane, DueEvent], now: float) -> Lane:
    def order(lane: Lane) -> tuple[float, int, int, float]:
        turn = lane.turn
        if turn.began is not None and now - turn.began > _TURN_SECONDS:
            turn.began, turn.last_ended = None, now
        overdue = turn.waiting_since if now - turn.waiting_since > _LONGEST_WAIT_SECONDS else math.inf
        return overdue, offers[lane].priority, len(lane.runs), turn.last_ended

    lane = min(offers, key=order)
    lane.turn.waiting_since, lane.turn.began = now, lane.turn.began or now
    return lane


def _may_free(run: ActiveRun, lane: Lane) -> bool:
    """Whether the run's end may let the lane go on. A pass that is waited for waits only for its own runs."""
    if run.stuck or (lane.current_pass.awaited and run.current_pass is not lane.current_pass):
        return False
    return not lane.backlog.has_events or any(slot.key.name in lane.lock_names for slot in run.slots)


def _from_guard(lane: Lane, provide: Callable[..., list[HeldSlot] | None], *args: object) -> list[HeldSlot] | None:
    """A lock that fails for one name, such as a file of another user's, closes only that hook's lane."""
    began = time.monotonic()
    try:
        return provide(*args)
    except Exception as error:
        if isinstance(error, StoreUnavailable) or time.monotonic() - began > _SLOW_FAILURE_SECONDS:
            raise
        lane.give_up(error)
        return None
