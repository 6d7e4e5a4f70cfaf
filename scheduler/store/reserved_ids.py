"""Ids for events that are written only once a transaction on another database commits."""

import os
from collections.abc import Callable
from weakref import WeakValueDictionary

from scheduler.domain.model import Event, IfExists
from scheduler.domain.times import LAST_INSTANT
from scheduler.store.base import StoreBase
from scheduler.store.connection.session import Session
from scheduler.store.events import Events, NewEvent, as_added


class _Reservation:
    """Writes with one key share it, as they will share the event. The first that is made takes the id."""

    def __init__(self, event_id: int) -> None:
        self.id = event_id
        self.pid = os.getpid()
        self.taken_by: dict[str, object] = {}


class ReservedIds:
    def __init__(self, store: StoreBase, events: Events) -> None:
        self._store = store
        self._events = events
        self._by_key: WeakValueDictionary[tuple[str, str], _Reservation] = WeakValueDictionary()

    def plan_add(self, new: NewEvent, if_exists: IfExists) -> tuple[Callable[[Session], object], Event]:
        """The write to make later, and the event as it will then be."""
        key = new.event_key
        held = [] if key is None else sorted(self._events.find(new.hook, key=key), key=lambda event: event.attempt)
        if held and (if_exists == "keep" or held[0].attempt == 1):
            answer = held[0] if if_exists == "keep" else as_added(held[0].id, new)
            return lambda session: self._events.add(session, new, if_exists), answer
        reservation, this_write = self._reserve(new), object()

        def write(session: Session) -> None:
            ours = reservation.taken_by.setdefault("write", this_write) is this_write  # A write may be tried again.
            self._events.add(session, new, if_exists, reservation.id if ours else None)

        return write, as_added(reservation.id, new)

    def _reserve(self, new: NewEvent) -> _Reservation:
        if new.event_key is None:
            return _Reservation(self._store.write(self._draw_id))
        shared = self._by_key.get((new.hook, new.event_key))
        if shared is None or shared.taken_by or shared.pid != os.getpid():
            shared = self._by_key[new.hook, new.event_key] = _Reservation(self._store.write(self._draw_id))
        return shared

    def _draw_id(self, session: Session) -> int:
        """From the table's own counter, so no writer of any release can get it too. Nobody sees the row."""
        events = self._store.tables.events
        event_id = self._events.add(session, NewEvent("", LAST_INSTANT, "[]", "{}", 0)).id
        session.execute(events.delete().where(events.c.id == event_id))
        return event_id
