"""What an operator does by hand: running an event early, and dismissing a run. Each counts once."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import sqlalchemy as sa

from scheduler.domain.times import DAY
from scheduler.errors import InvalidInput, StoreUnavailable
from scheduler.store import Store
from scheduler.store.conditions import holds_its_event, is_paused, not_cancelled
from scheduler.store.connection.session import Session
from scheduler.store.dialects.base import chunks
from scheduler.store.events import timetable_of, to_event
from scheduler.store.failures import Failures
from scheduler.store.shared_values import ALL_DISMISSED

_REMEMBERED = 7 * DAY


class ManualRuns:
    def __init__(self, store: Store) -> None:
        self._store = store

    @contextmanager
    def once(self, kind: str, number: int, shown_at: int) -> Iterator[bool]:
        """Yields whether this is the first such request since the page was shown, by the database's time.

        A key on the queued event would not do: a quick job is over before the second click arrives.
        """
        store, name = self._store, str(number)

        def record_request(session: Session) -> int | None:
            last = store.shared_values.lock(session, kind, name)
            if last >= shown_at:
                return None
            now = store.dialect.now(session)
            store.shared_values.set(session, kind, name, max(shown_at, now))
            store.shared_values.forget(session, kind, below=now - _REMEMBERED)
            return last

        last = store.write(record_request)
        try:
            yield last is not None
        except Exception:
            if last is not None:
                with suppress(StoreUnavailable):
                    store.write(lambda session: store.shared_values.set(session, kind, name, last))
            raise

    def dismiss(self, run_ids: Collection[int]) -> int:
        """Returns how many were unresolved failures. A hook with none left is not failing, until it fails again."""
        store, runs, failures = self._store, self._store.tables.runs, Failures(self._store)

        def dismiss(session: Session) -> int:
            dismissed = failures.resolve(session, run_ids, "dismissed")
            named = sa.select(runs.c.hook).where(runs.c.resolution == "dismissed").distinct()
            queries = (named.where(runs.c.id.in_(some)) for some in chunks(list(run_ids), 1000))
            for hook in sorted({hook for query in queries for hook in session.execute(query).scalars()}):
                if dismissed and not any(failures.given_up(session, runs.c.hook + "" == hook)):
                    ended = sa.select(runs.c.id).where(runs.c.hook == hook, runs.c.finished_at.is_not(None))
                    last = session.execute(ended.order_by(runs.c.id.desc()).limit(1)).scalar_one()
                    store.shared_values.set(session, ALL_DISMISSED, hook, last)
            return dismissed

        return store.write(dismiss)

    def lock_event(self, session: Session, event_id: int) -> Any:
        """Its whole row, if it is pending. No claim takes it until the transaction ends."""
        events = self._store.tables.events
        query = sa.select(events).where(events.c.id == event_id, not_cancelled(self._store.tables))
        return session.execute(query.with_for_update(of=events)).first()

    def make_due(self, session: Session, row: Any, expires: int | None) -> None:
        """Leaves a run of this locked event waiting for the next pass."""
        store, event_id = self._store, row.id
        recurrence, now = to_event(row).recurrence, store.now(session)
        events = store.tables.events
        if session.execute(sa.select(is_paused(store.tables)).where(events.c.id == event_id)).scalar():
            raise InvalidInput(f"its key {row.event_key!r} is paused: resume that first")
        holding = sa.select(events.c.id).where(events.c.origin_id == event_id, holds_its_event(store.tables, events))
        if recurrence is not None and (waiting := session.execute(holding).scalar()) is not None:
            store.events.change(session, waiting, due_at=now)  # The occurrence that waits is the event's next run.
            return
        if row.due_at <= now:
            latest = row.due_at if recurrence is None else timetable_of(row).advance(now).latest
            if expires is None or now - latest < expires:
                return
        if recurrence is None:
            store.events.change(session, event_id, due_at=now)
        else:
            store.cancellations.lift(session, event_id)
            store.waiting.queue_extra(session, row, now)
