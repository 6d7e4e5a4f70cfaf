"""The three writes that callers ask for: each made in a given transaction, or deferred.

A deferred write waits, as JSON data, for a transaction on another database. It may wait through a deploy, so only add
to its forms. Each has a name that begins with its time. The commit that makes it leaves a mark under that name, since
the event itself is no record: a claim deletes it.
"""

import os
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from scheduler.domain.model import Event, IfExists
from scheduler.domain.registry import Registry
from scheduler.domain.times import LAST_INSTANT
from scheduler.errors import InvalidInput
from scheduler.scheduling.renames import Renames
from scheduler.scheduling.requests import Request
from scheduler.store import Store
from scheduler.store.connection.session import Session
from scheduler.store.events import NewEvent, as_added
from scheduler.store.saves import key_taken

Deferred = Mapping[str, Any]

_MADE = "deferred_write"
_KEEP_MARKS_SECONDS = 7 * 24 * 3600  # Since the write was last offered.


class _Reservation(dict[str, Any]):
    """An ``id`` and a ``name``, as JSON data. Writes with one key share it, and the first that is made takes the id."""


class Writes:
    def __init__(self, store: Store, registry: Registry) -> None:
        self._store = store
        self._registry = registry
        self._renames = Renames(store)
        self._reservations: WeakValueDictionary[tuple[int, str, str | None], _Reservation] = WeakValueDictionary()

    def add(self, session: Session, new: NewEvent, if_exists: IfExists, reserved: int | None = None) -> Event:
        self._renames.adopt_keys(session, self._registry.hooks.get(new.hook), [new])
        return self._store.saves.add(session, new, if_exists, reserved)

    def add_many(
        self, session: Session, name: str, events: list[NewEvent], if_exists: IfExists, summary: NewEvent | None
    ) -> int:
        self._renames.adopt_keys(session, self._registry.hooks.get(name), events)
        if summary is None:
            return self._store.saves.add_many(session, name, events, if_exists)
        return self._store.groups.add(session, name, events, if_exists, summary)

    def cancel(self, session: Session, name: str, key: str | None, args: Sequence[Any] | None) -> int:
        names = [*(self._registry.hooks[name].formerly if name in self._registry.hooks else ()), name]
        removed = sum(self._store.cancellations.cancel(session, each, key, args) for each in names)
        # Old names first, since events move from them. Newer code may have renamed the hook during a deploy.
        heirs = self._renames.heirs(session, name) - self._registry.hooks.keys()
        return removed + sum(self._store.cancellations.cancel(session, heir, key, args) for heir in heirs)

    def resolve(self, session: Session, requests: Iterable[Request]) -> list[NewEvent]:
        """The names are checked here, and not with the rest, since only a connection tells the encoding."""
        now = self._store.now(session)
        events = [request.resolve(now) for request in requests]
        for name in {name for new in events for name in (new.hook, new.event_key, new.lock_name) if name}:
            self._store.dialect.encoding.check_name(name)
        return events

    # Each of these three returns the write, and what to tell the caller meanwhile.

    def defer_add(self, request: Request, if_exists: IfExists) -> tuple[Deferred, Event]:
        (new,), later = self._check_in_advance([request], if_exists)
        write = _describe("schedule", event=_dump(new), if_exists=later)
        if (holder := self._holder(new, later)) is not None:
            return write, holder if later == "keep" else as_added(holder.id, new)
        reservation = self._reserve(new)
        return {**write, "reservation": reservation}, as_added(reservation["id"], new)

    def defer_add_many(
        self, name: str, requests: list[Request], if_exists: IfExists, summary: NewEvent | None
    ) -> tuple[Deferred, int]:
        settled, later = self._check_in_advance(requests, if_exists)
        events, then = list(map(_dump, settled)), summary and _dump(summary)
        return _describe("schedule_many", hook=name, events=events, if_exists=later, then=then), len(events)

    def defer_cancel(self, name: str, key: str | None, args: Sequence[Any] | None) -> tuple[Deferred, int]:
        matching = sum(1 for _ in self._store.events.find(name, key=key, args=args))
        return _describe("cancel", hook=name, key=key, args=args), matching

    def make_deferred(self, writes: Sequence[Deferred]) -> None:
        """Makes, in order and in one commit, those of these writes that have not been made yet."""

        def make(session: Session) -> None:
            for write in writes:
                if self._mark(session, write["name"]):
                    self._make(session, write)
            before = int(time.time()) - _KEEP_MARKS_SECONDS
            self._store.shared_values.forget(session, _MADE, before, names_below=f"{before:011}")

        self._store.write(make)

    def _make(self, session: Session, write: Deferred) -> None:
        match write:
            case {"do": "schedule", "event": event, "if_exists": if_exists}:
                new, reservation = NewEvent(**event), write.get("reservation")
                self.add(session, new, if_exists, reservation and self._take(session, new, reservation))
            case {"do": "schedule_many", "hook": name, "events": events, "if_exists": if_exists, "then": then}:
                summary = then and NewEvent(**then)
                self.add_many(session, name, [NewEvent(**event) for event in events], if_exists, summary)
            case {"do": "cancel", "hook": name, "key": key, "args": args}:
                self.cancel(session, name, key, args)
            case _:
                raise InvalidInput(f"this release of hookcron does not know the write {write.get('do')!r}")

    def _mark(self, session: Session, name: str) -> bool:
        """True the first time. Whoever else has this name waits for the commit, which keeps the writes in order."""
        is_new = not self._store.shared_values.lock(session, _MADE, name)
        self._store.shared_values.set(session, _MADE, name, int(time.time()))
        return is_new

    def _check_in_advance(self, requests: list[Request], if_exists: IfExists) -> tuple[list[NewEvent], IfExists]:
        """Raises now whatever a deferred write would raise too late, after the caller's commit."""
        settled = self._store.read(partial(self.resolve, requests=requests))
        if if_exists != "error":
            return settled, if_exists
        for new in settled:
            if new.event_key and self._holder(new, if_exists) is not None:
                raise key_taken(new.hook, new.event_key)
        return settled, "keep"

    def _holder(self, new: NewEvent, if_exists: IfExists) -> Event | None:
        """The event that ``Saves.add`` would keep or edit. A waiting attempt stands in for a one-off alone."""
        if new.event_key is None:
            return None
        find = partial(self._store.events.find, new.hook, key=new.event_key)
        own = next(find(retries=False), None)
        return own or (next(find(), None) if new.recurrence is None and if_exists != "replace" else None)

    def _reserve(self, new: NewEvent) -> _Reservation:
        """An id that the caller can give out before the event is stored.

        It comes from the table's own counter, so no writer of any release can get it too. Nobody sees the row.
        """

        def draw_id(session: Session) -> int:
            event_id = self._store.saves.add(session, NewEvent("", LAST_INSTANT, "[]", "{}", 0)).id
            self._store.events.delete(session, [event_id])
            return event_id

        if (reservation := self._reservations.get(_place(new))) is None:
            reservation = _Reservation(id=self._store.write(draw_id), name=_new_name())
            if new.event_key is not None:
                self._reservations[_place(new)] = reservation
        return reservation

    def _take(self, session: Session, new: NewEvent, reservation: _Reservation) -> int | None:
        """The reserved id, unless another write has it, or a store that was restored has given it out again."""
        self._reservations.pop(_place(new), None)
        if new.event_key is not None and not self._mark(session, reservation["name"]):
            return None
        return None if self._store.events.lock(session, [reservation["id"]]) else int(reservation["id"])


def _describe(do: str, **details: Any) -> Deferred:
    return {"do": do, **details, "name": _new_name()}


def _new_name() -> str:
    return f"{int(time.time()):011} {secrets.token_hex(12)}"


def _place(new: NewEvent) -> tuple[int, str, str | None]:
    return os.getpid(), new.hook, new.event_key


def _dump(new: NewEvent) -> dict[str, Any]:
    return {field: value for field, value in new._asdict().items() if value is not None}
