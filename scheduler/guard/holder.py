"""This process as a holder of slots. It takes, renews and releases them all on one connection."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from scheduler.domain.names import check_plain_lock_name
from scheduler.domain.registry import Hook
from scheduler.domain.settings import Settings
from scheduler.domain.times import SECOND
from scheduler.errors import LockUnavailable, StoreUnavailable
from scheduler.guard.heartbeat import Heartbeat
from scheduler.guard.held_slot import HeldSlot
from scheduler.guard.liveness import LivenessFile
from scheduler.guard.rewind_check import RewindCheck
from scheduler.locks import Lock, kind_of, slot_lock_name
from scheduler.locks.base import LeaseOnly
from scheduler.locks.server import HeldOnServer, PlainServerLock, ServerLock
from scheduler.store import Store
from scheduler.store.connection.session import Contended, OwnSession, Refused
from scheduler.store.connection.shared import SharedConnection
from scheduler.store.hooks import HookLock
from scheduler.store.leases import Terms
from scheduler.store.runs import Abandoned
from scheduler.system.logs import logger

# A busy process renews this often, and so learns soon that somebody waits for a slot.
_BUSY_RENEWAL_SECONDS = 1.0
_REMEMBERED_TOKENS = 64


def lock_names_of(hook: Hook) -> tuple[str, ...]:
    """A run takes one slot of each of these.

    The hook's own name is always among them, and its former names too. So during a deploy, old and new code share
    a lock whatever ``lock_name`` each has.
    """
    return tuple(dict.fromkeys((hook.lock_name, hook.name, *hook.formerly)))


class Holder:
    def __init__(
        self, store: Store, lock: Lock, settings: Settings, report: Callable[[Sequence[Abandoned]], list[int]]
    ) -> None:
        self.host, self.pid = store.storable(socket.gethostname()), os.getpid()
        self.rewinds = RewindCheck(store)
        self._store = store
        self._lock = lock
        self._settings = settings
        self._report = report
        self._length = round(settings.lease * SECOND)
        self._terms = Terms(kind_of(lock, settings), round(settings.grace * SECOND))
        self._stale_after = min(_BUSY_RENEWAL_SECONDS, settings.lease / 2)
        self._slots: dict[str, HeldSlot] = {}  # by token
        self._released: list[str] = []  # The latest tokens.
        self._liveness = LivenessFile()
        self._locks_mutex = threading.RLock()
        lock_connections = [lock.connection()] if isinstance(lock, ServerLock) else []
        # The store's own lock is on the connection that carries the claims, so a committed claim proves it.
        self._lock_on_connection = isinstance(lock, ServerLock) and lock.database is store.database
        self._lease_proves_lock = self._lock_on_connection or isinstance(lock, LeaseOnly)
        own = [] if self._lock_on_connection else [SharedConnection(store.database, settings.lease)]
        self._connections = own + lock_connections
        self._connection = self._connections[0]
        # A lock that lives apart from the store gets a heartbeat that the store cannot hold up.
        renewals = [self._renew_leases] if self._lease_proves_lock else [self._renew_leases, self._renew_locks]
        self._heartbeat = Heartbeat(settings.heartbeat, renewals, self._slots, self._connections)

    def connection(self) -> SharedConnection:
        """For a ``with`` block. Nothing on it may wait for another transaction's row: the heartbeat needs it."""
        if not self._slots:
            self._heartbeat.start()
            self._connection.drop_if_lost()
        return self._connection

    def holds(self, token: str) -> bool:
        return token in self._slots

    def has_held(self, token: str) -> bool:
        """Whether it holds this lease, or has released it a moment ago."""
        return token in self._slots or token in self._released

    def liveness_descriptors(self) -> list[int]:
        """This process is not taken for dead while they are open."""
        return self._liveness.descriptors()

    def close(self) -> None:
        """Closes the connection, if no slot needs it."""
        self._heartbeat.stop_if_idle()

    # Taking

    def lock_names(self, hook: Hook) -> tuple[str, ...]:
        """``lock_names_of``, without those that the server would refuse or take for the same."""
        first, *others = lock_names_of(hook)
        if isinstance(self._lock, PlainServerLock):
            others = [name for name in others if self._lock.is_needed_for(name, first)]
        return first, *others

    def lock_of_event(self, name: str, own: Sequence[HeldSlot]) -> HookLock | None:
        """An event's lock name needs only its row in the store, unless other programs are to see it on the server."""
        lock = self._lock
        shared = isinstance(lock, PlainServerLock) and all(lock.is_needed_for(name, slot.key.name) for slot in own)
        return HookLock(name, 1) if shared else None

    def take(self, name: str, numbers: Iterable[int], most: int) -> list[HeldSlot]:
        """Up to ``most`` of these slots, each with its lock and its lease."""
        if self._settings.plain_lock_names:
            check_plain_lock_name(name)
        with self.connection() as session:
            leased = {lease.slot for lease in self._store.leases.read(session, name)}
        slots: list[HeldSlot] = []
        try:
            for number in (number for number in numbers if number not in leased):
                if len(slots) < most and (slot := self.take_lock(name, number)) is not None:
                    slots.append(slot)
            granted = self._take_leases(slots) if slots else []
        except BaseException as error:
            self.release(slots)  # A lease may have been taken even though no answer came.
            if isinstance(error, Contended):
                return []
            raise
        for slot in slots:
            if slot not in granted:
                self._let_go(slot)
        return granted

    def take_lock(self, name: str, number: int) -> HeldSlot | None:
        """The lock alone, as a takeover needs it."""
        slot = HeldSlot(self._store, self._settings, name, number, lease_proves_lock=self._lease_proves_lock)
        return slot if self._acquire(slot) else None

    def _acquire(self, slot: HeldSlot) -> bool:
        asked, ttl = time.monotonic(), self._settings.lease + self._settings.grace
        held = self._lock.acquire(slot_lock_name(slot.key.name, slot.key.slot), ttl)
        if held is not None:
            slot.lock_taken, slot.lock_renewed, slot.lock = time.monotonic(), asked, held
        return held is not None

    def _take_leases(self, slots: Sequence[HeldSlot]) -> list[HeldSlot]:
        for slot in slots:
            slot.key = slot.key._replace(token=self._liveness.new_token())
            slot.liveness_descriptors = self._liveness.descriptors()
        with self._connection as session:
            asked = time.monotonic()
            keys = [slot.key for slot in slots]
            tokens = self._store.leases.take(session, keys, self.host, self.pid, self._length, terms=self._terms)
            granted = [slot for slot in slots if slot.key.token in tokens]
            for slot in granted:
                slot.lease_renewed = asked
                self._slots[slot.key.token] = slot
        self._heartbeat.start()
        return granted

    # Keeping

    def refresh(self, session: OwnSession, slots: Sequence[HeldSlot]) -> None:
        """Brings ``is_whole`` up to date before a claim. Call it inside the ``connection()`` block of that claim."""
        if session is not self.rewinds.checked_on:
            self.rewinds.check(session, list(self._slots.values()))
        stale = time.monotonic() - self._stale_after
        for slot in slots:
            if slot.lease_renewed < stale or (self._lock_on_connection and _has_lost_connection(slot)):
                self._renew_leases()
                return

    def _renew_leases(self) -> None:
        self._liveness.touch()
        with self._connection as session:
            slots = [slot for slot in list(self._slots.values()) if not slot.lease_gone]
            self.rewinds.check(session, slots)
            if self._lock_on_connection:
                for slot in filter(_has_lost_connection, slots):
                    self.release_lock(slot)
            try:
                self._renew(slots)
            except Contended:
                if not self._store.dialect.is_server:
                    raise
                self._each(slots, lambda slot: self._renew([slot]))  # One locked row must not cost the others.

    def _renew(self, slots: Sequence[HeldSlot]) -> None:
        if not slots:
            return
        with self._connection as session:
            asked = time.monotonic()
            wanted = self._store.leases.renew(session, [slot.key for slot in slots], self._length)
            for slot in slots:
                if slot.key.token not in wanted:
                    if not slot.displaced:
                        logger.error("this process was silent for too long and has lost %r", slot.key.name)
                    slot.displaced = slot.lease_gone = True
                    continue
                slot.lease_renewed, slot.wanted = asked, wanted[slot.key.token]
                if self._lock_on_connection and slot.lock is None:
                    self._acquire(slot)

    def _renew_locks(self) -> None:
        self._each([slot for slot in list(self._slots.values()) if not slot.lease_gone], self._renew_lock)

    def _renew_lock(self, slot: HeldSlot) -> None:
        with self._locks_mutex:
            asked = time.monotonic()
            if slot.key.token not in self._slots:
                return
            if slot.lock is not None and slot.lock.renew():
                slot.lock_renewed = asked
                return
            self.release_lock(slot)
            if not self._acquire(slot):
                raise LockUnavailable(f"the lock {slot.key.name!r} has passed to another holder")

    def _each(self, slots: Sequence[HeldSlot], renew: Callable[[HeldSlot], None]) -> None:
        """A slot's own trouble does not keep the others from their turn. The first is raised at the end."""
        failures = []
        for slot in slots:
            try:
                renew(slot)
            except (Contended, LockUnavailable) as error:
                failures.append(error)
        if failures:
            raise failures[0]

    # Releasing

    def release(self, slots: Sequence[HeldSlot]) -> list[int]:
        """Never raises: what cannot be freed now expires. Returns the runs that it had to record as crashed."""
        if os.getpid() != self.pid:
            return []  # A forked child has no share in its parent's slots.
        with self._connection.mutex:  # A renewal in progress would take a released lease for a lost one.
            for slot in slots:
                self._released = [slot.key.token, *self._released[:_REMEMBERED_TOKENS]]
                self._slots.pop(slot.key.token, None)
        try:
            abandoned = self._release_leases([slot for slot in slots if not slot.lease_gone])
        finally:
            for slot in slots:
                self._let_go(slot)
        return self._report(abandoned)

    def _let_go(self, slot: HeldSlot) -> None:
        self.release_lock(slot)
        self._liveness.forget(slot.key.token)

    def _release_leases(self, slots: Sequence[HeldSlot]) -> list[Abandoned]:
        if not slots:
            return []
        try:
            with self._connection as session:
                return self._store.leases.release(session, [slot.key for slot in slots])
        except StoreUnavailable:
            pass  # The connection may have died since the last beat, or one row may be in the way.
        abandoned = []
        for slot in slots:
            try:
                with self._connection as session:
                    abandoned += self._store.leases.release(session, [slot.key])
            except StoreUnavailable as error:
                logger.warning("the lease on %r is left to expire: %s", slot.key.name, error)
                if not isinstance(error, Contended | Refused):
                    break
        return abandoned

    def release_lock(self, slot: HeldSlot) -> None:
        with self._connection.mutex if self._lock_on_connection else self._locks_mutex:
            held, slot.lock = slot.lock, None
            try:
                if held is not None:
                    held.release()
            except Exception as error:
                logger.warning("the lock %r is left to expire: %s", slot.key.name, error)


def _has_lost_connection(slot: HeldSlot) -> bool:
    return not isinstance(slot.lock, HeldOnServer) or slot.lock.session.closed
