"""The guard for code that the dispatcher does not run: ``cron.lock`` and ``@cron.exclusive``."""

import functools
import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timedelta, tzinfo
from typing import Any

from scheduler.errors import LockBusy
from scheduler.guard.guard import Guard, describe_holders
from scheduler.guard.held_slot import Hold
from scheduler.logs import logger
from scheduler.registry import Function, Registry
from scheduler.store import Store
from scheduler.store.connection.session import Contended, Session
from scheduler.store.leases import Lease
from scheduler.times import DAY, HOUR, MINUTE, to_datetime, to_micros

_POLL_SECONDS = 0.05


class Guarded:
    """What ``with cron.lock(...)`` gives."""

    def __init__(self, holds: list[Hold]) -> None:
        self._holds = holds
        self._told = False

    @property
    def cancelled(self) -> bool:
        """True once the guard is lost or in doubt."""
        self._told = self._told or any(hold.in_doubt() for hold in self._holds)
        return self._told


class Exclusion:
    def __init__(self, store: Store, registry: Registry, guard: Guard, timezone: tzinfo) -> None:
        self._store = store
        self._registry = registry
        self._guard = guard
        self._timezone = timezone

    @contextmanager
    def lock(self, name: str, wait: float) -> Iterator[Guarded]:
        deadline = time.monotonic() + wait
        lock_name, slots = self._resolve(name)
        holds: list[Hold] = []
        try:
            for slot in range(slots):  # In order, so that two waiters cannot each have half.
                holds.append(self._take(lock_name, slot, deadline))
            yield Guarded(holds)
        finally:
            for hold in reversed(holds):
                self._guard.release(hold)

    def enter(self, stack: ExitStack, name: str, once_per: int | None) -> bool:
        """Whether an exclusive function may be called now. Closing the stack frees the guard."""
        try:
            stack.enter_context(self.lock(name, 0))
        except LockBusy as busy:
            logger.info("a call was skipped: %s", busy)
            return False
        if once_per is None or self._store.write(lambda session: self._take_turn(session, name, once_per)):
            return True
        logger.info("a call was skipped: %r has already run in this period", name)
        return False

    def _take_turn(self, session: Session, name: str, period: int) -> bool:
        """A caller that comes once a period is now a little early, now late; the average stays at most one."""
        turn, now = self._store.shared_values.lock(session, "once_per", name), self._store.now(session)
        due = turn and _next_turn(turn, period, self._timezone)
        if now < due - min(period // 10, MINUTE):
            return False
        # The instant of this turn, not of the next: every release that shares the store reads it so.
        self._store.shared_values.set(session, "once_per", name, max(due, now))
        return True

    def _resolve(self, name: str) -> tuple[str, int]:
        """A hook's name stands for its lock, also where this process does not know the hook."""
        hooks = self._registry.hooks
        with self._store.session() as session:
            hook = hooks.get(name) or self._store.hooks.get(session, name)
            lock_name = name if hook is None else hook.lock_name
            leased = [lease.slot + 1 for lease in self._store.leases.read(session, lock_name)]
            stored = self._store.hooks.slots(session, lock_name)
        known = [hook.concurrency for hook in hooks.values() if hook.lock_name == lock_name]
        return lock_name, max([stored, *known, *leased])

    def _take(self, name: str, slot: int, deadline: float) -> Hold:
        sat_out_grace = False
        while (hold := self._guard.acquire(name, [slot])) is None:
            leases = self._challenge(name)
            if not sat_out_grace and (grace := self._guard.grace_left(leases)):
                # Even with no wait: else one crash would cost a daily job its next day too.
                sat_out_grace, deadline = True, max(deadline, time.monotonic() + grace + 4 * _POLL_SECONDS)
            holders = [lease for lease in leases if lease.slot == slot]
            if time.monotonic() >= deadline:
                if not holders and (hold := self._guard.acquire(name, [slot])):
                    break
                raise LockBusy(f"{name!r} is held by {describe_holders(holders)}")
            self._ask_for(holders)
            time.sleep(_POLL_SECONDS)
        return hold

    def _challenge(self, name: str) -> list[Lease]:
        for lease in self._guard.leases(name):
            if lease.expired:
                self._guard.challenge(lease)
        return self._guard.leases(name)

    def _ask_for(self, leases: list[Lease]) -> None:
        for lease in leases:
            with suppress(Contended), self._store.session() as session:
                self._store.leases.want(session, lease)


def _next_turn(turn: int, period: int, zone: tzinfo) -> int:
    """Whole days suit a caller that keeps to the zone's clock, and also one that comes every 24 hours."""
    if period % DAY:
        return turn + period
    # From a little before the turn, since a call meant for the skipped hour is made just after it.
    before, after = (to_datetime(at).astimezone(zone).replace(tzinfo=None) for at in (turn - 2 * HOUR, turn + period))
    skipped = max((after - before) // timedelta(microseconds=1) - period - 2 * HOUR, 0)
    day = to_datetime(turn).astimezone(zone).date() + timedelta(days=period // DAY)
    return max(turn + period - skipped, to_micros(datetime.combine(day, datetime.min.time(), zone)))


def guard_function(function: Function, enter: Callable[[ExitStack], bool]) -> Function:
    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            return function(*args, **kwargs) if enter(stack) else None

    @functools.wraps(function)
    async def guarded_async(*args: Any, **kwargs: Any) -> Any:
        import asyncio

        stack = ExitStack()
        entering = asyncio.ensure_future(asyncio.to_thread(enter, stack))

        async def leave() -> None:
            await asyncio.wait([entering])  # Cancelled or not, its thread may yet take the guard.
            await asyncio.to_thread(stack.close)

        try:
            return await function(*args, **kwargs) if await asyncio.shield(entering) else None
        finally:
            await asyncio.shield(leave())

    return guarded_async if inspect.iscoroutinefunction(function) else guarded
