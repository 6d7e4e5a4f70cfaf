"""The dashboard's buttons that run an event early or again. A double click counts once."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import sqlalchemy as sa

from scheduler.errors import StoreUnavailable
from scheduler.store import Store
from scheduler.store.connection.session import Session
from scheduler.store.events import NewEvent, not_cancelled, to_event
from scheduler.times import DAY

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

    def make_due(self, session: Session, event_id: int, expires: int | None) -> bool:
        """Leaves a run of this event waiting for the next pass. False if the event is no longer pending."""
        store, events = self._store, self._store.tables.events
        query = sa.select(events).where(events.c.id == event_id, not_cancelled(store.tables))
        row = session.execute(query.with_for_update(of=events)).first()
        if row is None:
            return False
        recurrence, now = to_event(row).recurrence, store.now(session)
        if row.due_at <= now:
            latest = row.due_at if recurrence is None else recurrence.advance(row.due_at, now).latest
            if expires is None or now - latest < expires:
                return True
        if recurrence is None:
            store.events.change(session, event_id, due_at=now)
        else:
            # A one-off beside it keeps the schedule where it is. Its origin makes the two go one at a time,
            # and be cancelled together.
            key = f"run now of event {event_id}"
            new = NewEvent(row.hook, now, row.args, row.kwargs, row.digest, None, key, 1, row.priority, row.lock_name)
            extra = store.events.add(session, new)
            store.events.change(session, extra.id, origin_id=event_id, due_at=now)
        return True
