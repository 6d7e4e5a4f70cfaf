"""The guard for code that the dispatcher does not run: ``cron.lock`` and ``@cron.exclusive``."""

import functools
import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timedelta, tzinfo
from typing import Any

from scheduler.domain.registry import Function, Registry
from scheduler.domain.times import DAY, HOUR, MINUTE, UTC_NAMES, to_datetime, to_micros
from scheduler.errors import InvalidInput, LockBusy
from scheduler.guard.guard import Guard, describe_holders
from scheduler.guard.held_slot import HeldSlot
from scheduler.store import Store
from scheduler.store.connection.session import Contended, Refused, Session
from scheduler.store.hooks import HookLock
from scheduler.store.leases import Lease
from scheduler.system.logs import logger

_POLL_SECONDS = 0.05
_UNGUARDED = (
    "the function under @cron.exclusive {}, whose body would run after the lock is freed: decorate the async def "
    "itself, or put `with cron.lock(name):` inside the body"
)


class Guarded:
    """What ``with cron.lock(...)`` gives."""

    def __init__(self, slots: list[HeldSlot]) -> None:
        self._slots = slots
        self._told = False

    @property
    def cancelled(self) -> bool:
        """True once the guard is lost or in doubt."""
        self._told = self._told or any(slot.in_doubt() for slot in self._slots)
        return self._told


class Exclusion:
    def __init__(self, store: Store, registry: Registry, guard: Guard, timezone: tzinfo) -> None:
        self._store = store
        self._registry = registry
        self._guard = guard
        # Unless they are told otherwise, cron and APScheduler keep to the host's clock, which None stands for.
        self._callers_zones = [timezone, None] if str(timezone) in UTC_NAMES else [timezone]

    @contextmanager
    def lock(self, name: str, wait: float) -> Iterator[Guarded]:
        lock, slots = self._resolve(name), list[HeldSlot]()
        holder = self._guard.holder()
        try:
            self._take(lock, slots, time.monotonic() + wait)
            yield Guarded(slots)
        finally:
            holder.release(slots)

    def enter(self, stack: ExitStack, name: str, once_per: int | None) -> bool:
        """Whether an exclusive function may be called now. Closing the stack frees the guard."""
        try:
            stack.enter_context(self.lock(name, 0))
        except LockBusy as busy:
            logger.info("a call was skipped: %s", busy)
            return False
        if once_per is None or self.take_turn(name, once_per):
            return True
        logger.info("a call was skipped: %r has already run in this period", name)
        return False

    def take_turn(self, name: str, period: int) -> bool:
        """Whether the period has passed since the last turn. Call it with the guard held."""
        return self._store.write(lambda session: self._take_turn(session, name, period))

    def _take_turn(self, session: Session, name: str, period: int) -> bool:
        """A caller that comes once a period is now a little early, now late; the average stays at most one."""
        turn, now = self._store.shared_values.lock(session, "once_per", name), self._store.now(session)
        due = turn and min(_next_turn(turn, period, zone) for zone in self._callers_zones)
        if now < due - min(period // 10, MINUTE):
            return False
        # The instant of this turn, not of the next: every release that shares the store reads it so.
        self._store.shared_values.set(session, "once_per", name, max(due, now))
        return True

    def _resolve(self, name: str) -> HookLock:
        """A hook's name stands for its lock, also where this process does not know the hook."""
        self._store.dialect.encoding.check_name(name)
        with self._store.session() as session:
            lock = self._store.hooks.locks(session, self._registry.hooks.values()).get(name, HookLock(name, 1))
            in_use = [lease.slot + 1 for lease in self._store.leases.read(session, lock.name)]
        return HookLock(lock.name, max([lock.slots, *in_use]))

    def _take(self, lock: HookLock, slots: list[HeldSlot], deadline: float) -> None:
        """Fills ``slots``, or raises LockBusy."""
        sat_out_grace = False
        while (holders := self._try_taking(lock, slots)) is not None:
            holders = self._challenge(holders)
            if not sat_out_grace and (grace := self._guard.grace_left(holders)):
                # Even with no wait: else one crash would cost a daily job its next day too.
                sat_out_grace, deadline = True, max(deadline, time.monotonic() + grace + 4 * _POLL_SECONDS)
            if time.monotonic() >= deadline:
                if not holders and self._try_taking(lock, slots) is None:
                    return
                raise LockBusy(f"{lock.name!r} is held by {describe_holders(holders)}")
            self._ask_for(holders)
            time.sleep(_POLL_SECONDS)

    def _try_taking(self, lock: HookLock, slots: list[HeldSlot]) -> list[Lease] | None:
        """Takes every slot, and then the name that events may ask for. Returns who is in the way, or None."""
        holder = self._guard.holder()
        if len(slots) < lock.slots:
            # Only the first ones are kept, so that two waiters cannot each have half.
            others = [lease for lease in self._guard.leases(lock.name) if len(slots) <= lease.slot < lock.slots]
            free = range(len(slots), min((lease.slot for lease in others), default=lock.slots))
            slots += holder.take(lock.name, free, len(free)) if free else []
            if beyond_gap := [slot for number, slot in enumerate(slots) if slot.key.slot != number]:
                del slots[-len(beyond_gap) :]
                holder.release(beyond_gap)
            if len(slots) < lock.slots:
                return others
        token = self._hold_name(lock.name, slots[0].key.token)
        if token == slots[0].key.token:
            return None
        return [lease for lease in self._guard.leases() if lease.token == token]

    def _hold_name(self, name: str, token: str) -> str | None:
        """Returns the token that holds the name now, if that is known."""
        names, tries = self._store.held_names, 0
        while True:
            try:
                with self._guard.holder().connection() as session:
                    if (holder := names.holders(session, [name]).get(name)) is None:
                        names.add(session, [(name, token)])
                    return holder or token
            except Contended:
                return None
            except Refused:  # A claim has just taken it, unless this happens again and again.
                if (tries := tries + 1) == 3:
                    raise

    def _challenge(self, leases: list[Lease]) -> list[Lease]:
        """Returns those that stand."""
        for lease in leases:
            if self._guard.may_challenge(lease):
                self._guard.challenge(lease)
        tokens = {lease.token for lease in leases}
        return [lease for lease in self._guard.leases() if lease.token in tokens]

    def _ask_for(self, leases: list[Lease]) -> None:
        for lease in leases:
            with suppress(Contended), self._store.session() as session:
                self._store.leases.want(session, lease)


def _next_turn(turn: int, period: int, zone: tzinfo | None) -> int:
    """Whole days suit a caller that keeps to the zone's clock, and also one that comes every 24 hours."""
    if period % DAY:
        return turn + period
    # From a little before the turn, since a call meant for the skipped hour is made just after it.
    before, after = (to_datetime(at).astimezone(zone).replace(tzinfo=None) for at in (turn - 2 * HOUR, turn + period))
    skipped = max((after - before) // timedelta(microseconds=1) - period - 2 * HOUR, 0)
    day = to_datetime(turn).astimezone(zone).date() + timedelta(days=period // DAY)
    return max(turn + period - skipped, to_micros(datetime.combine(day, datetime.min.time(), zone).astimezone(zone)))


def guard_function(function: Function, enter: Callable[[ExitStack], bool]) -> Function:
    """The guard lasts as long as the call, so a function whose body would run after that is refused."""
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidInput(_UNGUARDED.format("is a generator"))

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            return _finished(function(*args, **kwargs)) if enter(stack) else None

    @functools.wraps(function)
    async def guarded_async(*args: Any, **kwargs: Any) -> Any:
        import asyncio

        stack = ExitStack()
        entering = asyncio.ensure_future(asyncio.to_thread(enter, stack))

        async def leave() -> None:
            await asyncio.wait([entering])  # Cancelled or not, its thread may yet take the guard.
            await asyncio.to_thread(stack.close)

        try:
            return _finished(await function(*args, **kwargs)) if await asyncio.shield(entering) else None
        finally:
            await asyncio.shield(leave())

    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
    return guarded_async if is_async else guarded


def _finished(result: Any) -> Any:
    if inspect.iscoroutine(result):
        result.close()
        raise InvalidInput(_UNGUARDED.format("returned a coroutine"))
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise InvalidInput(_UNGUARDED.format("returned a generator"))
    return result
