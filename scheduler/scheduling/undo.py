"""Cancelling an event so that it can be put back for a while. Housekeeping drops the copies."""

import json
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from scheduler.errors import InvalidInput
from scheduler.scheduling.retries import Retries
from scheduler.store import Store
from scheduler.store.conditions import not_cancelled
from scheduler.store.connection.session import Session


class Undo:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._events, self._copies = store.tables.events, store.tables.cancelled_events

    def keep(self, session: Session, event: Any) -> None:
        """Takes the whole row of an event that this transaction is about to cancel, with its waiting attempts."""
        upsert = self._store.dialect.upsert(self._copies, ("id",), ("event", "cancelled_at"))
        attempts, now = self._store.waiting.of_event(session, event.id), self._store.now(session)
        copies = [*(row._asdict() for row in attempts), {**event._asdict(), "attempts": [row.id for row in attempts]}]
        rows = [{"id": copy["id"], "event": json.dumps(copy, default=repr), "cancelled_at": now} for copy in copies]
        session.execute(upsert, rows)

    def restore(self, session: Session, event_id: int) -> bool:
        """Under its old id. False if there is no copy; raises InvalidInput if its key has been used again."""
        events, copies, tables = self._events, self._copies, self._store.tables
        copy = session.execute(sa.select(copies.c.event).where(copies.c.id == event_id).with_for_update()).scalar()
        if copy is None:
            return False
        row = json.loads(copy)
        attempts = row.pop("attempts", [])
        same_key = sa.select(events.c.id).filter_by(hook=row["hook"], event_key=row["event_key"])
        if row["event_key"] is not None:
            rival = events.c.retry_of == row["retry_of"]
            if not row["retry_of"] and row["recurrence"] is None:  # A waiting attempt stands in for a one-off alone.
                rival |= not_cancelled(tables)
            if session.execute(same_key.where(rival)).first():
                raise InvalidInput(
                    f"another pending event has the key {row['event_key']!r}, so this one stays cancelled"
                )
        if row["retry_of"] > 0:
            Retries(self._store).restore(session, row)
        # A new revision, so that neither a claim nor a form from before the cancellation applies.
        session.execute(events.insert(), {**row, "revision": row["revision"] + 1})
        session.execute(copies.delete().where(copies.c.id == event_id))
        session.execute(tables.cancellations.delete().where(tables.cancellations.c.origin_id == event_id))
        for attempt in attempts:
            with suppress(InvalidInput):  # Its run has been retried by hand meanwhile.
                self.restore(session, attempt)
        return True
