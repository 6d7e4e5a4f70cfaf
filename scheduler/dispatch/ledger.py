"""Commits a hold's finishes and claims, and finds out what became of a commit that got no answer."""

import time

from scheduler.errors import LockUnavailable, SchedulerError, StoreUnavailable
from scheduler.guard.held_slot import Hold
from scheduler.logs import logger
from scheduler.settings import Settings
from scheduler.store import Store
from scheduler.store.claims import Claim, Finish
from scheduler.store.connection.session import Contended, Refused

# How long a holder goes on trying to record an outcome; after that a sweep records the run as crashed.
_FINISH_PATIENCE_SECONDS = 300


class Ledger:
    def __init__(self, store: Store, settings: Settings, hold: Hold) -> None:
        self._store = store
        self._settings = settings
        self._hold = hold
        # Once set, this hold claims no more, so a claim that lands late cannot be mistaken for a newer one.
        self.failure: SchedulerError | None = None

    def step(self, finish: Finish | None, claim: Claim | None) -> tuple[bool, int | None]:
        """Returns whether the finish is recorded, and the run to start if the claim is certainly ours."""
        contended_until = time.monotonic() + self._settings.heartbeat
        while True:
            try:
                return self._commit(finish, claim)
            except StoreUnavailable as error:
                if isinstance(error, Contended) and time.monotonic() < contended_until:
                    time.sleep(0.01)
                elif isinstance(error, Contended) and claim is not None and self._store.dialect.is_server:
                    # It was rolled back, and the hook's other events may well be free.
                    logger.info("event %d stays due: %s", claim.pending.event.id, error)
                    return (False, None) if finish is None else self.step(finish, None)
                else:
                    return self._recover(finish, claim is not None, error)

    def _commit(self, finish: Finish | None, claim: Claim | None) -> tuple[bool, int | None]:
        with self._hold.session() as session:
            if claim is not None and not self._hold.is_whole():
                self.failure = LockUnavailable(f"the guard of {self._hold.holder.lock_name!r} was lost")
                claim = None
            return self._store.claims.step(session, self._hold.holder, finish, claim)

    def _recover(self, finish: Finish | None, claimed: bool, error: StoreUnavailable) -> tuple[bool, int | None]:
        if claimed:
            self.failure = error
        logger.warning("a commit for %r failed; finding out what it did: %s", self._hold.holder.lock_name, error)
        began, finished = time.monotonic(), False
        while True:
            try:
                if finish is not None:
                    finished, finish = self._finish_again(finish), None
                    began = time.monotonic()
                run_id = self._own_claim() if claimed else None
                if run_id is None or self._is_whole():
                    return finished, run_id
                if self._hold.displaced:
                    return finished, None
            except StoreUnavailable as again:
                error = again
            patience = self._settings.lease + self._settings.grace if finish is None else _FINISH_PATIENCE_SECONDS
            if isinstance(error, Refused) or time.monotonic() - began > patience:
                self.failure = error
                return finished, None
            time.sleep(self._settings.heartbeat / 4)

    def _finish_again(self, finish: Finish) -> bool:
        with self._hold.session() as session:
            finished, _ = self._store.claims.step(session, self._hold.holder, finish, None)
            return finished or self._store.claims.was_recorded(session, finish)

    def _own_claim(self) -> int | None:
        """With the last run finished, an open run under our token can only be the claim in doubt."""
        with self._hold.session() as session:
            self._store.leases.await_claims(session, *self._hold.holder[:3])
            return next(iter(self._store.runs.open_ids(session, self._hold.holder.token)), None)

    def _is_whole(self) -> bool:
        with self._hold.session():
            return self._hold.is_whole()
