"""Who holds the guard, and how a dead or silent holder loses it."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

from scheduler.domain.model import Status
from scheduler.domain.settings import Settings
from scheduler.domain.times import SECOND
from scheduler.guard.holder import Holder
from scheduler.guard.liveness import is_proved_dead
from scheduler.locks import NO_LOCK, Lock, kind_of
from scheduler.store import Store
from scheduler.store.connection.session import Contended
from scheduler.store.leases import Lease
from scheduler.store.runs import Abandoned
from scheduler.system.forks import PerProcess
from scheduler.system.logs import logger

OnEnd = Callable[[Status, int, str], object]


class Guard:
    def __init__(self, store: Store, lock: Lock, settings: Settings, on_end: OnEnd) -> None:
        """``on_end`` gets the new status, id and hook of each run that this process ends in its holder's place."""
        self._store = store
        self._on_end = on_end
        self._grace = round(settings.grace * SECOND)
        self._unchecked_grace = round(settings.wait_timeout * SECOND)
        self._checked_locks = (None, NO_LOCK, kind_of(lock, settings))
        self._holders = PerProcess(lambda: Holder(store, lock, settings, self._report))

    def holder(self) -> Holder:
        """This process's."""
        return self._holders.get()

    def close(self) -> None:
        self._holders.get().close()

    def leases(self, name: str | None = None) -> list[Lease]:
        return self._store.read(lambda session: self._store.leases.read(session, name))

    def may_challenge(self, lease: Lease) -> bool:
        return lease.expired or (not self.holder().holds(lease.token) and is_proved_dead(lease.token))

    def challenge(self, lease: Lease) -> list[int]:
        """Evicts a dead holder, or takes a silent one a step towards that. Returns the runs recorded as crashed.

        Without proof of death, first the lease is only marked, and a heartbeat clears the mark: after a database
        restart every lease looks expired. Eviction needs a mark older than the grace, and the lock, which a frozen
        holder keeps.
        """
        if self.holder().holds(lease.token):
            return []  # Its run is alive in this very process.
        with suppress(Contended):
            if is_proved_dead(lease.token):
                return self._evict(lease, dead=True)
            if lease.suspected_at is None:
                with self._store.session() as session:
                    self._store.leases.suspect(session, lease)
            elif not lease.grace_left(self._grace_of(lease)):
                return self._evict(lease)
        return []

    def grace_left(self, leases: Sequence[Lease]) -> float:
        """Seconds until each of these that has expired can be evicted, if that is worth waiting for."""
        soon = (lease for lease in leases if lease.expired and lease.lock_kind in self._checked_locks)
        return max((lease.grace_left(self._grace_of(lease)) for lease in soon), default=0) / SECOND

    def _grace_of(self, lease: Lease) -> int:
        """The holder's own at least. If it has another kind of lock, ours cannot tell whether it is still at work."""
        unchecked = 0 if lease.lock_kind in self._checked_locks else self._unchecked_grace
        return max(self._grace, lease.grace or 0, unchecked)

    def _evict(self, lease: Lease, *, dead: bool = False) -> list[int]:
        holder = self.holder()
        connection = holder.connection()
        if (slot := holder.take_lock(lease.name, lease.slot)) is None:
            return []
        try:
            with connection as session:
                abandoned = self._store.leases.evict(session, lease, self._grace_of(lease), dead=dead)
        finally:
            holder.release_lock(slot)
        if abandoned is None:
            return []
        logger.log(logging.INFO if abandoned else logging.WARNING, "freed %r from %s", lease.name, lease.holder)
        return self._report(abandoned)

    def _report(self, abandoned: Sequence[Abandoned]) -> list[int]:
        crashed = [run for run in abandoned if run.status == "crashed"]
        for run in crashed:
            extra = {"run_id": run.id, "hook": run.hook}
            logger.error("run %d of %r crashed on %s (pid %d)", run.id, run.hook, run.host, run.pid, extra=extra)
        for run in abandoned:
            if run.status != "timed_out":  # That was announced when it happened.
                self._on_end(run.status, run.id, run.hook)
        return [run.id for run in crashed]


def describe_holders(leases: Sequence[Lease]) -> str:
    if not leases:
        return "a holder with no lease in this store"
    holders = (lease.holder + (", which has fallen silent" if lease.expired else "") for lease in leases)
    return ", ".join(dict.fromkeys(holders))
