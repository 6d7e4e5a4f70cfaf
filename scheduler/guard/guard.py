"""The guard, which makes a hook run alone: who may hold it, and how a silent holder loses it."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress

from scheduler.execution.listeners import Listeners
from scheduler.guard.held_slot import Hold
from scheduler.locks import Lock
from scheduler.logs import logger
from scheduler.settings import Settings
from scheduler.store import Store
from scheduler.store.connection.session import Contended
from scheduler.store.leases import Lease
from scheduler.store.runs import Abandoned
from scheduler.times import SECOND


class Guard:
    def __init__(self, store: Store, lock: Lock, settings: Settings, listeners: Listeners) -> None:
        self._store = store
        self._lock = lock
        self._settings = settings
        self._listeners = listeners
        self._grace = round(settings.grace * SECOND)

    def leases(self, name: str | None = None) -> list[Lease]:
        return self._store.read(lambda session: self._store.leases.read(session, name))

    def acquire(self, name: str, slots: Iterable[int]) -> Hold | None:
        """One of the slots, or None if all are taken."""
        # Leases are read first because a lock's connection is dear.
        taken = {lease.slot for lease in self.leases(name)}
        hold = Hold(self._store, self._lock, self._settings, name)
        try:
            if hold.take(slot for slot in slots if slot not in taken):
                return hold
        except Contended:
            pass
        except BaseException:
            hold.release()
            raise
        hold.release()
        return None

    def release(self, hold: Hold) -> list[int]:
        """Returns the runs that it had to record as crashed."""
        return self._report(hold.release())

    def challenge(self, lease: Lease) -> list[int]:
        """Takes an expired lease one step towards its end. Returns the runs that it recorded as crashed.

        First the lease is only marked, and a heartbeat clears the mark: after a database restart every lease
        looks expired. Eviction needs a mark older than the grace, and the lock, which a frozen holder keeps.
        """
        with suppress(Contended):
            if lease.suspected_at is None:
                self._store.read(lambda session: self._store.leases.suspect(session, lease))
            elif not lease.grace_left(self._grace):
                return self._evict(lease)
        return []

    def grace_left(self, leases: Sequence[Lease]) -> float:
        """Seconds until each of these that has expired can be evicted."""
        return max((lease.grace_left(self._grace) for lease in leases if lease.expired), default=0) / SECOND

    def _evict(self, lease: Lease) -> list[int]:
        hold = Hold(self._store, self._lock, self._settings, lease.name)
        try:
            if not hold.lock(lease.slot):
                return []
            with hold.session() as session:
                abandoned = self._store.leases.evict(session, lease, self._grace)
        finally:
            hold.release()
        if abandoned is None:
            return []
        logger.log(logging.INFO if abandoned else logging.WARNING, "freed %r from %s", lease.name, lease.holder)
        return self._report(abandoned)

    def _report(self, abandoned: Sequence[Abandoned]) -> list[int]:
        crashed = [run for run in abandoned if run.crashed]
        for run in crashed:
            extra = {"run_id": run.id, "hook": run.hook}
            logger.error("run %d of %r crashed on %s (pid %d)", run.id, run.hook, run.host, run.pid, extra=extra)
            self._listeners.notify("crashed", run.id)
        return [run.id for run in crashed]


def describe_holders(leases: Sequence[Lease]) -> str:
    if not leases:
        return "a holder with no lease in this store"
    return ", ".join(lease.holder + (", which has fallen silent" if lease.expired else "") for lease in leases)
