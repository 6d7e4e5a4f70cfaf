"""The slots that this process holds for its runs. A slot passes from one run to the next without being released."""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence

from scheduler.dispatch.lane import ActiveRun, Lane
from scheduler.guard.held_slot import HeldSlot
from scheduler.guard.holder import Holder
from scheduler.store.hooks import HookLock

# Long enough for somebody who waits in cron.lock() to look again, connect and take the slot.
_GIVE_WAY_SECONDS = 0.3


class Slots:
    def __init__(self, holder: Holder) -> None:
        self.idle: list[HeldSlot] = []
        self._in_use: defaultdict[str, set[HeldSlot]] = defaultdict(set)  # by lock name
        self._giving_way: dict[str, float] = {}
        self._holder = holder

    def in_use(self, name: str) -> int:
        return len(self._in_use.get(name, ()))

    def have_room(self, lane: Lane, now: float, picked: int = 0) -> bool:
        """Whether the hook may get a further slot besides those ``picked``, as far as this process knows."""
        most = lane.turn.most_slots if now < lane.turn.full_until else lane.hook.concurrency
        return self.in_use(lane.hook.lock_name) + picked < most

    def resting_until(self, lane: Lane, now: float) -> float:
        """The lane starts nothing before then: it is over its rate, or somebody waits for one of its locks."""
        rate_ends = 0 if lane.backlog.handed_over else lane.rate_ends
        if not self._giving_way:
            return rate_ends
        self._giving_way = {name: until for name, until in self._giving_way.items() if until > now}
        return max(rate_ends, *(self._giving_way.get(name, 0) for name in lane.lock_names))

    def provide(self, lock: HookLock, count: int) -> list[HeldSlot]:
        """Up to ``count`` slots: idle ones first, then from the guard."""
        slots = [slot for slot in self.idle if slot.key.name == lock.name and _serves(slot, lock)][:count]
        if len(slots) < count:
            taken = self._holder.take(lock.name, range(lock.slots), count - len(slots))
            self.idle += taken
            slots += taken
        self.occupy(slots)
        return slots

    def provide_rest(self, lock: HookLock, own: Sequence[HeldSlot]) -> list[HeldSlot] | None:
        """Every slot of a lock that is not among a run's ``own``; None unless all of them can be had."""
        owned = sum(slot.key.name == lock.name for slot in own)
        if self.in_use(lock.name) > owned:
            return None
        slots = self.provide(lock, lock.slots - owned)
        if len(slots) + owned >= lock.slots:
            return slots
        self.give_back(slots)
        return None

    def occupy(self, slots: Sequence[HeldSlot]) -> None:
        for slot in slots:
            self.idle.remove(slot)
            self._in_use[slot.key.name].add(slot)

    def give_back(self, slots: Sequence[HeldSlot]) -> None:
        for slot in slots:
            self.idle.append(slot)
            self._in_use[slot.key.name].remove(slot)
            if slot.wanted:
                self._give_way(slot)

    def release_idle(self, keep: Collection[HeldSlot]) -> list[int]:
        """Returns the runs that it had to record as crashed."""
        released = [slot for slot in self.idle if slot not in keep]
        if not released:
            return []
        self.idle = [slot for slot in self.idle if slot in keep]
        crashed = self._holder.release(released)
        for slot in released:
            if not self.in_use(slot.key.name):
                self._in_use.pop(slot.key.name, None)
            if slot.wanted:
                self._give_way(slot)
        return crashed

    def _give_way(self, slot: HeldSlot) -> None:
        self._giving_way[slot.key.name] = time.monotonic() + _GIVE_WAY_SECONDS


def share_out(slots: Sequence[HeldSlot], runs: Sequence[ActiveRun]) -> None:
    """One for each run. A line stays with its slot where it can, so that its name need not be written anew."""
    by_name = {slot.last_name: slot for slot in slots if slot.last_name is not None}
    kept = {run: by_name[name] for run in runs if (name := run.row.lock_name) in by_name} if by_name else {}
    others = (slot for slot in slots if slot not in kept.values())
    for run in runs:
        run.slots.append(slot := kept.get(run) or next(others))
        slot.last_name = run.row.lock_name


def _serves(slot: HeldSlot, lock: HookLock) -> bool:
    return slot.key.slot < lock.slots and not (slot.wanted or slot.spent or slot.displaced)
