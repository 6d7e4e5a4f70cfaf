"""Chooses an event for each free thread, and gets each a slot of the guard. Hooks take turns."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

from scheduler.dispatch.active_run import ActiveRun
from scheduler.dispatch.backlog import Backlog
from scheduler.dispatch.occurrences import explain_expiry, plan_claim
from scheduler.dispatch.slot_pool import SlotPool
from scheduler.dispatch.store_clock import StoreClock
from scheduler.errors import StoreUnavailable
from scheduler.guard.held_slot import HeldSlot
from scheduler.guard.holder import Holder
from scheduler.store import Store
from scheduler.store.due_events import DueEvent
from scheduler.store.events import readable

# A hook keeps its turn this long, since changing slots costs two commits.
_TURN_SECONDS = 0.1
# A hook that has waited this long for a thread goes before any priority.
_LONGEST_WAIT_SECONDS = 1.0
# After finding a hook's other slots taken, we make do with ours for this long.
_FULL_SECONDS = 0.25
# A lock that fails so slowly is taken to be down, and is not asked again for each of the other hooks.
_SLOW_FAILURE_SECONDS = 1.0


class Selection:
    def __init__(
        self, store: Store, holder: Holder, slots: SlotPool, clock: StoreClock, backlogs: Collection[Backlog]
    ) -> None:
        self._backlogs = backlogs  # A live view of those that are open.
        self._store = store
        self._holder = holder
        self._slots = slots
        self._clock = clock
        self._names: dict[str, int] = {}  # The lock names of this process's runs.

    def choose(self, threads: int) -> list[ActiveRun]:
        """Up to ``threads`` runs, each with its slots and its claim."""
        chosen: list[ActiveRun] = []
        try:
            while True:
                first_new = len(chosen)
                self._pick(self._backlogs, threads, chosen)
                lacking = self._provide_slots(chosen[first_new:])
                if not lacking:
                    break
                chosen = [run for run in chosen if run not in lacking]
                for run in lacking:
                    self.vacate(run)
            self._plan(chosen)
        except BaseException:
            for run in chosen:
                self.vacate(run)
            raise
        return chosen

    def vacate(self, run: ActiveRun) -> None:
        """Frees the run's slots and its lock name for the next choice."""
        self._slots.give_back(run.slots)
        if (name := run.row.lock_name) is not None:
            self._names[name] -= 1
            if not self._names[name]:
                del self._names[name]
        run.backlog.runs -= not run.stuck
        if run.id:
            run.backlog.turn.waiting_since = run.ended_at
            if run.expiry is None:
                run.backlog.busy_until = run.finish.end.finished_at
        for backlog in self._backlogs:
            if run.id:
                backlog.name_freed(name)
            elif name is not None and backlog is not run.backlog:
                backlog.look_at_line(name)

    def occupy(self, run: ActiveRun) -> None:
        self._slots.occupy(run.slots)
        if run.row.lock_name is not None:
            self._names[run.row.lock_name] = self._names.get(run.row.lock_name, 0) + 1
        run.backlog.runs += not run.stuck

    def has_room(self, backlog: Backlog, now: float, picked: int = 0) -> bool:
        """Whether the hook may get a further slot, as far as this process knows."""
        turn, name = backlog.turn, backlog.hook.lock_name
        if backlog.failure or (self._slots.giving_way and self._slots.is_giving_way(name, now)):
            return False
        most = turn.most_slots if now < turn.full_until else backlog.hook.concurrency
        return self._slots.in_use.get(name, 0) + picked < most

    def _pick(self, backlogs: Collection[Backlog], threads: int, chosen: list[ActiveRun]) -> None:
        now = time.monotonic()
        picked: dict[str, int] = {}  # by lock name
        while len(chosen) < threads:
            offers = {}
            for backlog in backlogs:
                if self.has_room(backlog, now, picked.get(backlog.hook.lock_name, 0)) and (
                    row := backlog.first(self._holder, self._names, self._clock)
                ):
                    offers[backlog] = row
            if not offers:
                return
            backlog = next(iter(offers)) if len(offers) == 1 else self._next_in_turn(offers, now)
            backlogs = offers
            if (run := self._take(backlog)) is not None:
                chosen.append(run)
                picked[run.hook.lock_name] = picked.get(run.hook.lock_name, 0) + 1

    def _next_in_turn(self, offers: dict[Backlog, DueEvent], now: float) -> Backlog:
        def order(backlog: Backlog) -> tuple[float, int, int, float]:
            turn = backlog.turn
            if turn.began is not None and now - turn.began > _TURN_SECONDS:
                turn.began, turn.last_ended = None, now
            overdue = turn.waiting_since if now - turn.waiting_since > _LONGEST_WAIT_SECONDS else math.inf
            return overdue, offers[backlog].priority, backlog.runs, turn.last_ended

        backlog = min(offers, key=order)
        turn = backlog.turn
        turn.waiting_since, turn.began = now, turn.began or now
        return backlog

    def _take(self, backlog: Backlog) -> ActiveRun | None:
        row = whole = backlog.take()
        if row.args is None:
            with self._holder.connection() as session:
                found = self._store.due_events.by_id(session, [row.id], whole=True)
            if not found or found[0].revision != row.revision:
                backlog.skip(row)
                return None
            whole = found[0]
        if (event := readable(whole)) is None:
            backlog.corrupt(row)
            return None
        run = ActiveRun(backlog, backlog.hook, row, event, [])
        self.occupy(run)
        return run

    def _provide_slots(self, runs: Sequence[ActiveRun]) -> list[ActiveRun]:
        """Returns the runs that must wait after all."""
        by_backlog: dict[Backlog, list[ActiveRun]] = {}
        for run in runs:
            by_backlog.setdefault(run.backlog, []).append(run)
        lacking = []
        for backlog, wanting in by_backlog.items():
            hook = backlog.hook
            slots = _from_guard(backlog, self._slots.provide, hook.lock_name, hook.concurrency, len(wanting)) or []
            for run, slot in zip(wanting, slots, strict=False):
                run.slots.append(slot)
            for run in wanting[len(slots) :]:
                turn = backlog.turn
                turn.most_slots, turn.full_until = (
                    self._slots.in_use.get(hook.lock_name, 0),
                    time.monotonic() + _FULL_SECONDS,
                )
                backlog.put_back(run.row)
                lacking.append(run)
        for run in runs:
            if not run.slots or (name := run.row.lock_name) is None:
                continue
            if lock := run.backlog.locks.get(name) or self._holder.lock_of_event(name, run.slots[0]):
                if (others := _from_guard(run.backlog, self._slots.provide_rest, lock, run.slots[0])) is None:
                    self._slots.give_back([run.slots.pop()])  # At once: the next run may lack just this one.
                    run.backlog.pass_over(run.row)
                    lacking.append(run)
                else:
                    run.slots += others
        return lacking

    def _plan(self, chosen: Sequence[ActiveRun]) -> None:
        holder = self._holder
        now = self._clock.checked_now(holder) if chosen else 0
        for run in chosen:
            run.claim, expired_at = plan_claim(run, now, holder.host, holder.pid, exact_clock=self._clock.exact)
            if expired_at is not None:
                backlog = run.backlog
                if backlog.busy_until is None:
                    with holder.connection() as session:
                        backlog.busy_until = self._store.runs.busy_until(session, run.hook.name, now)
                began = backlog.scope.due_by
                run.expiry = explain_expiry(run.hook, run.row.lock_name, expired_at, backlog.busy_until, began)


def _from_guard(backlog: Backlog, provide: Callable[..., list[HeldSlot] | None], *args: Any) -> list[HeldSlot] | None:
    """A lock that fails for one name, such as a file of another user's, ends only that hook's backlog."""
    began = time.monotonic()
    try:
        return provide(*args)
    except Exception as error:
        if isinstance(error, StoreUnavailable) or time.monotonic() - began > _SLOW_FAILURE_SECONDS:
            raise
        backlog.failure = error
        return None
