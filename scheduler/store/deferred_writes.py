"""Writes that wait for a transaction on another database: the ids that they reserve, and which of them have been made.

Each has a name that begins with its time. The commit that makes it leaves a mark under that name, since the event
itself is no record: a claim deletes it.
"""

import os
import secrets
import time
from typing import Any
from weakref import WeakValueDictionary

import sqlalchemy as sa

from scheduler.domain.times import LAST_INSTANT
from scheduler.store.base import StoreBase
from scheduler.store.connection.session import Session
from scheduler.store.events import NewEvent
from scheduler.store.saves import Saves
from scheduler.store.shared_values import SharedValues

_MADE = "deferred_write"
_KEEP_SECONDS = 7 * 24 * 3600  # Since the write was last offered.


class Reservation(dict[str, Any]):
    """An ``id`` and a ``name``, as JSON data. Writes with one key share it, and the first that is made takes the id."""


def new_name() -> str:
    return f"{int(time.time()):011} {secrets.token_hex(12)}"


class DeferredWrites:
    def __init__(self, store: StoreBase, saves: Saves, shared_values: SharedValues) -> None:
        self._store = store
        self._saves = saves
        self._shared_values = shared_values
        self._by_key: WeakValueDictionary[tuple[int, str, str | None], Reservation] = WeakValueDictionary()

    def mark(self, session: Session, name: str) -> bool:
        """True the first time. Whoever else has this name waits for the commit, which keeps the writes in order."""
        is_new = not self._shared_values.lock(session, _MADE, name)
        self._shared_values.set(session, _MADE, name, int(time.time()))
        return is_new

    def forget_old(self, session: Session) -> None:
        before = int(time.time()) - _KEEP_SECONDS
        self._shared_values.forget(session, _MADE, before, names_below=f"{before:011}")

    def reserve(self, new: NewEvent) -> Reservation:
        """An id for the event, which the caller can give out before the event is stored."""
        if (reservation := self._by_key.get(_place(new))) is None:
            reservation = Reservation(id=self._store.write(self._draw_id), name=new_name())
            if new.event_key is not None:
                self._by_key[_place(new)] = reservation
        return reservation

    def take(self, session: Session, new: NewEvent, reservation: Reservation) -> int | None:
        """The reserved id, unless another write has it, or a store that was restored has given it out again."""
        self._by_key.pop(_place(new), None)
        if new.event_key is not None and not self.mark(session, reservation["name"]):
            return None
        events = self._store.tables.events
        in_use = session.execute(sa.select(events.c.id).where(events.c.id == reservation["id"])).first()
        return None if in_use else int(reservation["id"])

    def _draw_id(self, session: Session) -> int:
        """From the table's own counter, so no writer of any release can get it too. Nobody sees the row."""
        events = self._store.tables.events
        event_id = self._saves.add(session, NewEvent("", LAST_INSTANT, "[]", "{}", 0)).id
        session.execute(events.delete().where(events.c.id == event_id))
        return event_id


def _place(new: NewEvent) -> tuple[int, str, str | None]:
    return os.getpid(), new.hook, new.event_key
