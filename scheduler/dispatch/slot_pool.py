"""The slots that this process holds for its runs. A slot passes from one run to the next without being released."""

import time
from collections.abc import Collection, Sequence

from scheduler.guard.held_slot import HeldSlot
from scheduler.guard.holder import Holder
from scheduler.store.hooks import HookLock

# Long enough for somebody who waits in cron.lock() to look again, connect and take the slot.
_GIVE_WAY_SECONDS = 0.3


class SlotPool:
    def __init__(self, holder: Holder) -> None:
        self.in_use: dict[str, int] = {}  # by lock name
        self.idle: list[HeldSlot] = []
        self.giving_way: dict[str, float] = {}  # Until when no run starts under each of these lock names.
        self._holder = holder

    def provide(self, name: str, concurrency: int, count: int) -> list[HeldSlot]:
        """Up to ``count`` slots: idle ones first, then from the guard."""
        slots = [slot for slot in self.idle if slot.key.name == name and slot.key.slot < concurrency and _usable(slot)]
        del slots[count:]
        if len(slots) < count:
            slots += self._take(name, concurrency, count - len(slots))
        self.occupy(slots)
        return slots

    def provide_rest(self, lock: HookLock, own: HeldSlot) -> list[HeldSlot] | None:
        """Every slot of a lock besides ``own``; None unless all of them can be had."""
        has_one = own.key.name == lock.name
        if self.in_use.get(lock.name, 0) > has_one:
            return None
        slots = self.provide(lock.name, lock.slots, lock.slots - has_one)
        if len(slots) + has_one >= lock.slots:
            return slots
        self.give_back(slots)
        return None

    def _take(self, name: str, concurrency: int, count: int) -> list[HeldSlot]:
        slots = self._holder.take(name, range(concurrency), count)
        self.idle += slots
        return slots

    def occupy(self, slots: Sequence[HeldSlot]) -> None:
        for slot in slots:
            self.idle.remove(slot)
            self.in_use[slot.key.name] = self.in_use.get(slot.key.name, 0) + 1

    def give_back(self, slots: Sequence[HeldSlot]) -> None:
        for slot in slots:
            self.idle.append(slot)
            self.in_use[slot.key.name] -= 1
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
            if slot.wanted:
                self._give_way(slot)
        return crashed

    def is_giving_way(self, name: str, now: float) -> bool:
        if self.giving_way.get(name, now) > now:
            return True
        self.giving_way.pop(name, None)
        return False

    def _give_way(self, slot: HeldSlot) -> None:
        self.giving_way[slot.key.name] = time.monotonic() + _GIVE_WAY_SECONDS


def _usable(slot: HeldSlot) -> bool:
    return not (slot.wanted or slot.spent or slot.displaced)
