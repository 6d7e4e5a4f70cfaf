"""One holder's grip on one slot of the guard: the lock, the lease, and the heartbeat that keeps both."""

import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from scheduler.errors import LockUnavailable, StoreUnavailable
from scheduler.locks import HeldLock, Lock, slot_lock_name
from scheduler.locks.lease import LeaseOnly
from scheduler.locks.server import ServerLock
from scheduler.logs import QuietLog, logger
from scheduler.process import start_thread
from scheduler.settings import Settings
from scheduler.store import Store
from scheduler.store.claims import Holder
from scheduler.store.connection.session import OwnSession
from scheduler.store.runs import Abandoned
from scheduler.times import SECOND

# A process that wakes from a freeze gives its heartbeat this long before it tells the job to stop.
_SECOND_CHANCE_SECONDS = 1.0


class Hold:
    def __init__(self, store: Store, lock: Lock, settings: Settings, name: str) -> None:
        self.holder = Holder(name, 0, secrets.token_hex(16), socket.gethostname(), os.getpid())
        self.displaced = False
        self._store = store
        self._lock = lock
        self._settings = settings
        self._lock_rides_session = isinstance(lock, ServerLock) and lock.database is store.database
        # Otherwise the lock lives apart from the store, and gets a heartbeat that the store cannot hold up.
        self._lease_proves_lock = self._lock_rides_session or isinstance(lock, LeaseOnly)
        self._session: OwnSession | None = None
        self._held: HeldLock | None = None
        self._leased = False
        # When we asked for the last renewal that was granted, by this host's monotonic clock.
        self._lease_renewed = self._lock_renewed = 0.0
        self._lock_taken = 0.0
        self._session_mutex = threading.RLock()
        self._lock_mutex = threading.Lock()
        self._news = threading.Condition()
        self._ended = threading.Event()
        self._quiet = QuietLog()

    def take(self, slots: Iterable[int]) -> bool:
        """Lock and lease of the first slot that grants both."""
        for slot in slots:
            if self.lock(slot):
                with self.session() as session:
                    self._lease_renewed = time.monotonic()
                    self._leased = True  # Even if no answer comes: release() must then look for it.
                    self._leased = self._store.leases.take(session, *self.holder, self._length())
                if self._leased:
                    start_thread("heartbeat", lambda: self._beat(self._renew_lease))
                    if not self._lease_proves_lock:
                        start_thread("heartbeat", lambda: self._beat(self._renew_lock))
                    return True
                self._unlock()
        return False

    def lock(self, slot: int) -> bool:
        """The lock alone, as a takeover needs it."""
        self.holder = self.holder._replace(slot=slot)
        name = slot_lock_name(self.holder.lock_name, slot)
        asked = time.monotonic()
        if self._lock_rides_session:
            assert isinstance(self._lock, ServerLock)
            with self.session() as session:
                self._held = self._lock.acquire_on(session, name)
        else:
            self._held = self._lock.acquire(name, self._settings.lease + self._settings.grace)
        if self._held is not None:
            self._lock_taken = time.monotonic()
            self._lock_renewed = asked
        return self._held is not None

    @contextmanager
    def session(self) -> Iterator[OwnSession]:
        """The hold's one connection, opened anew if it was lost."""
        if os.getpid() != self.holder.pid:
            raise StoreUnavailable("a forked child has no share in its parent's hold")
        with self._session_mutex:
            if self._session is None or self._session.closed:
                if self._lock_rides_session:
                    self._held = None
                self._session = self._store.database.dedicated(self._settings.lease)
            with self._session.use() as session:
                yield session

    def is_whole(self) -> bool:
        """Whether both witnesses stand, as a claim requires. Ask inside ``session()``."""
        stale = time.monotonic() - self._lease_renewed > self._settings.lease / 2
        if not self.displaced and (stale or (self._lock_rides_session and self._held is None)):
            self._renew_lease()
        return not self.displaced and self._held is not None and not self._overdue()

    def in_doubt(self) -> bool:
        """Whether somebody else has the guard, or may get it before we could know."""
        if os.getpid() != self.holder.pid:
            return self._parent_is_silent()
        if not self.displaced and self._overdue():
            with self._news:
                self._news.wait_for(lambda: self.displaced or not self._overdue(), _SECOND_CHANCE_SECONDS)
        return self.displaced or self._overdue()

    def release(self) -> list[Abandoned]:
        """Never raises: what cannot be freed now lapses. Returns the runs that were left unrecorded."""
        if os.getpid() != self.holder.pid:
            return []  # A forked child has no share in its parent's hold.
        self._ended.set()
        with self._session_mutex:
            try:
                return self._release_lease() if self._leased and not self.displaced else []
            finally:
                self._leased = False
                self._unlock()
                if self._session is not None:
                    self._session.close()

    def _release_lease(self) -> list[Abandoned]:
        for last_try in (False, True):  # The connection may have died since the last beat.
            try:
                with self.session() as session:
                    return self._store.leases.release(session, *self.holder[:3])
            except StoreUnavailable as error:
                if last_try:
                    logger.warning("the lease on %r is left to expire: %s", self.holder.lock_name, error)
        return []

    def _unlock(self) -> None:
        with self._lock_mutex:
            held, self._held = self._held, None
            try:
                if held is not None:
                    held.release()
            except Exception as error:
                logger.warning("the lock %r is left to expire: %s", self.holder.lock_name, error)

    def _parent_is_silent(self) -> bool:
        """A forked child has no heartbeat to hear, so it reads the lease."""
        asked = time.monotonic()
        if asked - self._lease_renewed > self._settings.heartbeat:
            with suppress(StoreUnavailable):
                leases = self._store.read(lambda session: self._store.leases.read(session, self.holder.lock_name))
                if not any(lease.token == self.holder.token and not lease.expired for lease in leases):
                    return True
                self._lease_renewed = asked
        return asked - self._lease_renewed > self._settings.lease

    def _overdue(self) -> bool:
        renewed = self._lease_renewed if self._lease_proves_lock else self._lock_renewed
        # A lock that was lost may have had another holder, even if it is back. Only the lease can tell.
        if self._held is None or self._lease_renewed < self._lock_taken:
            renewed = min(renewed, self._lease_renewed)
        return time.monotonic() - renewed > self._settings.lease

    def _length(self) -> int:
        return round(self._settings.lease * SECOND)

    def _beat(self, renew: Callable[[], None]) -> None:
        pause = self._settings.heartbeat
        # Under gevent this is a greenlet, which lives on in a forked child.
        while not self._ended.wait(pause) and not self.displaced and os.getpid() == self.holder.pid:
            try:
                renew()
                pause = self._settings.heartbeat
            except Exception as error:  # The heartbeat must outlive any failure, a user's lock's too.
                pause = self._settings.heartbeat / 4
                unexpected = not isinstance(error, StoreUnavailable | LockUnavailable)
                message = "the heartbeat of %r failed and will try again: %s"
                self._quiet.log(renew, logging.WARNING, message, self.holder.lock_name, error, traceback=unexpected)
            with self._news:
                self._news.notify_all()

    def _renew_lease(self) -> None:
        with self._session_mutex:
            if self._ended.is_set():
                return
            with self.session() as session:
                asked = time.monotonic()
                if not self._store.leases.renew(session, *self.holder[:3], self._length()):
                    self.displaced = True
                    logger.error("this process was silent for too long and has lost %r", self.holder.lock_name)
                    return
                self._lease_renewed = asked
                if self._lock_rides_session and self._held is None:
                    self.lock(self.holder.slot)

    def _renew_lock(self) -> None:
        with self._lock_mutex:
            asked = time.monotonic()
            if self._ended.is_set():
                return
            if self._held is not None and self._held.renew():
                self._lock_renewed = asked
                return
            lost, self._held = self._held, None
            if lost is not None:
                lost.release()
            if not self.lock(self.holder.slot):
                raise LockUnavailable("its lock has passed to another holder")
