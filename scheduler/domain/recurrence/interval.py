"""`every=`: a fixed length of elapsed time, on a grid through the event's due time."""

from dataclasses import dataclass

from scheduler.domain.recurrence.base import Advance, Recurrence, canonical
from scheduler.domain.times import (
    DAY,
    HOUR,
    LAST_INSTANT,
    LONGEST_DURATION,
    SECOND,
    describe_duration,
    refusal,
    spell_duration,
)

BUILT_IN_SCHEDULES: dict[str, int] = {"hourly": HOUR, "twicedaily": 12 * HOUR, "daily": DAY, "weekly": 7 * DAY}
_DISPLAYS = {"hourly": "Once Hourly", "twicedaily": "Twice Daily", "daily": "Once Daily", "weekly": "Once Weekly"}


@dataclass(frozen=True)
class Interval(Recurrence):
    """Every `micros` microseconds. `name` is the schedule name that it came from, if any."""

    micros: int
    name: str | None = None

    def __post_init__(self) -> None:
        if type(self.micros) is not int or not 0 < self.micros <= LONGEST_DURATION:
            raise refusal("micros", self.micros, "is no interval: give a positive int, up to 100 years")
        if not isinstance(self.name, str | None):
            raise refusal("name", self.name, "is no schedule name: give text")

    @property
    def seconds(self) -> float:
        """The length, as an int when it is whole."""
        return self.micros / SECOND if self.micros % SECOND else self.micros // SECOND

    @property
    def display(self) -> str:
        """As WordPress labels a schedule."""
        return _DISPLAYS.get(self.name or "") or self.describe()

    def first(self, now: int) -> int | None:
        return now

    def following(self, due: int, after: int) -> int | None:
        return self.advance(due, after).next_due

    def advance(self, due: int, now: int) -> Advance:
        missed = max(0, now - due) // self.micros
        latest = due + missed * self.micros
        next_due = latest + self.micros
        return Advance(next_due if next_due <= LAST_INSTANT else None, missed, latest)

    def rewound(self, due: int, now: int) -> int:
        return now + ((due - now) % self.micros or self.micros)

    def dumps(self) -> str:
        return canonical({"kind": "interval", "micros": self.micros, "name": self.name})

    def identity(self) -> str:
        return Interval(self.micros).dumps()

    def describe(self) -> str:
        return f"Every {spell_duration(self.micros)}"

    def __str__(self) -> str:
        return describe_duration(self.micros)
