"""Times as people type them. Whatever could mean two instants is refused.

dateutil reads dates and times of day. It fills in what is left out and guesses at the order of the numbers,
so each text is read in several ways, and the readings have to agree.
"""

import re
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo

from dateutil import parser, tz
from dateutil.relativedelta import relativedelta

from scheduler.errors import InvalidInput
from scheduler.times import LAST_INSTANT, SECOND, UnreadableDuration, parse_duration, to_datetime, to_micros

_FORMS = "write it as now, '+1 hour', 'tomorrow 9am', '2027-02-01 09:00' or Unix seconds"
_LONGEST = 100
_DAYS = {"yesterday": -1, "today": 0, "tomorrow": 1}
_WEEKDAY = r"\b(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?\b"
_WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_FIRST_DAY: dict[str | None, int] = {"next": 1, "last": -7}  # From today, where the search for a weekday starts.
# They differ in every part, and have room for any day of any month.
_FILLERS = (datetime.combine(date(2000, 1, 1), time()), datetime.combine(date(2004, 3, 3), time()))


class _Refused(Exception):
    """Its text continues a sentence about the time."""


def parse_time(typed: str, now: int, zone: tzinfo, *, past: bool = False) -> int:
    """In microseconds. A time that names no zone is in ``zone``.

    With ``past``, a weekday is the last such day, and a duration without a sign counts back.
    """
    try:
        if len(typed) > _LONGEST:
            raise _Refused(f"is too long: {_FORMS}")
        instant = _read(" ".join(typed.lower().split()), now, zone, past)
        if not 0 <= instant <= LAST_INSTANT:
            raise _Refused("is out of range: give one from 1970 to 9999, and Unix time in seconds, not milliseconds")
    except _Refused as refused:
        raise InvalidInput(f"the time {typed[:_LONGEST]!r} {refused}") from None
    except InvalidInput:
        raise
    except (ValueError, ArithmeticError):
        raise InvalidInput(f"the time {typed[:_LONGEST]!r} cannot be read or does not exist: {_FORMS}") from None
    return instant


def _read(text: str, now: int, zone: tzinfo, past: bool) -> int:
    if text == "now":
        return now
    if number := re.fullmatch(r"(@?)(\d+)(\.\d+)?", text):
        if not number[1] and (len(number[2]) < 9 or (len(number[2]) == 12 and text.startswith("20"))):
            raise _Refused(f"is ambiguous: write a date as 2027-02-01, a delay as +{text}s, or Unix seconds as @{text}")
        return round(float(text.lstrip("@")) * SECOND)
    if (relative := _from_now(text, now, zone, past)) is not None:
        return relative
    # As in PHP's "tomorrow 9am +1 day". dateutil would take "-3 hours" for three o'clock.
    if moved := re.fullmatch(r"(.*\S) ([+-] ?[\d.]+ ?(?![ap]m)[a-z].*)", text):
        start = _read(moved[1], now, zone, past)
        return _read(moved[2], start, zone, past)
    return _on_the_calendar(text, now, zone, past)


def _from_now(text: str, now: int, zone: tzinfo, past: bool) -> int | None:
    text = re.sub(r"^next (?=hour|day|week|month|year)", "+1 ", text)
    text = re.sub(r"^last (?=hour|day|week|month|year)", "-1 ", text)
    parts = re.fullmatch(r"(?:now ?)?([+-]|in )? ?(\d.*?)( ago| from now)?", text)
    if parts is None or not (parts[1] or re.fullmatch(r"([\d.]+ ?[a-z][a-z, ]*)+", parts[2])):
        return None
    sign = -1 if parts[1] == "-" or parts[3] == " ago" or (past and not parts[1] and not parts[3]) else 1
    if months := re.fullmatch(r"(\d+) ?(month|year)s?", parts[2]):
        count = sign * int(months[1]) * (12 if months[2] == "year" else 1)
        return _place(to_datetime(now).astimezone(zone).replace(tzinfo=None) + relativedelta(months=count), zone)
    try:
        return now + sign * parse_duration(parts[2], "delay", allow_zero=True)
    except UnreadableDuration:
        if parts[1] or parts[3]:
            raise ValueError(text) from None
        return None


def _on_the_calendar(text: str, now: int, zone: tzinfo, past: bool) -> int:
    text = text.replace("noon", "12:00").replace("midnight", "00:00")
    text = re.sub(r"\b(utc|gmt) ?(?=[+-])", "", text)  # dateutil would turn the sign of UTC+2 round.
    word = re.search(rf"\b({'|'.join(_DAYS)})\b|(?:\b(?P<which>next|last|this) )?(?P<weekday>{_WEEKDAY})", text)
    rest = text if word is None else text.replace(word[0], " ", 1).strip(" ,") or "00:00"
    weekday = _WEEKDAYS.index(word["weekday"][:3]) if word and word["weekday"] else None
    moment, other = (parser.parse(rest.upper(), default=filler, tzinfos=_offset) for filler in _FILLERS)

    if (moment.date(), other.date()) == tuple(filler.date() for filler in _FILLERS):
        day = to_datetime(now).astimezone(moment.tzinfo or zone).date()
        if word and weekday is None:
            return _place(datetime.combine(day + timedelta(_DAYS[word[0]]), moment.timetz()), zone)
        which = word["which"] if word else None
        if word:
            day += relativedelta(days=_FIRST_DAY.get(which, -6 if past else 0), weekday=weekday)
        instant = _place(datetime.combine(day, moment.timetz()), zone)
        if instant < now and not past and which != "last":
            raise _Refused("has passed today: say which day, as in 'today 9am', 'tomorrow 9am' or 'next monday'")
        return instant

    if word and weekday is None:
        raise _Refused("has no clear time of day: write it as 9am or 09:30")
    if moment != other or str(moment.year) not in rest:
        raise _Refused("is not a whole date: give the year in full, the month and the day, as in 2027-02-01")
    if not re.match(r"\d{4}", rest) and moment != (
        swapped := parser.parse(rest.upper(), dayfirst=True, tzinfos=_offset)
    ):
        raise _Refused(f"is ambiguous: write {moment.date()} or {swapped.date()}")
    if weekday not in (None, moment.weekday()):
        raise _Refused(f"names the wrong weekday: {moment.date()} is a {moment:%A}")
    return _place(moment, zone)


def _offset(name: str | None, seconds: int | None) -> tzinfo | None:
    if seconds is None and name is not None:
        raise _Refused(f"has {name}, which names no one zone: give an offset such as +01:00, or UTC")
    return None if seconds is None else timezone(timedelta(seconds=seconds))


def _place(moment: datetime, zone: tzinfo) -> int:
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=zone)
        if not tz.datetime_exists(moment):
            raise _Refused(f"does not exist in {zone}, where the clocks skip it: choose another")
        if tz.datetime_ambiguous(moment):
            first, second = (moment.replace(fold=fold).isoformat() for fold in (0, 1))
            raise _Refused(f"comes twice in {zone}, as the clocks go back: write {first} or {second}")
    return to_micros(moment.astimezone(UTC))
