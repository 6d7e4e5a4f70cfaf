"""From what a caller asks for to stored events. Everything is checked before anything is written."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from functools import partial
from typing import Any, TypeVar, get_args

from scheduler.domain import lifecycle
from scheduler.domain.arguments import Call, digest, dump_arguments, dump_carried
from scheduler.domain.model import DEFAULT_PRIORITY, Event, IfExists
from scheduler.domain.names import check_name, check_plain_lock_name
from scheduler.domain.policies import EventSpec, check_options
from scheduler.domain.recurrence import Recurrence, parse_recurrence
from scheduler.domain.registry import Function, Registry
from scheduler.domain.settings import Settings, check_priority
from scheduler.domain.times import LAST_INSTANT, Duration, Instant, parse_duration, parse_instant
from scheduler.errors import InvalidInput
from scheduler.scheduling.renames import Renames
from scheduler.store import Store
from scheduler.store.connection.session import Session
from scheduler.store.deferred_writes import new_name
from scheduler.store.events import NewEvent, as_added
from scheduler.store.saves import key_taken

T = TypeVar("T")
# A write as JSON data. It may wait in a database through a deploy, so only add to its forms.
Deferred = Mapping[str, Any]


@dataclass(slots=True)
class Request:
    """An event that lacks only the store's present time."""

    new: NewEvent
    recurrence: Recurrence | None
    at: int | None
    delay: int | None

    def resolve(self, now: int) -> NewEvent:
        if self.at is not None or self.delay is not None:
            due_at: int | None = now + (self.delay or 0) if self.at is None else self.at
        else:
            due_at = now if self.recurrence is None else self.recurrence.first(now)
        if due_at is None or due_at > LAST_INSTANT:
            raise InvalidInput("the event would never be due: its schedule has ended, or lies past the year 9999")
        if self.recurrence is not None:
            return self.new._replace(due_at=due_at, planned_at=now if self.at is None and self.delay is None else None)
        created_at = None if self.new.event_key is None else now
        return self.new._replace(due_at=lifecycle.debounced(due_at, now, self.new.max_delay), created_at=created_at)


class Scheduling:
    def __init__(self, store: Store, settings: Settings, registry: Registry) -> None:
        self._store = store
        self._settings = settings
        self._registry = registry

    def recurrence(
        self, every: Duration | None, crontab: str | None, trigger: object, timezone: str | tzinfo | None
    ) -> Recurrence | None:
        return parse_recurrence(
            every=every,
            crontab=crontab,
            trigger=trigger,
            timezone=timezone,
            default_timezone=self._settings.timezone,
            schedules=self._registry.schedules,
        )

    def request(
        self,
        hook: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        at: Instant | None = None,
        delay: Duration | None = None,
        max_delay: Duration | None = None,
        every: Duration | None = None,
        crontab: str | None = None,
        trigger: object = None,
        timezone: str | tzinfo | None = None,
        key: str | None = None,
        priority: int = DEFAULT_PRIORITY,
        lock_name: str | None = None,
    ) -> Request:
        args, texts = self._registry.dump_arguments(hook, args, kwargs)
        if at is not None and delay is not None:
            raise InvalidInput("at= and delay= were given together: keep one of them")
        recurrence = self.recurrence(every, crontab, trigger, timezone)
        stored_recurrence = None if recurrence is None else recurrence.dumps()
        key = None if key is None else check_name(key, "key")
        lock_name = None if lock_name is None else check_name(lock_name, "lock_name")
        if lock_name is not None and self._settings.plain_lock_names:
            check_plain_lock_name(known.lock_name if (known := self._registry.hooks.get(lock_name)) else lock_name)
        carried = dump_carried(self._registry.surroundings.carried(), texts) if recurrence is None else None
        new = NewEvent(
            hook, 0, *texts, digest(hook, args), stored_recurrence, key, 1, check_priority(priority), lock_name, carried
        )
        if max_delay is not None:
            if key is None or recurrence is not None:
                raise InvalidInput("max_delay= limits how far a one-off is put off: it needs key=, and no recurrence")
            new = new._replace(max_delay=parse_duration(max_delay, "max_delay", allow_zero=True))
        return Request(
            new,
            recurrence,
            None if at is None else parse_instant(at, "at"),
            None if delay is None else parse_duration(delay, "delay", allow_zero=True),
        )

    def schedule(self, hook: str | Function, *, if_exists: IfExists, connection: Any, **what: Any) -> Event:
        request = self.request(self._registry.name_of(hook), **what)
        _check_if_exists(if_exists, [request])

        def add(session: Session) -> Event:
            self._adopt_keys(session, request.new.hook, [request.new])
            now = self._store.now(session) if request.at is None or request.new.event_key is not None else 0
            return self._store.saves.add(session, request.resolve(now), if_exists)

        def defer() -> tuple[Deferred, Event]:
            (new,), then = self._check_before_deferring([request], if_exists)
            write = {"do": "schedule", "event": _dump(new), "if_exists": then}
            if (holder := self._holder(new, then)) is not None:
                return write, holder if then == "keep" else as_added(holder.id, new)
            reservation = self._store.deferred_writes.reserve(new)
            return {**write, "reservation": reservation}, as_added(reservation["id"], new)

        def add_new() -> Event | None:
            self._store.ready()
            insert = partial(self._store.saves.add_new, new=request.new, resolve=request.resolve)
            return self._store.database.write(insert, one_statement=True)

        keyed, known = request.new.event_key is not None, self._registry.hooks.get(request.new.hook)
        shortcut = None if keyed and known is not None and known.formerly else add_new
        return self._write(add, connection, defer, order_matters=keyed, shortcut=shortcut)

    def schedule_many(
        self,
        hook: str | Function,
        events: Iterable[Mapping[str, Any]],
        *,
        if_exists: IfExists,
        connection: Any,
        then: str | Function | Call | None = None,
    ) -> int:
        name, requests = self._registry.name_of(hook), dict[object, Request]()
        summary = None if then is None else self._summary(then)
        for number, what in enumerate(events):
            try:
                if not isinstance(what, Mapping):
                    raise InvalidInput("it must be a dict of schedule's arguments, such as {'args': [1]}")
                check_options(what, EventSpec)
                request = self.request(name, **what)
                if summary is not None and request.recurrence is not None:
                    raise InvalidInput("it recurs, so it would never end, and then= would never follow")
                key = request.new.event_key
                if key in requests and if_exists == "error":
                    raise InvalidInput(f"the key {key!r} is given twice")
            except InvalidInput as error:
                raise InvalidInput(f"events[{number}]: {error}") from None
            if key not in requests or if_exists == "replace":
                requests[number if key is None else key] = request
        _check_if_exists(if_exists, requests.values())

        def add(session: Session) -> int:
            settled = self._resolve(requests.values(), self._store.now(session))
            return self._add_many(session, name, settled, if_exists, summary)

        def defer() -> tuple[Deferred, int]:
            settled, later = self._check_before_deferring(requests.values(), if_exists)
            write = {"do": "schedule_many", "hook": name, "events": list(map(_dump, settled)), "if_exists": later}
            return {**write, "then": summary and _dump(summary)}, len(settled)

        return self._write(add, connection, defer, order_matters=any(isinstance(key, str) for key in requests))

    def _summary(self, then: str | Function | Call) -> NewEvent:
        hook, args, kwargs = (then.function, then.args, then.kwargs) if isinstance(then, Call) else (then, (), None)
        try:
            return self.request(self._registry.name_of(hook), args, kwargs).new
        except InvalidInput as error:
            raise InvalidInput(f"then: {error}") from None

    def cancel(self, hook: str | Function, *, key: str | None, args: Sequence[Any] | None, connection: Any) -> int:
        name = self._registry.name_of(hook)
        key = None if key is None else check_name(key, "key")
        if args is not None:
            dump_arguments(args)
            args = copy.deepcopy(args)  # The write may come after the caller has changed them.

        def defer() -> tuple[Deferred, int]:
            matching = sum(1 for _ in self._store.events.find(name, key=key, args=args))
            return {"do": "cancel", "hook": name, "key": key, "args": args}, matching

        return self._write(lambda session: self._cancel(session, name, key, args), connection, defer)

    def make_deferred(self, writes: Sequence[Deferred]) -> None:
        """Makes, in order and in one commit, those of these writes that have not been made yet."""

        def make(session: Session) -> None:
            for write in writes:
                if self._store.deferred_writes.mark(session, write["name"]):
                    self._make(session, write)
            self._store.deferred_writes.forget_old(session)

        self._store.write(make)

    def _make(self, session: Session, write: Deferred) -> None:
        match write:
            case {"do": "schedule", "event": event, "if_exists": if_exists}:
                new, reservation = NewEvent(**event), write.get("reservation")
                self._adopt_keys(session, new.hook, [new])
                reserved = None if reservation is None else self._store.deferred_writes.take(session, new, reservation)
                self._store.saves.add(session, new, if_exists, reserved)
            case {"do": "schedule_many", "hook": name, "events": events, "if_exists": if_exists, "then": then}:
                summary = then and NewEvent(**then)
                self._add_many(session, name, [NewEvent(**event) for event in events], if_exists, summary)
            case {"do": "cancel", "hook": name, "key": key, "args": args}:
                self._cancel(session, name, key, args)
            case _:
                raise InvalidInput(f"this release of hookcron does not know the write {write.get('do')!r}")

    def _add_many(
        self, session: Session, name: str, events: list[NewEvent], if_exists: IfExists, summary: NewEvent | None
    ) -> int:
        self._adopt_keys(session, name, events)
        if summary is None:
            return self._store.saves.add_many(session, name, events, if_exists)
        return self._store.groups.add(session, name, events, if_exists, summary)

    def _cancel(self, session: Session, name: str, key: str | None, args: Sequence[Any] | None) -> int:
        names = [*(self._registry.hooks[name].formerly if name in self._registry.hooks else ()), name]
        removed = sum(self._store.cancellations.cancel(session, each, key, args) for each in names)
        # Old names first, since events move from them. Newer code may have renamed the hook during a deploy.
        heirs = Renames(self._store).heirs(session, name) - self._registry.hooks.keys()
        return removed + sum(self._store.cancellations.cancel(session, heir, key, args) for heir in heirs)

    def _write(
        self,
        work: Callable[[Session], T],
        connection: Any,
        defer: Callable[[], tuple[Deferred, T]],
        *,
        order_matters: bool = True,
        shortcut: Callable[[], T | None] | None = None,
    ) -> T:
        """Given no connection, it joins the framework's transaction if that is on the store's database.

        If it is elsewhere, ``defer`` gives the write to make once it commits, and what to return meanwhile.
        ``shortcut`` is tried before a transaction of our own, and returns None if it takes one.
        """
        transaction = self._registry.framework_transaction() if connection is None else None
        if transaction is None:
            if order_matters and connection is None:  # It must not overtake a deferred write that has committed.
                self._registry.move_outboxes()
            done = shortcut() if shortcut is not None and connection is None else None
            return self._store.write(work, connection) if done is None else done
        with transaction.lend() as lent:
            if lent is not None and (session := self._store.borrow(lent)) is not None:
                return self._store.write_in(session, work)
        write, answer = defer()
        transaction.defer({**write, "name": new_name()})
        return answer

    def _check_before_deferring(
        self, requests: Iterable[Request], if_exists: IfExists
    ) -> tuple[list[NewEvent], IfExists]:
        """Raises now whatever a deferred write would raise too late, after the caller's commit."""
        now = self._store.read(self._store.now)
        settled = self._resolve(requests, now)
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

    def _resolve(self, requests: Iterable[Request], now: int) -> list[NewEvent]:
        """The names are checked here, and not by ``request``, since only a connection tells the encoding."""
        events = [request.resolve(now) for request in requests]
        for name in {name for new in events for name in (new.hook, new.event_key, new.lock_name) if name}:
            self._store.dialect.encoding.check_name(name)
        return events

    def set_paused(self, hook: str | Function, key: str | None, paused: bool) -> None:
        name, key = self.adopted(hook), None if key is None else check_name(key, "key")
        self._store.write(lambda session: self._store.hooks.set_paused(session, name, key, paused))

    def adopted(self, hook: str | Function) -> str:
        """The hook's name, once what is stored under its old names is its own."""
        name = self._registry.name_of(hook)
        if name in self._registry.hooks:
            Renames(self._store).adopt([self._registry.hooks[name]])
        return name

    def _adopt_keys(self, session: Session, name: str, events: Iterable[NewEvent]) -> None:
        if (hook := self._registry.hooks.get(name)) is not None and hook.formerly:
            keys = [new.event_key for new in events if new.event_key is not None]
            Renames(self._store).adopt_keys(session, hook, keys)


def _dump(new: NewEvent) -> dict[str, Any]:
    return {field: value for field, value in new._asdict().items() if value is not None}


def _check_if_exists(value: object, requests: Iterable[Request]) -> None:
    if value not in get_args(IfExists):
        raise InvalidInput(f'if_exists must be "keep", "replace" or "error", not {value!r}')
    if value != "replace" and any(request.new.max_delay is not None for request in requests):
        raise InvalidInput('max_delay= limits how far a one-off is put off, so it needs if_exists="replace"')
