"""What follows from a run's end: a retry or its ``on_failure`` hook, and the fate of its checkpoint.

All of it is written in the transaction that ends the run, with the run's row locked, so that it happens once.
"""

from typing import Any

import sqlalchemy as sa

from scheduler.domain.arguments import digest, dump_arguments, load_arguments
from scheduler.domain.model import FAILURES
from scheduler.domain.times import LAST_INSTANT
from scheduler.errors import InvalidInput
from scheduler.store.base import StoreBase
from scheduler.store.checkpoints import Checkpoints
from scheduler.store.connection.session import Session
from scheduler.store.events import NewEvent, is_cancelled
from scheduler.store.run_details import Details, RunDetails


class RunSequels:
    def __init__(self, store: StoreBase, details: RunDetails, checkpoints: Checkpoints) -> None:
        self._store = store
        self._runs = store.tables.runs
        self._details = details
        self._checkpoints = checkpoints
        self._select = sa.select(self._runs).where(self._runs.c.id == sa.bindparam("run"))

    def write(self, session: Session, run_id: int, details: Details, *, retry: bool, snooze: int | None = None) -> bool:
        """Returns whether it found a request to cancel the run, and so changed its status and queued nothing.

        With ``snooze``, the same attempt is due again after that long.
        """
        runs, retry_id = self._runs, None
        row = session.execute(self._select, {"run": run_id}).one()
        delay = snooze if snooze is not None else row.retry_delay if retry else None
        alert = row.on_failure is not None and row.status in FAILURES
        cancellable = row.status not in ("succeeded", "cancelled")
        if details or cancellable:
            self._details.put(session, run_id, details)  # A request to cancel has come by now, or waits for us.
        cancelled = cancellable and bool(self._details.cancel_requested(session, [run_id]))
        if cancelled:
            session.execute(runs.update().where(runs.c.id == run_id).values(status="cancelled"))
        elif delay is not None and (retry_id := self._queue_retry(session, row, delay, snooze is None)):
            self._details.put(session, run_id, {"retry_id": retry_id})
        elif alert:
            self._queue_alert(session, row, row.finished_at)
        self._checkpoints.pass_on(session, run_id, row.retry_of or 0, retry_id)
        return cancelled

    def alert_of_timeout(self, session: Session, run_id: int) -> None:
        """A thread that has timed out may never end, so the alert for a last attempt does not wait for that."""
        row = session.execute(self._select, {"run": run_id}).one()
        last = row.on_failure is not None and row.retry_delay is None
        if last and not self._details.cancel_requested(session, [run_id]):
            self._queue_alert(session, row, self._store.now(session))
            session.execute(self._runs.update().where(self._runs.c.id == run_id).values(on_failure=None))

    def _queue_alert(self, session: Session, row: Any, now: int) -> None:
        alert = NewEvent(row.on_failure, now, *dump_arguments([row.id]), digest(row.on_failure, [row.id]))
        session.execute(self._store.tables.events.insert(), alert._asdict())

    def _queue_retry(self, session: Session, row: Any, delay: int, next_attempt: bool) -> int | None:
        """Returns the new event's id, if there is one. A retry never recurs."""
        tables = self._store.tables
        try:
            of_digest = digest(row.hook, load_arguments(row.args, row.kwargs)[0])
        except InvalidInput:
            return None  # A corrupt run must not keep its hook from being freed.
        if session.execute(sa.select(is_cancelled(tables, row.origin_id, of_digest))).scalar():
            return None
        retry = tables.events.insert().values(
            hook=row.hook,
            due_at=min(row.finished_at + delay, LAST_INSTANT),
            args=row.args,
            kwargs=row.kwargs,
            digest=of_digest,
            event_key=row.event_key,
            attempt=row.attempt + next_attempt,
            priority=row.priority,
            lock_name=row.lock_name,
            retry_of=row.id,
            origin_id=row.origin_id,
        )
        key = session.execute(retry).inserted_primary_key
        assert key is not None
        return int(key[0])
