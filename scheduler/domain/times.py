"""Durations, instants and time zones, as users give them.

Inside the library a duration is an int of microseconds, and an instant is one since the Unix epoch.
"""

import io
import re
import reprlib
import struct
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache
from typing import TypeAlias
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from scheduler.errors import InvalidInput
from scheduler.system.platforms import FILE_NAMES_IGNORE_CASE

Duration: TypeAlias = float | timedelta | str
Instant: TypeAlias = datetime | float

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
LAST_INSTANT = 253_402_300_800 * SECOND - 1
LONGEST_DURATION = 36_525 * DAY
UTC_NAMES = {area + name for area in ("", "Etc/") for name in ("UTC", "UCT", "Universal", "Zulu")}

# A zone file (RFC 8536) with no transitions and one offset, zero, whose name has four bytes.
_UTC_FILE = struct.pack(">4s16x6l6x4s", b"TZif", 0, 0, 0, 0, 1, 4, b"UTC")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_LONGEST_TEXT = 100
_DURATION_FORMS = "give seconds, a timedelta or text such as '90s', '1h30m' or '2 days'"
_EXACT_UNITS = (
    ("day", DAY),
    ("hour", HOUR),
    ("minute", MINUTE),
    ("second", SECOND),
    ("millisecond", 1000),
    ("microsecond", 1),
)
_ROUGH_UNITS = (("year", 365 * DAY), ("month", 30 * DAY), ("week", 7 * DAY), *_EXACT_UNITS)

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 120


class UnreadableDuration(InvalidInput):
    """Text that is no duration at all, so it may have been meant as a schedule name."""


def refusal(name: str, value: object, reason: str) -> InvalidInput:
    """The error for a parameter's value; `reason` continues the sentence and ends with the fix."""
    return InvalidInput(f"{name}={_short.repr(value)} {reason}")


def parse_duration(value: object, name: str, *, allow_zero: bool = False) -> int:
    """Seconds, a timedelta or text, in microseconds. `name` is the parameter that errors name."""
    micros: float
    if isinstance(value, timedelta):
        micros = value // _MICROSECOND
    elif isinstance(value, str):
        micros = _seconds_in_text(value, name) * SECOND
    elif isinstance(value, int | float) and not isinstance(value, bool) and value == value:
        micros = value * SECOND
    else:
        raise refusal(name, value, f"is not a duration: {_DURATION_FORMS}")
    if micros > LONGEST_DURATION:
        raise refusal(name, value, "is too long: give at most 100 years (a number counts seconds)")
    if micros < 0:
        least = "zero or more" if allow_zero else "a positive duration"
        raise refusal(name, value, f"is negative: give {least}")
    if round(micros) == 0 and not allow_zero:
        raise refusal(name, value, "is zero: give a positive duration, of a microsecond or more")
    return round(micros)


def _seconds_in_text(value: str, name: str) -> float:
    text = " ".join(value.lower().split()).replace(" and ", " ")
    if text.count(":") == 1:
        raise refusal(name, value, "is ambiguous: write the units, as in '1h30m' or '1m30s'")
    if re.search(r"[\d.] ?(y(ear|r)?|mo(nth)?|mth)s?(?![a-z])", text):
        raise refusal(
            name,
            value,
            "is ambiguous, as months and years have no fixed length: "
            "give days, or repeat by the calendar with crontab=, as in crontab='@monthly'",
        )
    seconds = None
    # The parser would drop a number with two points, and read any one character after 'mo' or 'yr'.
    if len(text) <= _LONGEST_TEXT and not re.search(r"\.\d*\.|\.(?!\d)|\d ?(y|mo|mth)", text):
        import pytimeparse2

        seconds = pytimeparse2.parse(text)
    if not isinstance(seconds, int | float):
        raise UnreadableDuration(*refusal(name, value, f"is not a duration: {_DURATION_FORMS}").args)
    return seconds


def parse_instant(value: object, name: str) -> int:
    """An aware datetime or Unix seconds, in microseconds. `name` is the parameter that errors name."""
    micros: float
    if isinstance(value, datetime):
        if value.utcoffset() is None:
            raise refusal(name, value, "is naive, with no time zone: give an aware datetime, with tzinfo=")
        micros = to_micros(value)
    elif isinstance(value, int | float) and not isinstance(value, bool) and value == value:
        micros = value * SECOND
        if LAST_INSTANT < micros <= LAST_INSTANT * 1000:
            raise refusal(name, value, "is past the year 9999: if it counts milliseconds, divide it by 1000")
    else:
        raise refusal(name, value, "is not a time: give an aware datetime or Unix seconds")
    if not 0 <= micros <= LAST_INSTANT:
        raise refusal(name, value, "is out of range: give a time from 1970 to the year 9999, in UTC")
    return round(micros)


def to_micros(moment: datetime) -> int:
    """The instant of an aware datetime, exactly."""
    return (moment - _EPOCH) // _MICROSECOND


def to_datetime(micros: int) -> datetime:
    """An instant as an aware datetime in UTC, exactly."""
    return _EPOCH + timedelta(microseconds=micros)


def parse_timezone(value: str | tzinfo) -> ZoneInfo:
    """The zone with this IANA name. Only a name can be stored and mean the same on every host."""
    if isinstance(value, timezone) and not value.utcoffset(None):
        return _zone("UTC")
    key = getattr(value, "key", None) or getattr(value, "zone", None) if isinstance(value, tzinfo) else value
    if isinstance(key, str) and key.strip().lower() not in ("local", "localtime"):
        if FILE_NAMES_IGNORE_CASE:  # There 'utc' would load, and be stored under a name that other hosts lack.
            key = _zone_spellings().get(key.strip().lower(), key)
        try:
            return _zone(key.strip())
        except (ZoneInfoNotFoundError, ValueError, OSError):
            if spelling := _zone_spellings().get("_".join(key.lower().split())):
                return _zone(spelling)
    problem = "has no IANA name" if isinstance(value, tzinfo) else "is an unknown time zone"
    raise refusal("timezone", value, f"{problem}: give a name such as timezone='Europe/Paris' or 'UTC'")


@cache
def _zone(key: str) -> ZoneInfo:
    """UTC is never read from the host. Its file is where /etc/localtime points, so a mount over that replaces it."""
    return ZoneInfo.from_file(io.BytesIO(_UTC_FILE), key) if key in UTC_NAMES else ZoneInfo(key)


@cache
def _zone_spellings() -> dict[str, str]:
    return {key.lower(): key for key in available_timezones() | UTC_NAMES}


def describe_duration(micros: int) -> str:
    """Roughly, as WP-CLI does: the largest unit and the one below it. A month is 30 days here."""
    if micros >= SECOND:
        micros -= micros % SECOND
    units = [unit for unit in _ROUGH_UNITS if unit[1] <= micros]
    return _in_words(micros, units[:2])


def spell_duration(micros: int) -> str:
    """Exactly, in days and smaller units."""
    return _in_words(micros, list(_EXACT_UNITS))


def _in_words(micros: int, units: list[tuple[str, int]]) -> str:
    words = []
    for unit, length in units:
        count, micros = divmod(micros, length)
        if count:
            words.append(f"{count} {unit}{'' if count == 1 else 's'}")
    return " ".join(words) or "0 seconds"
