"""From what a caller asks for to stored events. Everything is checked before anything is written."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from typing import Any, TypeVar, get_args

from scheduler.domain.arguments import digest, dump_arguments
from scheduler.domain.model import DEFAULT_PRIORITY, Event, IfExists
from scheduler.domain.names import check_name, check_plain_lock_name
from scheduler.domain.recurrence import Recurrence, parse_recurrence
from scheduler.domain.registry import Function, Registry
from scheduler.domain.settings import Settings, check_priority
from scheduler.domain.times import LAST_INSTANT, Duration, Instant, parse_duration, parse_instant
from scheduler.errors import InvalidInput
from scheduler.store import Store
from scheduler.store.connection.session import Session
from scheduler.store.events import NewEvent, key_taken
from scheduler.store.failures import Failures

T = TypeVar("T")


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
        return self.new._replace(due_at=due_at)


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
        every: Duration | None = None,
        crontab: str | None = None,
        trigger: object = None,
        timezone: str | tzinfo | None = None,
        key: str | None = None,
        priority: int = DEFAULT_PRIORITY,
        lock_name: str | None = None,
    ) -> Request:
        texts = dump_arguments(args, kwargs)
        if (known := self._registry.hooks.get(hook)) is not None:
            known.check_arguments(args, kwargs or {})
        if at is not None and delay is not None:
            raise InvalidInput("at= and delay= were given together: keep one of them")
        recurrence = self.recurrence(every, crontab, trigger, timezone)
        stored_recurrence = None if recurrence is None else recurrence.dumps()
        key = None if key is None else check_name(key, "key")
        lock_name = None if lock_name is None else check_name(lock_name, "lock_name")
        if lock_name is not None and self._settings.plain_lock_names:
            check_plain_lock_name(known.lock_name if (known := self._registry.hooks.get(lock_name)) else lock_name)
        return Request(
            NewEvent(
                hook, 0, *texts, digest(hook, args), stored_recurrence, key, 1, check_priority(priority), lock_name
            ),
            recurrence,
            None if at is None else parse_instant(at, "at"),
            None if delay is None else parse_duration(delay, "delay", allow_zero=True),
        )

    def schedule(self, hook: str | Function, *, if_exists: IfExists, connection: Any, **what: Any) -> Event:
        request = self.request(self._registry.name_of(hook), **what)
        _check_if_exists(if_exists)

        def add(session: Session) -> Event:
            now = self._store.now(session) if request.at is None else 0
            return self._store.events.add(session, request.resolve(now), if_exists)

        def defer() -> tuple[Callable[[Session], object], Event]:
            (new,), then = self._check_before_deferring([request], if_exists)
            return self._store.reserved_ids.plan_add(new, then)

        return self._write(add, connection, defer)

    def schedule_many(
        self, hook: str | Function, events: Iterable[Mapping[str, Any]], *, if_exists: IfExists, connection: Any
    ) -> int:
        name, requests = self._registry.name_of(hook), dict[object, Request]()
        _check_if_exists(if_exists)
        for number, what in enumerate(events):
            try:
                if not isinstance(what, Mapping) or not what.keys() <= _FIELDS:
                    raise InvalidInput(f"it must be a dict with some of the keys {', '.join(sorted(_FIELDS))}")
                request = self.request(name, **what)
                key = request.new.event_key
                if key in requests and if_exists == "error":
                    raise InvalidInput(f"the key {key!r} is given twice")
            except InvalidInput as error:
                raise InvalidInput(f"events[{number}]: {error}") from None
            if key not in requests or if_exists == "replace":
                requests[number if key is None else key] = request

        def add(session: Session) -> int:
            now = self._store.now(session)
            return self._store.events.add_many(session, name, self._resolve(requests.values(), now), if_exists)

        def defer() -> tuple[Callable[[Session], object], int]:
            settled, then = self._check_before_deferring(requests.values(), if_exists)
            return lambda session: self._store.events.add_many(session, name, settled, then), len(settled)

        return self._write(add, connection, defer)

    def cancel(self, hook: str | Function, *, key: str | None, args: Sequence[Any] | None, connection: Any) -> int:
        name = self._registry.name_of(hook)
        key = None if key is None else check_name(key, "key")
        if args is not None:
            dump_arguments(args)
            args = copy.deepcopy(args)  # The write may come after the caller has changed them.

        def remove(session: Session) -> int:
            return self._store.cancellations.cancel(session, name, key, args)

        return self._write(
            remove, connection, lambda: (remove, sum(1 for _ in self._store.events.find(name, key=key, args=args)))
        )

    def _write(
        self, work: Callable[[Session], T], connection: Any, defer: Callable[[], tuple[Callable[[Session], object], T]]
    ) -> T:
        """Given no connection, it joins the framework's transaction if that is on the store's database.

        If it is elsewhere, ``defer`` gives the write to make once it commits, and what to return meanwhile.
        """
        transaction = self._registry.framework_transaction() if connection is None else None
        if transaction is None:
            return self._store.write(work, connection)
        with transaction.lend() as lent:
            if lent is not None and (session := self._store.borrow(lent)) is not None:
                return self._store.write_in(session, work)
        later, answer = defer()
        transaction.on_commit(lambda: self._store.write(later))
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
            if new.event_key is not None and any(self._store.events.find(new.hook, key=new.event_key)):
                raise key_taken(new.hook, new.event_key)
        return settled, "keep"

    def _resolve(self, requests: Iterable[Request], now: int) -> list[NewEvent]:
        """The names are checked here, and not by ``request``, since only a connection tells the encoding."""
        events = [request.resolve(now) for request in requests]
        for name in {name for new in events for name in (new.hook, new.event_key, new.lock_name) if name}:
            self._store.dialect.encoding.check_name(name)
        return events

    def retry(self, run_id: int) -> Event:
        """Queues a run's arguments again, as a one-off that is due now."""
        run = self._store.runs.get(run_id) if type(run_id) is int and 0 < run_id < 2**63 else None
        if run is None:
            raise InvalidInput(f"there is no run {run_id!r}")
        if run.finished_at is None:
            raise InvalidInput(f"run {run_id} has not ended")
        # The key makes asking twice harmless.
        key = f"retry of run {run_id}"
        request = self.request(run.hook, run.args, run.kwargs, key=key, priority=run.priority, lock_name=run.lock_name)
        request.new = request.new._replace(attempt=run.attempt + 1)

        def queue(session: Session) -> Event:
            Failures(self._store).resolve(session, [run_id], "retried")
            return self._store.events.add(session, request.resolve(self._store.now(session)))

        return self._store.write(queue)


_FIELDS = frozenset(
    {"args", "kwargs", "at", "delay", "every", "crontab", "trigger", "timezone", "key", "priority", "lock_name"}
)


def _check_if_exists(value: object) -> None:
    if value not in get_args(IfExists):
        raise InvalidInput(f'if_exists must be "keep", "replace" or "error", not {value!r}')
