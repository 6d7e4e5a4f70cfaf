"""One commit records the runs that have ended and claims the chosen events. It may fail, or get no answer."""

import os
import queue
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from scheduler.dispatch.lane import ActiveRun
from scheduler.domain.settings import Settings
from scheduler.domain.times import SECOND
from scheduler.errors import LockUnavailable, RunDisplaced, StoreUnavailable
from scheduler.guard.held_slot import HeldSlot
from scheduler.guard.holder import Holder
from scheduler.store import Store
from scheduler.store.claims import Checkpoint, Finish
from scheduler.store.connection.session import Contended, Refused
from scheduler.store.rate_limits import Counted
from scheduler.system.logs import logger

# How long we go on trying to record an outcome; after that the run counts as crashed.
_FINISH_SECONDS = 300
# How long a claim is tried while another transaction is in its way.
_CONTENDED_SECONDS = 0.2
_SET_CLOCK_SECONDS = 1.0


@dataclass(slots=True)
class Result:
    """What became of a batch. An end that is neither recorded nor lost is to be sent again, and so is an event that
    is neither started nor refused."""

    recorded: set[ActiveRun] = field(default_factory=set)
    cancelled: set[int] = field(default_factory=set)  # The runs recorded so, in place of their own status.
    lost: dict[ActiveRun, Exception] = field(default_factory=dict)  # Why each counts as crashed.
    started: dict[ActiveRun, int] = field(default_factory=dict)  # The new runs' ids.
    refused: set[ActiveRun] = field(default_factory=set)  # A condition of the claim did not hold.
    errors: dict[ActiveRun, Exception] = field(default_factory=dict)  # of claims
    spent: set[HeldSlot] = field(default_factory=set)  # These must serve no further claim.
    rate_until: dict[Counted, int] = field(default_factory=dict)  # When each rate allows its next start.
    saved: Sequence[Checkpoint] = ()  # The others are left to their runs.


class Commits:
    def __init__(self, store: Store, settings: Settings, holder: Holder, clock: Callable[[], int]) -> None:
        self._store = store
        self._settings = settings
        self._holder = holder
        self._clock = clock

    def send(
        self, ended: Sequence[ActiveRun], chosen: Sequence[ActiveRun], checkpoints: Sequence[Checkpoint]
    ) -> Result:
        result, finishes = Result(), {run: run.finish for run in ended}
        try:
            if ended or chosen or checkpoints:
                self._commit(finishes, chosen, result, checkpoints)
        except Exception as error:
            if chosen and isinstance(error, Contended):
                self._store.claims.note_contention()
            if self._is_outage(error):
                self._recover(ended, chosen, error, result)
            else:
                self._commit_each(finishes, chosen, result)
        return result

    def send_again(self, ended: Sequence[ActiveRun]) -> Result:
        """Each in a commit of its own, since it may well fail again. A fence may be what was in its way."""
        result = Result()
        self._commit_each({run: run.finish._replace(may_be_fenced=True) for run in ended}, [], result, again=True)
        return result

    def _commit(
        self,
        finishes: dict[ActiveRun, Finish],
        chosen: Sequence[ActiveRun],
        result: Result,
        checkpoints: Sequence[Checkpoint] = (),
    ) -> None:
        claims = self._store.claims
        with self._holder.connection() as session:
            self._holder.refresh(session, [slot for run in chosen for slot in run.slots])
            chosen = [run for run in chosen if _may_claim(run, result)]
            wanted = [run.claim for run in chosen]
            committed = claims.finish_and_claim(session, list(finishes.values()), wanted, self._clock, checkpoints)
            if committed.finished == len(finishes):
                result.recorded.update(finishes)
            else:
                _note_recorded(finishes, claims.recorded(session, [each.end for each in finishes.values()]), result)
            # Last: if the query above fails, a claim that was noted would not be found again.
            for run in chosen:
                if run_id := committed.started.get(run.claim.start.token):
                    self._note_started(run, run_id, result)
                else:
                    result.refused.add(run)
        result.cancelled.update(committed.cancelled)
        result.rate_until |= committed.rate_until
        result.saved = committed.saved

    def _note_started(self, run: ActiveRun, run_id: int, result: Result) -> None:
        self._holder.rewinds.note_claim(run_id, run.slots)
        result.started[run] = run_id

    def _is_outage(self, error: Exception) -> bool:
        """Otherwise the transaction was certainly rolled back, and perhaps for the sake of one row."""
        if isinstance(error, Contended):
            return not self._store.dialect.is_server  # SQLite locks the whole file.
        return isinstance(error, StoreUnavailable) and not isinstance(error, Refused)

    # A batch that was rolled back

    def _commit_each(
        self, finishes: dict[ActiveRun, Finish], chosen: Sequence[ActiveRun], result: Result, *, again: bool = False
    ) -> None:
        """One at a time, so that a row which is locked or refused holds up no other."""
        in_doubt: list[ActiveRun] = []
        try:
            for run, finish in finishes.items():
                self._finish_alone(run, finish, result)
            still_held = {slot for run in finishes if run not in result.recorded for slot in run.slots}
            for run in sorted(chosen, key=lambda run: bool(run.claim.names)):  # A name is the likeliest to be locked.
                if still_held.isdisjoint(run.slots):
                    in_doubt = [run]
                    self._claim_alone(run, result)
        except Exception as error:
            result.errors |= {run: error for run in chosen if run not in result.started}
            unsettled = [run for run in finishes if run not in result.recorded and run not in result.lost]
            self._recover([] if in_doubt else unsettled, in_doubt, error, result, again=again)

    def _finish_alone(self, run: ActiveRun, finish: Finish, result: Result) -> None:
        try:
            self._commit({run: finish}, [], result)
        except Exception as error:
            if self._is_outage(error):
                raise
            if not isinstance(error, Contended) or _is_overdue(run):
                result.lost[run] = error

    def _claim_alone(self, run: ActiveRun, result: Result) -> None:
        give_up_at = time.monotonic() + _CONTENDED_SECONDS
        while True:
            try:
                return self._commit({}, [run], result)
            except Exception as error:
                if self._is_outage(error):
                    raise
                if not isinstance(error, Contended):
                    result.errors[run] = error
                    return result.refused.add(run)
                if time.monotonic() > give_up_at:
                    logger.info("event %d stays due: %s", run.row.id, error)
                    result.spent.add(run.slots[0])  # What is locked may be its lease.
                    return result.refused.add(run)
            time.sleep(0.01)

    # A batch that got no answer

    def _recover(
        self,
        ended: Sequence[ActiveRun],
        chosen: Sequence[ActiveRun],
        error: Exception,
        result: Result,
        *,
        again: bool = False,
    ) -> None:
        """A finish can simply be sent again. A claim may have landed, and its run starts only if we know so."""
        if not again:
            logger.warning("a commit failed; finding out what it did: %s", error)
        for run in chosen:
            result.errors[run] = error
            result.spent.update(run.slots)  # So a claim that lands late cannot be mistaken for a newer one.
        give_up_at = time.monotonic() + self._settings.lease + self._settings.grace
        while chosen:
            for run in chosen:  # A guard that stood at the last try may be gone by now.
                result.started.pop(run, None)
            with suppress(Exception):
                if self._find_claims(ended, chosen, result):
                    break
            if time.monotonic() > give_up_at:
                break
            time.sleep(self._settings.heartbeat / 4)
        result.lost |= {run: error for run in ended if run not in result.recorded and _is_overdue(run)}

    def _find_claims(self, ended: Sequence[ActiveRun], chosen: Sequence[ActiveRun], result: Result) -> bool:
        """Returns False while a claim that has landed still lacks its guard."""
        with suppress(Contended), self._holder.connection() as session:  # A claim skips a locked event.
            self._store.claims.withdraw(session, [run.claim for run in chosen])
        with self._holder.connection() as session:
            for run in chosen:
                self._store.leases.await_claims(session, run.slots[0].key)
            open_runs = self._store.runs.open_under(session, [run.claim.start.token for run in chosen])
            # Besides the slot's last run, an open run under our token can only be the claim in doubt.
            old = {run.slots[0].last_run for run in chosen}
            ids = {token: run_id for run_id, token in open_runs.items() if (run_id, token) not in old}
            landed = {run: ids[run.claim.start.token] for run in chosen if run.claim.start.token in ids}
            if landed and ended:  # Then so have the finishes, and their slots serve the new runs.
                _note_recorded(ended, self._store.claims.recorded(session, [run.finish.end for run in ended]), result)
            self._holder.refresh(session, [slot for run in landed for slot in run.slots])
            guarded = {run: run_id for run, run_id in landed.items() if all(slot.is_whole() for slot in run.slots)}
            result.started |= guarded
            if not all(run in guarded or any(slot.displaced for slot in run.slots) for run in landed):
                return False
            for run, run_id in guarded.items():
                self._note_started(run, run_id, result)
        return True


def _note_recorded(ended: Collection[ActiveRun], recorded: Collection[int], result: Result) -> None:
    for run in ended:
        if run.id in recorded:
            result.recorded.add(run)
        else:
            result.lost[run] = RunDisplaced("it had been displaced")


def _is_overdue(run: ActiveRun) -> bool:
    return time.monotonic() - run.ended_at > _FINISH_SECONDS


def _may_claim(run: ActiveRun, result: Result) -> bool:
    for slot in run.slots:
        if not slot.is_whole():
            result.spent.add(slot)
            result.errors[run] = LockUnavailable(f"the guard of {slot.key.name!r} was lost")
        if slot.wanted or slot.spent or slot in result.spent:
            return False
    return True


class Checkpoints:
    """Checkpoints on their way to the next commit, while their runs wait."""

    def __init__(self, request_step: Callable[[], bool]) -> None:
        self._request_step = request_step
        self._pid = os.getpid()
        self._queued: dict[queue.SimpleQueue[bool], Checkpoint] = {}
        self._taken: dict[queue.SimpleQueue[bool], Checkpoint] = {}

    def save(self, run: ActiveRun, value: str) -> bool:
        """In the run's thread. False if it was not saved, whatever the reason: the run then asks the store itself."""
        if os.getpid() != self._pid:
            return False
        answer: queue.SimpleQueue[bool] = queue.SimpleQueue()  # Looked up now, since gevent may have replaced it.
        self._queued[answer] = Checkpoint(run.id, run.claim.start.token, value)
        if not self._request_step() and self._queued.pop(answer, None) is not None:
            return False
        return answer.get()

    def take(self) -> list[Checkpoint]:
        for answer in list(self._queued):
            if checkpoint := self._queued.pop(answer, None):
                self._taken[answer] = checkpoint
        return list(self._taken.values())

    def answer(self, saved: Collection[Checkpoint]) -> None:
        while self._taken:
            answer, checkpoint = self._taken.popitem()
            answer.put(checkpoint in saved)


class StoreClock:
    """The store's time, without asking the store for every run."""

    def __init__(self, store: Store, holder: Holder, *, exact: bool) -> None:
        """``exact`` if the user gave a clock, whose word stands as it is."""
        self.exact = exact
        self._store = store
        self._holder = holder
        self._read: Callable[[], int] = int
        self._set_at = -_SET_CLOCK_SECONDS
        self._latest = 0

    def checked_now(self) -> int:
        """``now``, after asking the store if that was last done a while ago."""
        if time.monotonic() - self._set_at >= _SET_CLOCK_SECONDS:
            with self._holder.connection() as session:
                self._read, self._set_at = self._store.stopwatch(session), time.monotonic()
        return self.now()

    def has_reached(self, instant: int) -> None:
        """The store has been seen to tell this time."""
        if self._read is not int and abs(instant - self._read()) > SECOND // 10:
            self._set_at = -_SET_CLOCK_SECONDS
        self._latest = max(self._latest, instant)

    def now(self) -> int:
        # Setting it anew may put it back a little, and runs must not seem to overlap.
        now = self._read()
        if self.exact or not 0 < self._latest - now < SECOND:
            self._latest = now
            return now
        return self._latest
