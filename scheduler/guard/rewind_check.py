"""Notices that the store has gone back in time: a run that this process claimed is no longer in it."""

import time
from collections.abc import Sequence
from contextlib import suppress

from scheduler.domain.times import SECOND
from scheduler.guard.held_slot import HeldSlot
from scheduler.store import Store
from scheduler.store.connection.session import Contended, OwnSession, Refused
from scheduler.store.rewinds import ClaimedRun, Rewinds
from scheduler.system.logs import logger


class RewindCheck:
    """Its callers hold the process's shared connection, and so come one at a time."""

    def __init__(self, store: Store) -> None:
        self.checked_on: OwnSession | None = None
        self._store = store
        self._rewinds = Rewinds(store)
        self._latest: ClaimedRun | None = None  # It outlasts its slot, so that a process that was idle notices too.
        self._unrecorded = False

    def note_claim(self, run_id: int, slots: Sequence[HeldSlot]) -> None:
        self._latest = run_id, slots[0].key.token
        for slot in slots:
            slot.last_run = self._latest

    def check(self, session: OwnSession, slots: Sequence[HeldSlot]) -> None:
        """Call it before a renewal. What is held up now is tried again the next time."""
        with suppress(Contended, Refused), session:
            claimed = {run for run in (self._latest, *(slot.last_run for slot in slots)) if run is not None}
            # A heartbeat keeps off the table of runs unless it has a reason, since maintenance may have locked it.
            if claimed and (session is not self.checked_on or self._has_lost_renewal(session, slots)):
                self._report(self._rewinds.lost(session, claimed), slots)
            if self._unrecorded:
                self._rewinds.record(session)
            self.checked_on, self._unrecorded = session, False

    def _has_lost_renewal(self, session: OwnSession, slots: Sequence[HeldSlot]) -> bool:
        """A backup can be restored with no connection dropped. Then a lease is gone, or older than we left it."""
        ages = {
            lease.token: (lease.read_at - lease.heartbeat_at) / SECOND for lease in self._store.leases.read(session)
        }
        now = time.monotonic()
        return any(ages.get(slot.key.token, now) > now - slot.lease_renewed for slot in slots)

    def _report(self, lost: set[ClaimedRun], slots: Sequence[HeldSlot]) -> None:
        if not lost:
            return
        self._latest, self._unrecorded = None, True
        self._store.rewinds_seen += 1
        for slot in slots:
            if slot.last_run in lost:  # Even if its lease stands: the run's event is pending again.
                slot.last_run, slot.displaced = None, True
        logger.error(
            "the store at %s went back in time, as after a failover or a restore: it has lost run %d, "
            "and events may run again",
            self._store.database.label,
            max(lost)[0],
        )
