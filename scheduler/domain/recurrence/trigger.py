"""`trigger=`: APScheduler's triggers, kept as their constructors' arguments.

Only the cron kind needs APScheduler once stored. The others are plain arithmetic, done here because
APScheduler's rounds through floats, walks from the start date at every call, or never returns near 9999.
"""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import UTC, date, datetime, time, timedelta
from functools import cached_property
from itertools import count
from typing import Any, ClassVar, Self

from scheduler.domain.recurrence.base import Advance, Calendar, canonical
from scheduler.domain.recurrence.interval import Interval
from scheduler.domain.times import (
    LAST_INSTANT,
    SECOND,
    parse_duration,
    parse_instant,
    parse_timezone,
    refusal,
    to_datetime,
    to_micros,
)
from scheduler.errors import InvalidInput


class Trigger(Calendar):
    """A stored APScheduler trigger. Each kind is a frozen dataclass, whose fields are the stored format."""

    kind: ClassVar[str]

    @staticmethod
    def of(trigger: Any) -> "Trigger":
        """Capture an APScheduler trigger, or refuse it by name."""
        name = type(trigger).__name__
        kind = _KINDS_BY_CLASS.get(f"{type(trigger).__module__}.{name}")
        if kind is None:
            raise refusal(
                "trigger",
                trigger,
                f"cannot be stored, as its class is {name}: give an instance of APScheduler's own "
                "CronTrigger, IntervalTrigger, DateTrigger or CalendarIntervalTrigger, one for each event",
            )
        if getattr(trigger, "jitter", None):
            raise refusal("trigger", trigger, "has jitter, which hosts cannot agree on: remove jitter=")
        try:
            captured = kind._capture(trigger)
        except (ValueError, OverflowError) as error:
            raise refusal("trigger", trigger, f"cannot be stored: {error}") from None
        if captured.first(0) is None:
            raise refusal("trigger", trigger, "can never fire: check its fields, start_date and end_date")
        return captured

    @classmethod
    @abstractmethod
    def _capture(cls, trigger: Any) -> Self: ...

    def _incidental(self) -> tuple[str, ...]:
        """The fields that came from the clock at boot, and not from the declaration."""
        return ()

    def _fields(self: Any) -> dict[str, object]:
        return {"kind": self.kind, **asdict(self)}

    def dumps(self) -> str:
        return canonical(self._fields())

    def identity(self) -> str:
        return canonical(self._fields() | dict.fromkeys(self._incidental()))


@dataclass(frozen=True)
class _Cron(Trigger):
    kind = "cron-trigger"
    year: str
    month: str
    day: str
    week: str
    day_of_week: str
    hour: str
    minute: str
    second: str
    timezone: str
    start_date: str | None = None
    end_date: str | None = None

    def __post_init__(self) -> None:
        self._original  # noqa: B018 - building it checks the fields

    @classmethod
    def _capture(cls, trigger: Any) -> Self:
        return cls(
            **{field.name: str(field) for field in trigger.fields},
            timezone=parse_timezone(trigger.timezone).key,
            start_date=trigger.start_date and _write(trigger.start_date),
            end_date=trigger.end_date and _write(trigger.end_date),
        )

    @cached_property
    def _original(self) -> Any:
        try:
            from apscheduler.triggers.cron import CronTrigger
        except ModuleNotFoundError:
            raise InvalidInput("a CronTrigger needs APScheduler: install hookcron[apscheduler]") from None

        return CronTrigger(**asdict(self) | {"timezone": parse_timezone(self.timezone)})

    def _candidates(self, after: int) -> Iterator[int]:
        # APScheduler raises ValueError when its search reaches the year 10000, and on Windows OSError at 3001.
        with suppress(ValueError, OSError):
            while found := self._original.get_next_fire_time(None, to_datetime(after + 1)):
                yield to_micros(found)
                # Inside a repeated hour some releases answer with a past time: move on regardless.
                after = max(to_micros(found), after + SECOND)

    def _rule(self) -> str:
        fields = [f"{field.name}={field}" for field in self._original.fields if str(field) != "*"]
        return " ".join(fields) or "second=*"

    def describe(self) -> str:
        return f"When {self._rule()} ({self.timezone}){_span(self.start_date, self.end_date)}"

    def __str__(self) -> str:
        return f"{self._rule()} ({self.timezone})"


@dataclass(frozen=True)
class _Interval(Trigger):
    kind = "interval-trigger"
    micros: int
    start_date: str
    end_date: str | None = None

    def __post_init__(self) -> None:
        self.first(0)  # reads, and so checks, every field

    @classmethod
    def _capture(cls, trigger: Any) -> Self:
        end = trigger.end_date and _write(trigger.end_date)
        return cls(parse_duration(trigger.interval, "interval"), _write(trigger.start_date), end)

    def _incidental(self) -> tuple[str, ...]:
        return ("start_date",) if _from_a_clock(self.start_date) else ()

    def _candidates(self, after: int) -> Iterator[int]:
        start, grid = _read(self.start_date), Interval(self.micros)
        yield from range(grid.advance(start, after).latest, self._end() + 1, self.micros)

    def _end(self) -> int:
        return LAST_INSTANT if self.end_date is None else _read(self.end_date)

    def advance(self, due: int, now: int) -> Advance:
        upcoming, until = self.following(due, due), min(now, self._end())
        if upcoming is None or upcoming > until:
            return Advance(upcoming, 0, due)
        _, missed, latest = Interval(self.micros).advance(upcoming, until)
        return Advance(self.following(due, now), missed + 1, latest)

    def describe(self) -> str:
        return Interval(self.micros).describe() + _span(self.start_date, self.end_date)

    def __str__(self) -> str:
        return str(Interval(self.micros))


@dataclass(frozen=True)
class _Date(Trigger):
    kind = "date-trigger"
    run_date: str

    def __post_init__(self) -> None:
        parse_instant(datetime.fromisoformat(self.run_date), "run_date")

    @classmethod
    def _capture(cls, trigger: Any) -> Self:
        return cls(_write(trigger.run_date))

    def _incidental(self) -> tuple[str, ...]:
        return ("run_date",) if _from_a_clock(self.run_date) else ()

    def first(self, now: int) -> int | None:
        return _read(self.run_date)

    def _candidates(self, after: int) -> Iterator[int]:
        yield _read(self.run_date)

    def describe(self) -> str:
        return f"Once at {self.run_date}"

    def __str__(self) -> str:
        return f"once at {self.run_date}"


@dataclass(frozen=True)
class _CalendarInterval(Trigger):
    kind = "calendar-interval-trigger"
    years: int
    months: int
    weeks: int
    days: int
    hour: int
    minute: int
    second: int
    timezone: str
    start_date: str
    end_date: str | None = None
    start_defaulted: bool = False

    def __post_init__(self) -> None:
        steps = (self.years, self.months, self.weeks, self.days)
        if not all(type(step) is int and step >= 0 for step in steps) or not any(steps):
            raise InvalidInput("years, months, weeks and days must be ints, none negative and one positive")
        self.first(0)  # reads, and so checks, the other fields

    @classmethod
    def _capture(cls, trigger: Any) -> Self:
        state = trigger.__getstate__()
        zone = parse_timezone(trigger.timezone)
        start, end = (day and f"{day:%F}" for day in (trigger.start_date, trigger.end_date))
        # APScheduler keeps no sign that it chose today, so any start of today counts, allowing for a boot
        # across midnight. One that was written out looks changed once, tomorrow, and keeps its grid.
        now = datetime.now(zone)
        defaulted = start in (f"{now:%F}", f"{now - timedelta(minutes=5):%F}")
        years, months, weeks, days = state["interval"]
        hour, minute, second = state["time"]
        return cls(years, months, weeks, days, hour, minute, second, zone.key, start, end, defaulted)

    def _incidental(self) -> tuple[str, ...]:
        return ("start_defaulted", "start_date") if self.start_defaulted else ("start_defaulted",)

    def _candidates(self, after: int) -> Iterator[int]:
        clock = time(self.hour, self.minute, self.second, tzinfo=parse_timezone(self.timezone))
        day: date | None = date.fromisoformat(self.start_date)
        last = date.max if self.end_date is None else date.fromisoformat(self.end_date)
        # No zone is a day from UTC, so earlier dates need not be looked at.
        earliest = to_datetime(after).date() - timedelta(days=1)
        if day and day < earliest and not (self.years or self.months):
            step = timedelta(weeks=self.weeks, days=self.days)
            day += (earliest - day) // step * step
        while day and day <= last:
            if day >= earliest:
                moment = datetime.combine(day, clock)
                if moment.astimezone(UTC).astimezone(clock.tzinfo).time() == moment.time():
                    yield to_micros(moment)  # unless a clock change skipped this time
            day = self._next_day(day)

    def _next_day(self, day: date) -> date | None:
        step = self.years * 12 + self.months
        months = count(day.year * 12 + day.month - 1 + step, step)
        while (month := next(months)) // 12 <= date.max.year:
            with suppress(ValueError):  # a month without this day is passed over
                return date(month // 12, month % 12 + 1, day.day) + timedelta(self.weeks * 7 + self.days)
        return None

    def describe(self) -> str:
        return f"Every {self}{_span(self.start_date, self.end_date)}"

    def __str__(self) -> str:
        steps = {"year": self.years, "month": self.months, "week": self.weeks, "day": self.days}
        length = " ".join(f"{n} {unit}{'s' * (n != 1)}" for unit, n in steps.items() if n)
        return f"{length} at {time(self.hour, self.minute, self.second)} ({self.timezone})"


# By exact class, since a subclass may behave in ways that its arguments do not tell.
_KINDS_BY_CLASS: dict[str, type[Trigger]] = {
    "apscheduler.triggers.cron.CronTrigger": _Cron,
    "apscheduler.triggers.interval.IntervalTrigger": _Interval,
    "apscheduler.triggers.date.DateTrigger": _Date,
    "apscheduler.triggers.calendarinterval.CalendarIntervalTrigger": _CalendarInterval,
}
TRIGGER_KINDS = {kind.kind: kind for kind in _KINDS_BY_CLASS.values()}


def _write(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat()


def _read(text: str) -> int:
    return to_micros(datetime.fromisoformat(text))


def _from_a_clock(text: str) -> bool:
    """People write whole seconds; APScheduler's default and `datetime.now()` carry a fraction."""
    return _read(text) % SECOND != 0


def _span(start: str | None, end: str | None) -> str:
    return (f", from {start}" if start else "") + (f", until {end}" if end else "")
