"""One slot of the guard while this process holds it: its lock, its lease, and when each was last renewed."""

import os
import secrets
import time
from contextlib import suppress

from scheduler.domain.settings import Settings
from scheduler.errors import StoreUnavailable
from scheduler.locks import HeldLock
from scheduler.locks.server import HeldOnServer
from scheduler.store import Store
from scheduler.store.leases import LeaseKey
from scheduler.store.rewinds import ClaimedRun

# A process that wakes from a freeze gives its heartbeat this long before it tells the job to stop.
_SECOND_CHANCE_SECONDS = 1.0


class HeldSlot:
    def __init__(self, store: Store, settings: Settings, name: str, number: int, *, lease_proves_lock: bool) -> None:
        """``lease_proves_lock`` if the lock is on the connection that renews the lease, or if there is none."""
        self.key = LeaseKey(name, number, secrets.token_hex(16))
        self.lock: HeldLock | None = None
        # When we asked for the last renewal that was granted, by this host's monotonic clock.
        self.lease_renewed = self.lock_renewed = 0.0
        self.lock_taken = 0.0
        self.last_run: ClaimedRun | None = None
        self.last_name: str | None = None  # The lock name of the event that it served last.
        self.lease_gone = False
        self.displaced = False  # Its lease is gone, or the store has lost its run.
        self.wanted = False  # Somebody waits for it in cron.lock().
        self.spent = False  # It serves no further claim, and is released when its run has ended.
        # The holder is not taken for dead while any process has these descriptors open.
        self.liveness_descriptors: list[int] = []
        self._store = store
        self._settings = settings
        self._lease_proves_lock = lease_proves_lock
        self._pid = os.getpid()

    def is_whole(self) -> bool:
        """Whether both lock and lease stand, as a claim requires."""
        return not self.displaced and self.lock is not None and not self._overdue()

    def in_doubt(self) -> bool:
        """Whether somebody else has the guard, or may get it before we could know."""
        if os.getpid() != self._pid:
            return self._parent_is_silent()
        give_up_at = time.monotonic() + _SECOND_CHANCE_SECONDS
        while not self.displaced and self._overdue():
            if time.monotonic() > give_up_at:
                return True
            time.sleep(0.01)
        return self.displaced

    def guarded_until(self) -> float:
        """The instant, on the monotonic clock, from which the guard is in doubt unless it is renewed."""
        return 0 if self.displaced else self._renewed() + self._settings.lease

    def _overdue(self) -> bool:
        return time.monotonic() - self._renewed() > self._settings.lease

    def _renewed(self) -> float:
        renewed = self.lease_renewed if self._lease_proves_lock else self.lock_renewed
        if isinstance(lock := self.lock, HeldOnServer) and not lock.session.closed:
            # A backup may keep the lease from being renewed. But a connection that answers has its locks still, and
            # nobody can take over without them.
            renewed = max(renewed, lock.session.held_up_at)
        # A lock that was lost may have had another holder, even if it is back. Only the lease can tell.
        if self.lock is None or self.lease_renewed < self.lock_taken:
            renewed = min(renewed, self.lease_renewed)
        return renewed

    def _parent_is_silent(self) -> bool:
        """A forked child has no heartbeat, so it reads the lease."""
        asked = time.monotonic()
        if asked - self.lease_renewed > self._settings.heartbeat:
            with suppress(StoreUnavailable), self._store.session() as session:
                leases = self._store.leases.read(session, self.key.name)
                if not any(lease.token == self.key.token and not lease.expired for lease in leases):
                    return True
                self.lease_renewed = asked
        return asked - self.lease_renewed > self._settings.lease
