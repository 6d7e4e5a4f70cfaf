"""Chooses an event for each free thread, and gives it its slots and its claim. Hooks take turns."""

import math
import time
from collections.abc import Callable, Collection, Sequence

from scheduler.dispatch.commit import StoreClock
from scheduler.dispatch.lane import ActiveRun, Lane
from scheduler.dispatch.lanes import Lanes
from scheduler.dispatch.lines import Lines
from scheduler.dispatch.occurrences import explain_expiry, plan_claim
from scheduler.dispatch.slots import Slots, share_out
from scheduler.errors import StoreUnavailable
from scheduler.guard.held_slot import HeldSlot
from scheduler.guard.holder import Holder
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
# A lock that fails so slowly is taken to be down, and is not asked again for each of the other hooks.
_SLOW_FAILURE_SECONDS = 1.0


class Chooser:
    def __init__(
        self, store: Store, holder: Holder, lanes: Lanes, lines: Lines, slots: Slots, clock: StoreClock
    ) -> None:
        self._store = store
        self._holder = holder
        self._lanes = lanes
        self._lines = lines
        self._slots = slots
        self._clock = clock

    def choose(self, threads: int) -> list[ActiveRun]:
        """Up to ``threads`` runs, each with its slots and its claim. An error ends every lane's work for now."""
        chosen: list[ActiveRun] = []
        lanes = self._lanes.open_lanes()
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
                    self._lanes.vacate(run)
            for lane in lanes:
                lane.give_up(error)
            return []
        return chosen

    def _pick(self, lanes: Collection[Lane], threads: int, chosen: list[ActiveRun]) -> None:
        now, held = time.monotonic(), {run.row.lock_name or "" for run in self._lanes.runs()}
        picked: dict[str, int] = {}  # The runs that have yet to get a slot, by their hooks' lock names.
        while len(chosen) < threads:
            offers = {
                lane: row
                for lane in lanes
                if lane.is_open
                and self._slots.have_room(lane, now, picked.get(lane.hook.lock_name, 0))
                and self._slots.resting_until(lane, now) <= now
                and (row := lane.backlog.first(held))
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
                self._lines.skip(lane, row)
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
                self._lanes.vacate(run)  # At once: the next run may lack just this run's slot.
                lacking.append(run)
        return lacking

    def _provide_own_slots(self, lane: Lane, runs: list[ActiveRun]) -> list[ActiveRun]:
        served = len(runs)
        for name in lane.lock_names:
            slots = _from_guard(lane, self._slots.provide, HookLock(name, lane.hook.concurrency), served) or []
            served = len(slots)
            share_out(slots, runs[:served])
        for run in runs[served:]:
            self._lanes.vacate(run)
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
