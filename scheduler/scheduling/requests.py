"""From what a caller asks for to events that can be stored. Everything is checked here, before anything is written."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from typing import Any, get_args

from scheduler.domain import lifecycle
from scheduler.domain.arguments import Call, digest, dump_carried
from scheduler.domain.model import DEFAULT_PRIORITY, IfExists
from scheduler.domain.names import check_name, check_plain_lock_name
from scheduler.domain.policies import EventSpec, check_options
from scheduler.domain.recurrence import Recurrence, parse_recurrence
from scheduler.domain.registry import Function, Registry
from scheduler.domain.settings import Settings, check_priority
from scheduler.domain.times import LAST_INSTANT, Duration, Instant, parse_duration, parse_instant
from scheduler.errors import InvalidInput
from scheduler.store.events import NewEvent

_IF_EXISTS = get_args(IfExists)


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


class Requests:
    def __init__(self, settings: Settings, registry: Registry) -> None:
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

    def one(
        self,
        hook: str | Function | Call,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        if_exists: IfExists = "keep",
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
        _check_if_exists(if_exists)
        if isinstance(hook, Call):
            if args or kwargs:
                raise InvalidInput("call(...) holds the arguments, so leave args and kwargs out")
            args, kwargs, hook = hook.args, hook.kwargs, hook.function
        hook = self._registry.name_of(hook)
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
            if if_exists != "replace":
                raise InvalidInput('max_delay= limits how far a one-off is put off, so it needs if_exists="replace"')
            new = new._replace(max_delay=parse_duration(max_delay, "max_delay", allow_zero=True))
        return Request(
            new,
            recurrence,
            None if at is None else parse_instant(at, "at"),
            None if delay is None else parse_duration(delay, "delay", allow_zero=True),
        )

    def many(self, hook: str, events: Iterable[Any], if_exists: IfExists, *, one_offs_only: bool) -> list[Request]:
        """One for each key: the last with ``replace``, and otherwise the first."""
        requests: dict[object, Request] = {}
        _check_if_exists(if_exists)
        for number, what in enumerate(events):
            try:
                if not isinstance(what, Mapping):
                    raise InvalidInput("it must be a dict of schedule's arguments, such as {'args': [1]}")
                check_options(what, EventSpec)
                request = self.one(hook, if_exists=if_exists, **what)
                if one_offs_only and request.recurrence is not None:
                    raise InvalidInput("it recurs, so it would never end, and then= would never follow")
                key = request.new.event_key
                if key in requests and if_exists == "error":
                    raise InvalidInput(f"the key {key!r} is given twice")
            except InvalidInput as error:
                raise InvalidInput(f"events[{number}]: {error}") from None
            if key not in requests or if_exists == "replace":
                requests[number if key is None else key] = request
        return list(requests.values())

    def summary(self, then: str | Function | Call) -> NewEvent:
        """The event that follows a group."""
        try:
            return self.one(then).new
        except InvalidInput as error:
            raise InvalidInput(f"then: {error}") from None


def _check_if_exists(value: object) -> None:
    if value not in _IF_EXISTS:
        raise InvalidInput(f'if_exists must be "keep", "replace" or "error", not {value!r}')
