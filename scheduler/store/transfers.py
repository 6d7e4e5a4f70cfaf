"""The queries of export and import."""

import secrets
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from scheduler.store.base import StoreBase
from scheduler.store.conditions import not_cancelled
from scheduler.store.connection.session import Session
from scheduler.store.events import NewEvent


class Transfers:
    def __init__(self, store: StoreBase) -> None:
        self._store = store

    def events(self, session: Session | None = None) -> Iterator[Any]:
        """Rows, with ``declaration`` set for a declared event. By id, so that one which moves on comes once."""
        events, hooks = self._store.tables.events, self._store.tables.hooks
        declared = (hooks.c.name == events.c.hook) & (hooks.c.event_id == events.c.id)
        query = sa.select(events, hooks.c.declaration).outerjoin(hooks, declared)
        return self._pages(session, query.where(not_cancelled(self._store.tables)), events.c.id)

    def runs(self, session: Session, hook: str, due_from: int) -> Iterator[Any]:
        runs = self._store.tables.runs
        columns = (runs.c[name] for name in ("id", "hook", "args", "kwargs", "event_key", "due_at", "attempt"))
        query = sa.select(*columns).where(runs.c.hook == hook, runs.c.due_at >= due_from)
        return self._pages(session, query, runs.c.id)

    def has_declared_event(self, session: Session, hook: str) -> bool:
        events, hooks = self._store.tables.events, self._store.tables.hooks
        query = sa.select(events.c.id).join(hooks, hooks.c.event_id == events.c.id).where(hooks.c.name == hook)
        return session.execute(query).first() is not None

    def add(self, session: Session, events: Sequence[tuple[NewEvent, bool]]) -> None:
        """Each with whether it is a retry. A key that another writer has just used stays theirs."""
        # A retry's run is in another store. A negative id names none here, and keeps the key's index unique.
        rows = [{**new.row(), "retry_of": -1 - secrets.randbits(62) if retry else 0} for new, retry in events]
        session.execute(self._store.dialect.upsert(self._store.tables.events, ("hook", "event_key", "retry_of")), rows)

    def _pages(self, session: Session | None, query: Any, by: sa.Column[Any]) -> Iterator[Any]:
        return self._store.pages(query.order_by(by), lambda row: by > row.id, session=session)
