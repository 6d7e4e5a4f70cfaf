"""Cancelling an event so that it can be put back for a while. Housekeeping drops the copies."""

import json
from typing import Any

import sqlalchemy as sa

from scheduler.errors import InvalidInput
from scheduler.store import Store
from scheduler.store.connection.session import Session
from scheduler.store.events import not_cancelled


class Undo:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._events, self._copies = store.tables.events, store.tables.cancelled_events

    def keep(self, session: Session, event: Any) -> None:
        """Takes the whole row of an event that this transaction cancels."""
        copy = {"id": event.id, "event": json.dumps(event._asdict(), default=repr)}
        upsert = self._store.dialect.upsert(self._copies, ("id",), ("event", "cancelled_at"))
        session.execute(upsert, {**copy, "cancelled_at": self._store.now(session)})

    def restore(self, session: Session, event_id: int) -> bool:
        """Under its old id. False if there is no copy; raises InvalidInput if its key has been used again."""
        events, copies, tables = self._events, self._copies, self._store.tables
        copy = session.execute(sa.select(copies.c.event).where(copies.c.id == event_id).with_for_update()).scalar()
        if copy is None:
            return False
        row = json.loads(copy)
        same_key = sa.select(events.c.id).filter_by(hook=row["hook"], event_key=row["event_key"])
        if row["event_key"] is not None:
            rival = events.c.retry_of == row["retry_of"] if row["retry_of"] else not_cancelled(tables)
            if session.execute(same_key.where(rival | (events.c.retry_of == row["retry_of"]))).first():
                raise InvalidInput(
                    f"another pending event has the key {row['event_key']!r}, so this one stays cancelled"
                )
        # A new revision, so that neither a claim nor a form from before the cancellation applies.
        session.execute(events.insert(), {**row, "revision": row["revision"] + 1})
        session.execute(copies.delete().where(copies.c.id == event_id))
        session.execute(tables.cancellations.delete().where(tables.cancellations.c.origin_id == event_id))
        return True
