"""Whether a one-off event has an attempt left. Each query is one index lookup.

A claim turns an event into a run, and a finish a run into a retry, each in one commit. The queries go the same way,
so an attempt that moves on between two of them is met by the next.
"""

import sqlalchemy as sa

from scheduler.errors import InvalidInput
from scheduler.store.base import StoreBase
from scheduler.store.connection.session import Session
from scheduler.store.events import not_cancelled


class Outcomes:
    def __init__(self, store: StoreBase) -> None:
        self._tables = store.tables

    def first_id(self, session: Session, event_id: int) -> int:
        """``schedule`` returns a retry if that holds the key, so a retry's id must lead to the runs too."""
        runs, details = self._tables.runs, self._tables.run_details
        query = sa.select(runs.c.origin_id).where(details.c.retry_id == event_id, runs.c.id == details.c.run_id)
        return session.execute(query).scalar() or event_id

    def read(self, session: Session, event_id: int) -> tuple[bool, int | None]:
        """Whether no attempt remains, and if so the id of the last run, unless there is none on record."""
        events, runs = self._tables.events, self._tables.runs
        query = sa.select(events.c.recurrence).where(events.c.id == event_id, not_cancelled(self._tables))
        if (pending := session.execute(query).first()) is not None:
            if pending.recurrence is not None:
                raise InvalidInput(f"event {event_id} recurs, so it has no last run: use runs(event={event_id})")
            return False, None
        newest = sa.select(*runs.c["id", "hook", "event_key", "finished_at"]).order_by(runs.c.id.desc()).limit(1)
        newest = newest.where(runs.c.origin_id == self.first_id(session, event_id))
        if (last := session.execute(newest).first()) is None:
            return True, None
        again = last.finished_at is None or self.has_retry(session, last.id, last.hook, last.event_key)
        if again or session.execute(newest).scalar() != last.id:
            return False, None
        return True, last.id

    def has_retry(self, session: Session, run_id: int, hook: str, key: str | None) -> bool:
        events = self._tables.events
        query = sa.select(events.c.id).where(
            events.c.hook == hook,
            events.c.event_key == key,
            events.c.retry_of == run_id,
            events.c.retry_of != sa.literal_column("0"),  # SQLite's partial index serves only if this is said.
            not_cancelled(self._tables),
        )
        return session.execute(query).first() is not None
