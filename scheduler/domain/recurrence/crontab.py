"""`crontab=`: five fields or a macro, read as Debian's cron reads them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, tzinfo
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

from scheduler.domain.recurrence.base import Calendar, canonical
from scheduler.domain.times import SECOND, parse_timezone, refusal, to_datetime, to_micros
from scheduler.errors import InvalidInput

if TYPE_CHECKING:
    from cronsim import CronSim

_MACROS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FIELDS = {
    "minute": "0-59",
    "hour": "0-23",
    "day-of-month": "1-31",
    "month": "1-12 or jan-dec",
    "day-of-week": "0-7 or sun-sat (0 and 7 are Sunday)",
}
_LONGEST_EXPRESSION = 500
# Where the search for any match starts: fixed, so that what was accepted once always loads.
_YEAR_2025 = 1_735_689_600 * SECOND


class NeverFires(InvalidInput):
    """Each field is sound, but no date has them all."""


@dataclass(frozen=True, init=False)
class Crontab(Calendar):
    """The times at which the wall clock in `timezone` matches `expression`."""

    expression: str
    timezone: ZoneInfo

    def __init__(self, expression: str, timezone: str | tzinfo) -> None:
        object.__setattr__(self, "expression", _clean(expression))
        object.__setattr__(self, "timezone", parse_timezone(timezone))
        from cronsim import CronSimError

        try:
            fires = self.first(_YEAR_2025) is not None
        except CronSimError:
            _check_fields(expression)
            fires = False
        if not fires:
            raise NeverFires(*refusal("crontab", expression, "can never fire: choose a day and a time that exist").args)

    @property
    def fields(self) -> str:
        """The five fields, also of a macro."""
        return _MACROS.get(self.expression, self.expression)

    def _simulate(self, after: int) -> "CronSim":
        from cronsim import CronSim

        # cronsim skips its work for clock changes only when given this very object.
        zone = UTC if self.timezone.key == "UTC" else self.timezone
        return CronSim(self.fields, to_datetime(after).astimezone(zone))

    def _candidates(self, after: int) -> Iterator[int]:
        return map(to_micros, self._simulate(after))

    def dumps(self) -> str:
        return canonical({"kind": "crontab", "expression": self.expression, "timezone": self.timezone.key})

    def describe(self) -> str:
        return f"{self._simulate(_YEAR_2025).explain()} ({self.timezone.key})"

    def __str__(self) -> str:
        return f"{self.expression} ({self.timezone.key})"


def _clean(expression: object) -> str:
    """The expression in lower case with single spaces, if it is a macro or has five fields."""
    if not isinstance(expression, str):
        raise refusal("crontab", expression, "is not text: give five fields, as in '0 7 * * mon-fri'")
    if len(expression) > _LONGEST_EXPRESSION:
        raise refusal("crontab", expression, f"is too long: give at most {_LONGEST_EXPRESSION} characters")
    fields = expression.lower().split()
    text = " ".join(fields)
    if text == "@reboot":
        raise refusal("crontab", expression, "names no time: call schedule() when your program starts")
    if text.startswith("@"):
        if text not in _MACROS:
            raise refusal("crontab", expression, f"is an unknown macro: use one of {', '.join(_MACROS)}")
    elif len(fields) != len(_FIELDS):
        fix = f"give five ({', '.join(_FIELDS)})"
        if len(fields) > len(_FIELDS):
            fix += ", with no command or year; for seconds use every="
        raise refusal("crontab", expression, f"has {len(fields)} field{'s' * (len(fields) != 1)}: {fix}")
    return _sunday_last(text)


def _sunday_last(text: str) -> str:
    """A range of weekdays may end in Sunday, as in sat-sun or 6-0. To cronsim that day is then 7."""
    return re.sub(r"\b([1-6]|mon|tue|wed|thu|fri|sat)-(?:0|sun)\b(?=\S*\Z)", r"\1-7", text)


def _check_fields(expression: str) -> None:
    """Try each field alone, since cronsim reports 30 February as it does a bad day of the month."""
    from cronsim import CronSim, CronSimError

    for (name, allowed), field in zip(_FIELDS.items(), expression.split(), strict=True):
        try:
            CronSim(_clean(" ".join(field if other == name else "*" for other in _FIELDS)), to_datetime(0))
        except CronSimError:
            fix = f"use *, values from {allowed}, rising ranges, lists or steps"
            raise refusal("crontab", expression, f"has a bad {name} field, {field!r}: {fix}") from None
