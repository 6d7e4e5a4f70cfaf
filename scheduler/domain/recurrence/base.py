"""What every recurrence can answer. Instants are microseconds since the Unix epoch."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import NamedTuple

from scheduler.domain.times import LAST_INSTANT, SECOND

# A calendar's occurrences are counted one by one, inside a claim, so the count has to stop somewhere.
MOST_MISSED = 500


class Advance(NamedTuple):
    """What claiming an occurrence does to its event."""

    next_due: int | None
    missed: int
    """How many further occurrences are already due, and collapse into this run."""
    latest: int
    """The last of those, or else the claimed one."""


class Recurrence(ABC):
    """The rule by which an event repeats: immutable, hashable and compared by value."""

    @abstractmethod
    def first(self, now: int) -> int | None:
        """When a new event is due; None if never."""

    @abstractmethod
    def following(self, due: int, after: int) -> int | None:
        """The first occurrence later than both `due` and `after`; None if none is left before 10000."""

    @abstractmethod
    def advance(self, due: int, now: int) -> Advance:
        """Move on from the occurrence at `due`, claimed at `now`."""

    def rewound(self, due: int, now: int) -> int:
        """The first occurrence after `now`, for an event whose next time is far ahead, at `due`."""
        return self.following(now, now) or due

    @abstractmethod
    def dumps(self) -> str:
        """The stored form, which every later version must be able to load."""

    def identity(self) -> str:
        """Equal for two declarations of one schedule, whichever boot made them. It cannot be loaded."""
        return self.dumps()

    @abstractmethod
    def describe(self) -> str:
        """The rule in words."""


class Calendar(Recurrence):
    """A rule that fixes its occurrences by itself, wherever the event started."""

    @abstractmethod
    def _candidates(self, after: int) -> Iterator[int]:
        """Occurrences in order, starting no later than the first one past `after`."""

    def _occurrences(self, after: int) -> Iterator[int]:
        try:
            for candidate in self._candidates(after):
                if candidate > LAST_INSTANT:
                    return
                # Around a clock change a candidate can repeat, or lie in the past.
                if candidate > after:
                    after = candidate
                    yield candidate
        except OverflowError:
            return  # datetime ends with the year 9999

    def first(self, now: int) -> int | None:
        return self.following(now, now)

    def following(self, due: int, after: int) -> int | None:
        return next(self._occurrences(max(due, after)), None)

    def advance(self, due: int, now: int) -> Advance:
        missed, latest = 0, due
        for latest in takewhile(lambda instant: instant <= now, self._occurrences(due)):
            missed += 1
            if missed == MOST_MISSED:
                latest = self._latest(latest, now)
                break
        return Advance(self.following(due, now), missed, latest)

    def _latest(self, known: int, now: int) -> int:
        """Bisect for the last occurrence up to `now`. Occurrences are a second or more apart."""
        bound = now
        while bound - known >= SECOND:
            middle = (known + bound) // 2
            found = self.following(middle, middle)
            if found is not None and found <= now:
                known = found
            else:
                bound = middle
        return known


def canonical(fields: Mapping[str, object]) -> str:
    """Compact JSON that depends on the values alone. Fields that are None are left out."""
    present = {key: value for key, value in fields.items() if value is not None}
    return json.dumps(present, sort_keys=True, separators=(",", ":"))
