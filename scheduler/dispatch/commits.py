"""Commits a batch of finishes and claims, and deals with a commit that fails or gets no answer."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from scheduler.dispatch.active_run import ActiveRun
from scheduler.domain.settings import Settings
from scheduler.errors import LockUnavailable, StoreUnavailable
from scheduler.guard.holder import Holder
from scheduler.store import Store
from scheduler.store.connection.session import Contended, Refused
from scheduler.system.logs import logger

# How long we go on trying to record an outcome; after that the run counts as crashed.
_FINISH_SECONDS = 300
# How long a claim is tried while another transaction is in its way.
_CONTENDED_SECONDS = 0.2


class Commits:
    """It leaves what became of each run in the run's ``recorded``, ``id``, ``refused`` and ``failure``."""

    def __init__(self, store: Store, settings: Settings, holder: Holder, clock: Callable[[], int]) -> None:
        self._clock = clock
        self.rate_until: dict[str, int] = {}  # As the commits found it, until somebody clears it.
        self._store = store
        self._settings = settings
        self._holder = holder

    def commit(self, ended: Sequence[ActiveRun], chosen: Sequence[ActiveRun]) -> None:
        try:
            self._commit(ended, chosen)
        except Exception as error:
            if self._is_outage(error):
                self._recover(ended, chosen, error)
            else:
                self.commit_each(ended, chosen)

    def commit_each(self, ended: Sequence[ActiveRun], chosen: Sequence[ActiveRun]) -> None:
        """One at a time, so that a row which is locked or refused holds up no other."""
        run, claiming = None, False
        try:
            for run in ended:
                self._finish_alone(run)
            still_held = {slot for run in ended if not run.recorded for slot in run.slots}
            claiming = True
            for run in sorted(chosen, key=lambda run: bool(run.claim.names)):  # A name is the likeliest to be locked.
                if still_held.isdisjoint(run.slots):
                    self._claim_alone(run)
        except Exception as error:
            for other in chosen:
                other.failure = other.failure if other.id else error
            if claiming and run is not None:
                self._recover([], [run], error)
            else:
                self._recover([each for each in ended if each.recorded is None], [], error)

    def _commit(self, ended: Sequence[ActiveRun], chosen: Sequence[ActiveRun]) -> None:
        claims = self._store.claims
        with self._holder.connection() as session:
            self._holder.refresh(session, [slot for run in chosen for slot in run.slots])
            chosen = [run for run in chosen if _may_claim(run)]
            finishes = [run.finish for run in ended]
            committed = claims.finish_and_claim(session, finishes, [run.claim for run in chosen], self._clock)
            if committed.finished == len(ended):
                recorded: Collection[int] | None = None
            else:
                recorded = claims.recorded(session, [run.finish.end for run in ended])
            # Last: if the query above fails, a claim that was noted would not be found again.
            for run in chosen:
                if run_id := committed.started.get(run.claim.start.token):
                    self._holder.rewinds.note_claim(run_id, run.slots)
        self._note_recorded(ended, recorded)
        for run in ended if committed.cancelled else ():
            if run.id in committed.cancelled:
                run.ending = run.ending._replace(status="cancelled", announced=False)
        for run in chosen:
            run.id = committed.started.get(run.claim.start.token, 0)
            run.refused = not run.id
        self.rate_until |= committed.rate_until

    def _note_recorded(self, ended: Sequence[ActiveRun], recorded: Collection[int] | None) -> None:
        for run in ended:
            run.recorded, run.failure = recorded is None or run.id in recorded, None

    def _is_outage(self, error: Exception) -> bool:
        """Otherwise the transaction was certainly rolled back, and perhaps for the sake of one row."""
        if isinstance(error, Contended):
            return not self._store.dialect.is_server  # SQLite locks the whole file.
        return isinstance(error, StoreUnavailable) and not isinstance(error, Refused)

    def _finish_alone(self, run: ActiveRun) -> None:
        try:
            self._commit([run], [])
        except Exception as error:
            if self._is_outage(error):
                raise
            run.finish = run.finish._replace(may_be_fenced=True)
            self._postpone(run, error, give_up=not isinstance(error, Contended))

    def _claim_alone(self, run: ActiveRun) -> None:
        give_up_at = time.monotonic() + _CONTENDED_SECONDS
        while True:
            try:
                self._commit([], [run])
                return
            except Exception as error:
                if self._is_outage(error):
                    raise
                if not isinstance(error, Contended):
                    run.refused, run.failure = True, error
                    return
                if time.monotonic() > give_up_at:
                    logger.info("event %d stays due: %s", run.row.id, error)
                    run.refused = run.slots[0].spent = True  # What is locked may be its lease.
                    return
            time.sleep(0.01)

    def _postpone(self, run: ActiveRun, error: Exception, *, give_up: bool = False) -> None:
        run.failure = error
        if give_up or time.monotonic() - run.ended_at > _FINISH_SECONDS:
            run.recorded = False

    def _recover(self, ended: Sequence[ActiveRun], chosen: Sequence[ActiveRun], error: Exception) -> None:
        """A finish can simply be sent again. A claim may have landed, and its run starts only if we know so."""
        if chosen or any(run.failure is None for run in ended):
            logger.warning("a commit failed; finding out what it did: %s", error)
        for run in ended:
            self._postpone(run, error)
        for run in chosen:
            run.failure = error
            for slot in run.slots:
                slot.spent = True  # So a claim that lands late cannot be mistaken for a newer one.
        give_up_at = time.monotonic() + self._settings.lease + self._settings.grace
        while chosen:
            for run in chosen:
                run.id = 0
            with suppress(Exception):
                if self._find_claims(ended, chosen):
                    return
            if time.monotonic() > give_up_at:
                return
            time.sleep(self._settings.heartbeat / 4)

    def _find_claims(self, ended: Sequence[ActiveRun], chosen: Sequence[ActiveRun]) -> bool:
        """Returns False while a claim that has landed still lacks its guard."""
        with self._holder.connection() as session:
            for run in chosen:
                self._store.leases.await_claims(session, run.slots[0].key)
            open_runs = self._store.runs.open_under(session, [run.claim.start.token for run in chosen])
            # Besides the slot's last run, an open run under our token can only be the claim in doubt.
            old = {run.slots[0].last_run for run in chosen}
            ids = {token: run_id for run_id, token in open_runs.items() if (run_id, token) not in old}
            landed = [run for run in chosen if run.claim.start.token in ids]
            if landed and ended:  # Then so have the finishes, and their slots serve the new runs.
                self._note_recorded(ended, self._store.claims.recorded(session, [run.finish.end for run in ended]))
            self._holder.refresh(session, [slot for run in landed for slot in run.slots])
            for run in landed:
                if all(slot.is_whole() for slot in run.slots):
                    run.id = ids[run.claim.start.token]
            if not all(run.id or any(slot.displaced for slot in run.slots) for run in landed):
                return False
            for run in landed:
                if run.id:
                    self._holder.rewinds.note_claim(run.id, run.slots)
        return True


def _may_claim(run: ActiveRun) -> bool:
    for slot in run.slots:
        if not slot.is_whole():
            slot.spent, run.failure = True, LockUnavailable(f"the guard of {slot.key.name!r} was lost")
        if slot.spent or slot.wanted:
            return False
    return True
