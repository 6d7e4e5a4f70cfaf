"""Events as WordPress tells them apart: by hook, arguments and second."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from scheduler.domain.arguments import digest
from scheduler.domain.model import Event
from scheduler.domain.times import LAST_INSTANT, SECOND
from scheduler.store.base import StoreBase
from scheduler.store.connection.session import Session
from scheduler.store.events import is_no_retry, readable


class WPEvents:
    """The pending events of one hook with one list of arguments, retries aside. Times are whole seconds."""

    def __init__(self, store: StoreBase, hook: str, args: Sequence[Any]) -> None:
        self._events = events = store.tables.events
        self._query = (
            sa.select(events)
            .where(events.c.digest == digest(hook, args), events.c.hook == hook, is_no_retry(events))
            .order_by(events.c.due_at, events.c.id)
        )

    def earliest(self, session: Session, first: int = 0, last: int = LAST_INSTANT // SECOND) -> Event | None:
        rows = session.execute(self._query.where(self._within(first, last))).all()
        return next(filter(None, map(readable, rows)), None)

    def lock(self, session: Session, second: int) -> list[int]:
        """The ids of those due in this second, which cannot be claimed until the transaction ends."""
        events, then = self._events, self._within(second, second)
        ids = session.execute(self._query.with_only_columns(events.c.id).where(then)).scalars().all()
        # By id, so that MySQL does not wait for rows that a scan merely passes.
        held = sa.select(events.c.id).where(events.c.id == sa.bindparam("event"), then).with_for_update()
        return [event_id for event_id in ids if session.execute(held, {"event": event_id}).first()]

    def _within(self, first: int, last: int) -> sa.ColumnElement[bool]:
        return self._events.c.due_at.between(first * SECOND, (last + 1) * SECOND - 1)
