"""Retrying by hand, for ``cron.retry``, the command line and the dashboard alike: rule 7 of an event's life."""

from collections.abc import Collection
from functools import partial
from typing import Any

import sqlalchemy as sa

from scheduler.domain.model import Event
from scheduler.errors import InvalidInput
from scheduler.store import Store
from scheduler.store.backfill import Backfill
from scheduler.store.conditions import is_paused
from scheduler.store.connection.session import Session
from scheduler.store.dialects.base import chunks
from scheduler.store.events import to_event
from scheduler.store.failures import Failures
from scheduler.store.runs import of_occurrence
from scheduler.store.waiting_attempts import digest_of

_IN_ONE_COMMIT = 100


class Retries:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._runs, self._events = store.tables.runs, store.tables.events

    def retry(self, run_id: int, *, restart: bool = False) -> Event:
        """Queues the next attempt at the run's occurrence, or makes the one that waits due."""
        store = self._store
        if (run := store.runs.get(run_id)) is None:
            raise InvalidInput(f"there is no run {run_id}")
        if run.finished_at is None:
            raise InvalidInput(f"run {run_id} has not ended")
        if run.verdict is None:
            Backfill(store).run()

        def queue(session: Session) -> Event:
            attempt = self._queue(session, run_id, restart)
            query = sa.select(self._events, is_paused(store.tables).label("paused"))
            return to_event(session.execute(query.where(self._events.c.id == attempt)).one())

        return store.write(queue)

    def retry_failures(self, run_ids: Collection[int], *, restart: bool = False) -> int:
        """Those of these runs that are given up, and returns how many were.

        Failed occurrences of one event share the retry of the newest, unless each has work of its own to finish.
        """
        store, runs, retried = self._store, self._runs, 0
        queued: set[tuple[int, int]] = set()
        catch_up = sa.select(store.tables.hooks.c.catch_up).where(store.tables.hooks.c.name == runs.c.hook)
        given_up = sa.select(runs, catch_up.scalar_subquery().label("catch_up")).where(
            runs.c.id == sa.bindparam("run"), runs.c.verdict == "given_up", runs.c.resolution.is_(None)
        )

        def retry(session: Session, ids: Collection[int]) -> list[tuple[int, int]]:
            works: list[tuple[int, int]] = []
            for run_id in ids:
                if (run := session.execute(given_up.with_for_update(of=runs), {"run": run_id}).first()) is None:
                    continue
                work = run.origin_id, hash((run.args, run.kwargs))
                apart = run.catch_up or store.waiting.has_checkpoint(session, run.id)
                if not apart and (work in queued or work in works):
                    Failures(store).resolve(session, [run.id], "retried")
                else:
                    self._queue(session, run.id, restart)
                works.append(work)
            return works

        for some in chunks(sorted(set(run_ids), reverse=True), _IN_ONE_COMMIT):
            works = store.write(partial(retry, ids=some))
            queued.update(works)
            retried += len(works)
        return retried

    def restore(self, session: Session, row: dict[str, Any]) -> None:
        """Before a cancelled attempt's row is put back. Raises InvalidInput if its occurrence has moved on."""
        runs = self._runs
        run = session.execute(sa.select(runs).where(runs.c.id == row["retry_of"]).with_for_update()).first()
        if run is None:
            return
        if self._waiting(session, run) is not None or self._latest(session, run) != run.id:
            raise InvalidInput(f"run {run.id} has been retried since, so this attempt stays cancelled")
        if row.get("waits") == "by hand":
            Failures(self._store).resolve(session, [run.id], "retried")
        else:
            session.execute(runs.update().where(runs.c.id == run.id).values(verdict="continued"))

    def _queue(self, session: Session, run_id: int, restart: bool) -> int:
        """Returns the waiting attempt's id."""
        store, runs = self._store, self._runs
        this = sa.select(runs).where(runs.c.id == run_id)
        if (run := session.execute(this).first()) is None:
            raise InvalidInput(f"there is no run {run_id}")
        store.cancellations.lift(session, run.origin_id)
        waiting = self._waiting(session, run)
        if waiting is None:
            # Those who ask at the same moment take turns here, and the later one finds the attempt of the first.
            run = session.execute(this.with_for_update()).one()
            store.dialect.replicate_lock(session, runs.c.attempt, runs.c.id == run_id)
            waiting = self._waiting(session, run)
        now = store.now(session)
        if waiting is not None:
            if restart:
                self._restart(session, waiting, now)
            soonest = now if waiting.waits == "snooze" else self._after_snoozes(session, run, now)
            store.events.change(session, waiting.id, due_at=min(waiting.due_at, soonest))
            return int(waiting.id)
        if (latest := self._latest(session, run)) != run_id:
            raise InvalidInput(f"run {run_id} has been retried already: its occurrence's latest run is {latest}")
        try:
            work = {**run._mapping, "digest": digest_of(run)}
        except InvalidInput as error:
            raise InvalidInput(f"run {run_id} cannot be retried: {error}") from None
        due_at = self._after_snoozes(session, run, now)
        queued = store.waiting.queue(session, run, "by hand", due_at, run.attempt + 1, now, work)
        store.waiting.link(session, {run_id: queued})
        store.checkpoints.pass_on(session, run_id, 0, keep=run.verdict == "given_up" and not restart, retry_id=queued)
        session.execute(runs.update().where(runs.c.id == run_id).values(resolution=None))  # It may stand dismissed.
        Failures(store).resolve(session, [run_id], "retried")
        return queued

    def _after_snoozes(self, session: Session, run: Any, now: int) -> int:
        """Rule 5: another occurrence's snooze holds this one too, however often it is asked for."""
        waiting = self._store.waiting.of_event(session, run.origin_id)
        return int(max([now, *(each.due_at for each in waiting if each.waits == "snooze")]))

    def _restart(self, session: Session, waiting: Any, now: int) -> None:
        """Only its checkpoint has kept the edits of its event from a waiting attempt."""
        self._store.checkpoints.drop(session, waiting.retry_of)
        event = session.execute(sa.select(self._events).filter_by(id=waiting.origin_id)).first()
        if event is not None and event.recurrence is not None and not waiting.by_hand:
            self._store.waiting.follow(session, event, [waiting], now)

    def _waiting(self, session: Session, run: Any) -> Any:
        occurrence = run.occurrence_id or run.id
        rows = self._store.waiting.of_event(session, run.origin_id)
        return next((row for row in rows if row.retry_of == run.id or row.occurrence_id == occurrence), None)

    def _latest(self, session: Session, run: Any) -> int:
        query = sa.select(self._runs.c.id).where(of_occurrence(self._runs, run.occurrence_id or run.id))
        return int(max(session.execute(query).scalars()))
