"""WordPress's cron functions, without their ``wp_`` prefix, over a Scheduler's store."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from scheduler.app import Scheduler, services_of
from scheduler.domain.arguments import dump_arguments
from scheduler.domain.model import Event
from scheduler.domain.names import check_name
from scheduler.domain.recurrence import Interval
from scheduler.domain.registry import Function
from scheduler.domain.times import LAST_INSTANT, SECOND, Instant, parse_instant, to_micros
from scheduler.execution.current_run import CURRENT
from scheduler.store import Store
from scheduler.store.connection.session import Session
from scheduler.system.logs import logger

__all__ = ["WPCron", "WPEvent"]

_DUPLICATE_SECONDS = 600


@dataclass(frozen=True, slots=True)
class WPEvent:
    """An event with WordPress's fields. A one-off has ``schedule`` False and ``interval`` None."""

    hook: str
    timestamp: int
    schedule: str | Literal[False]
    args: list[Any]
    interval: float | None


class _Schedule(TypedDict):
    interval: float
    display: str


@dataclass(frozen=True)
class _SameEvents:
    """WordPress tells events apart by hook, arguments and second. These are the first two, and no retries."""

    store: Store
    hook: str
    args: Sequence[Any]

    def within(self, session: Session, first: int, last: int) -> Iterator[Event]:
        start, end = first * SECOND, (last + 1) * SECOND - 1
        return self.store.events.find(
            self.hook, args=self.args, due_from=start, due_by=end, retries=False, session=session
        )

    def earliest(self, session: Session, first: int, last: int) -> Event | None:
        return next(self.within(session, first, last), None)

    def lock(self, session: Session, second: int) -> list[int]:
        """The ids of those due in this second, which cannot be claimed until the transaction ends."""
        rows = self.store.events.lock(session, [event.id for event in self.within(session, second, second)])
        return [row.id for row in rows if row.due_at // SECOND == second]


class WPCron:
    """It returns False where WordPress does. What WordPress would store and we cannot raises InvalidInput."""

    def __init__(self, cron: Scheduler) -> None:
        self._cron = cron

    def add_action(self, hook: str, callback: Function, priority: int = 10) -> Literal[True]:
        """The callback gets all of the event's arguments."""
        services_of(self._cron).registry.add(check_name(hook, "hook name"), callback, priority, {})
        return True

    def remove_action(self, hook: str, callback: Function, priority: int = 10) -> bool:
        return services_of(self._cron).registry.remove(hook, callback, priority)

    def schedule_event(self, timestamp: Instant, recurrence: str, hook: str, args: Sequence[Any] = ()) -> bool:
        """False for an unknown schedule, or if these arguments are already scheduled for that second."""
        second = _second(timestamp)
        return bool(second and self._interval(recurrence)) and self._add(second, recurrence, hook, args)

    def schedule_single_event(self, timestamp: Instant, hook: str, args: Sequence[Any] = ()) -> bool:
        """False if these arguments are already scheduled within ten minutes of that time."""
        second = _second(timestamp)
        return bool(second) and self._add(second, None, hook, args)

    def reschedule_event(self, timestamp: Instant, recurrence: str, hook: str, args: Sequence[Any] = ()) -> bool:
        """Moves the event to its next time under this schedule. False if there is none, or that time is taken."""
        second = _second(timestamp)
        if not second or (interval := self._interval(recurrence)) is None:
            return False
        store, same = services_of(self._cron).store, self._same_events(hook, args)

        def move(session: Session) -> bool:
            store.hooks.lock(session, same.hook)
            found, now = same.lock(session, second), store.now(session) // SECOND
            due_at = interval.following(min(second, now) * SECOND, now * SECOND)
            if not found or due_at is None:
                return False
            taken = same.earliest(session, due_at // SECOND, due_at // SECOND)
            if taken is not None and taken.id != found[0]:
                return False
            store.events.change(session, found[0], due_at=due_at, recurrence=interval.dumps())
            return True

        return store.write(move)

    def unschedule_event(self, timestamp: Instant, hook: str, args: Sequence[Any] = ()) -> bool:
        second, store, same = _second(timestamp), services_of(self._cron).store, self._same_events(hook, args)
        return bool(
            second
            and store.write(lambda session: store.cancellations.cancel_events(session, same.lock(session, second)))
        )

    def clear_scheduled_hook(self, hook: str, args: Sequence[Any] = ()) -> int:
        """Removes the hook's events that have exactly these arguments, and returns how many."""
        dump_arguments(args)  # To cancel(), None would mean all of them.
        return self._cron.cancel(hook, args=args)

    def unschedule_hook(self, hook: str) -> int:
        """Removes all of the hook's events, and returns how many."""
        return self._cron.cancel(hook)

    def next_scheduled(self, hook: str, args: Sequence[Any] = ()) -> int | Literal[False]:
        event = self.get_scheduled_event(hook, args)
        return event.timestamp if event else False

    def get_scheduled_event(
        self, hook: str, args: Sequence[Any] = (), timestamp: Instant | None = None
    ) -> WPEvent | Literal[False]:
        """The event at that second or, without one, the next."""
        same = self._same_events(hook, args)
        first, last = (_second(timestamp),) * 2 if timestamp else (0, LAST_INSTANT // SECOND)
        event = services_of(self._cron).store.read(lambda session: same.earliest(session, first, last))
        return False if event is None else _as_wordpress(event)

    def get_schedule(self, hook: str, args: Sequence[Any] = ()) -> str | Literal[False]:
        event = self.get_scheduled_event(hook, args)
        return event.schedule if event else False

    def get_schedules(self) -> dict[str, _Schedule]:
        intervals = {
            name: Interval(micros, name) for name, micros in services_of(self._cron).registry.schedules.items()
        }
        return {name: {"interval": each.seconds, "display": each.display} for name, each in intervals.items()}

    def get_ready_cron_jobs(self) -> list[WPEvent]:
        """What is due, oldest first."""
        store = services_of(self._cron).store
        return [_as_wordpress(event) for event in store.events.find(due_by=store.read(store.now), retries=False)]

    def spawn_cron(self) -> bool:
        """Starts a pass in the background. False inside a run, with nothing due, or if one is starting already."""
        if self.doing_cron():
            return False
        services = services_of(self._cron)
        due = next(services.store.events.find(due_by=services.store.read(services.store.now)), None)
        # Even with nothing due: a pass also stores declared schedules and notices crashes.
        return services.dispatcher.trigger(only=services.registry.for_requests) and due is not None

    def doing_cron(self) -> bool:
        """Whether the caller is inside a run."""
        return CURRENT.get() is not None

    def _add(self, second: int, recurrence: str | None, hook: str, args: Sequence[Any]) -> bool:
        services, same = services_of(self._cron), self._same_events(hook, args)
        request = services.requests.one(same.hook, args, at=second, every=recurrence)

        def add(session: Session) -> bool:
            # No index can forbid a time window, so those who check one take turns on the hook's row.
            services.store.hooks.lock(session, same.hook)
            now = services.store.now(session)
            window = _duplicate_window(second, now // SECOND) if recurrence is None else (second, second)
            if same.earliest(session, *window):
                return False
            services.store.saves.add(session, request.resolve(now))
            return True

        return services.store.write(add)

    def _same_events(self, hook: str, args: Sequence[Any]) -> _SameEvents:
        dump_arguments(args)
        services = services_of(self._cron)
        return _SameEvents(services.store, services.scheduling.adopted(check_name(hook, "hook name")), args)

    def _interval(self, name: str) -> Interval | None:
        schedules = services_of(self._cron).registry.schedules
        if isinstance(name, str) and name in schedules:
            return Interval(schedules[name], name)
        logger.warning("the schedule %r is unknown; the schedules are %s", name, ", ".join(sorted(schedules)))
        return None


def _second(timestamp: Instant) -> int:
    """Whole Unix seconds, or 0 for a time that WordPress refuses."""
    if isinstance(timestamp, int | float) and timestamp <= 0:
        return 0
    return parse_instant(timestamp, "timestamp") // SECOND


def _duplicate_window(second: int, now: int) -> tuple[int, int]:
    """Ten minutes either way. Whatever is overdue, the new event included, is about to run and so counts as now."""
    first = 0 if second < now + _DUPLICATE_SECONDS else second - _DUPLICATE_SECONDS
    return first, max(second, now) + _DUPLICATE_SECONDS


def _as_wordpress(event: Event) -> WPEvent:
    timestamp, rule = to_micros(event.due_at) // SECOND, event.recurrence
    if isinstance(rule, Interval):
        return WPEvent(event.hook, timestamp, rule.name or str(rule), event.args, rule.seconds)
    return WPEvent(event.hook, timestamp, False if rule is None else str(rule), event.args, None)
