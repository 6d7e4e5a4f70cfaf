"""Times as people type them. Every part counts, and whatever could mean two instants is refused.

The text is taken apart: moves such as "+1 day", a day's name, a time of day, a zone. What remains must be a date.
dateutil gets only that, because it lets a later part overwrite an earlier one and drops what it has no use for.
"""

import re
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo

from dateutil import parser, tz
from dateutil.relativedelta import relativedelta

from scheduler.domain.times import DAY, LAST_INSTANT, SECOND, UnreadableDuration, parse_duration, to_datetime, to_micros
from scheduler.errors import InvalidInput

_FORMS = "write it as now, '+1 hour', 'tomorrow 9am', '2027-02-01 09:00' or Unix seconds"
_LONGEST = 100
_DAYS = {"yesterday": -1, "today": 0, "tomorrow": 1}
_WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_FIRST_DAY: dict[str | None, int] = {"next": 1, "last": -7}  # From today, where the search for a weekday starts.
# They differ in every part, and have room for any day of any month.
_FILLERS = (datetime.combine(date(2000, 1, 1), time()), datetime.combine(date(2004, 3, 3), time()))

_UNIT = r"(?:(?:year|month|week|wk|day|dy|hour|hr|minute|min|(?:milli|m)?sec(?:ond)?)s?|millis|ms|[wdhms])(?![a-z])"
_AMOUNT = rf"(\d+(?:\.\d+)?) ?({_UNIT})"
_MOVE = (
    rf"(?<!\S)(?P<sign>[+-] ?|in )?(?P<amounts>{_AMOUNT}(?:,? ?(?:and )?{_AMOUNT})*)"
    r"(?P<tail> ago| from now)?(?![^ ,])"
)
_DAY = (
    rf"\b(?:{'|'.join(_DAYS)}|(?:(?P<which>next|last|this) )?"
    r"(?P<weekday>mon|tues?|wed(?:nes)?|thu(?:rs)?|fri|sat(?:ur)?|sun)(?:day)?)\b"
)
_TIME_OF_DAY = (
    r"(?<![^ ,])(?P<hour>\d\d?)(?=[:h]\d|(?:\.\d\d)? ?[ap]\.?m?\b)"
    r"(?:[:h.](?P<minute>\d\d?)(?::(?P<second>\d\d?(?:[.,]\d+)?))?)?(?: ?(?P<half>[ap])\.?m?\b\.?)?(?![\d:.])"
)
_ZONE = r"(?<!\S)(?:(?:(?:utc|gmt) ?)?(?P<sign>[+-])(?P<hours>\d\d?)(?::?(?P<minutes>\d\d))?|utc|gmt|z)(?![^ ,])"
_ZONE_ABBREVIATION = r"\(?\b[a-z]{1,3}[sde]t\b\)?"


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
    except (ValueError, ArithmeticError) as error:
        if isinstance(error, InvalidInput) and not isinstance(error, UnreadableDuration):
            raise
        raise InvalidInput(f"the time {typed[:_LONGEST]!r} cannot be read or does not exist: {_FORMS}") from None
    return instant


def _read(text: str, now: int, zone: tzinfo, past: bool) -> int:
    if text == "now":
        return now
    if number := re.fullmatch(r"(@?)(\d+)(\.\d+)?", text):
        if not number[1] and (len(number[2]) < 9 or (len(number[2]) == 12 and text.startswith("20"))):
            raise _Refused(f"is ambiguous: write a date as 2027-02-01, a delay as +{text}s, or Unix seconds as @{text}")
        return round(float(text.lstrip("@")) * SECOND)
    text = re.sub(r"^now ?(?=[+-]|in )", "", text)
    if bare := re.fullmatch(r"([+-]|in ) ?([\d:.]+)", text):
        return now + (-1 if bare[1] == "-" else 1) * parse_duration(bare[2], "delay", allow_zero=True)
    if re.search(r"(next|last) week", text) and re.search(_DAY, text):
        raise _Refused("is ambiguous, as weeks start on different days: write 'next monday', or the date")
    text = re.sub(r"\bnext (?=hour|day|week|month|year)", "+1 ", text)
    text = re.sub(r"\blast (?=hour|day|week|month|year)", "-1 ", text)
    moves = list(re.finditer(_MOVE, text))
    rest = re.sub(_MOVE, " ", text).strip(" ,")
    if " from now" in text and re.search(rf"{_DAY}|\d{{4}}", rest):
        raise _Refused("counts both from now and from a day: leave one out")
    if moves and not rest:
        start = to_datetime(now).astimezone(zone)
    elif moves and re.fullmatch(r"@\d+|\d{9,11}", rest):
        start, rest = to_datetime(_read(rest, now, zone, past)).astimezone(zone), ""
    else:
        start = _on_the_calendar(rest, now, zone, past, moved=bool(moves))
    by_calendar, elapsed = _add_up(moves, from_a_day=bool(rest), past=past)
    if by_calendar and not rest:
        start = start.replace(tzinfo=None)
    return _place(start + by_calendar if by_calendar else start, zone) + elapsed


def _add_up(moves: list[re.Match[str]], *, from_a_day: bool, past: bool) -> tuple[relativedelta, int]:
    """What moves the calendar and leaves the time of day as typed, and the microseconds that pass after that."""
    by_calendar, elapsed = relativedelta(), 0
    for move in moves:
        sign, ago = (move["sign"] or "").strip(), move["tail"] == " ago"
        if sign and ago:
            raise _Refused("has two directions: write '2 hours ago' or '+2 hours'")
        unsigned = not sign and not move["tail"]
        direction = -1 if sign == "-" or ago or (past and unsigned and not from_a_day) else 1
        for count, unit in re.findall(_AMOUNT, move["amounts"]):
            if unit.startswith(("month", "year")):
                by_calendar += relativedelta(months=direction * int(count) * (12 if unit[0] == "y" else 1))
                continue
            micros = direction * parse_duration(count + unit, "delay", allow_zero=True)
            if from_a_day and (unsigned or (unit[0] in "wd" and micros % DAY == 0)):  # Unsigned: "tomorrow 9h".
                by_calendar += timedelta(microseconds=micros)
            else:
                elapsed += micros
    return by_calendar, elapsed


def _on_the_calendar(text: str, now: int, zone: tzinfo, past: bool, *, moved: bool) -> datetime:
    """Naive, unless the text names a zone."""
    word, text = _take(_DAY, text, "day")
    clock, text = _take_time_of_day(text)
    text = re.sub(r"\b(at|on|of|the)\b|(?<=\d)(st|nd|rd|th)\b", "", text).strip(" ,-")
    weekday = _WEEKDAYS.index(word["weekday"][:3]) if word and word["weekday"] else None
    if text:
        if (word or moved) and re.fullmatch(r"\d{1,4}([. ]\d\d)?", text):
            raise _Refused("has no clear time of day: write it as 9am or 09:30")
        if word and weekday is None:
            raise ValueError(text)
        day = _date(text)
        if weekday not in (None, day.weekday()):
            raise _Refused(f"names the wrong weekday: {day} is a {day:%A}")
        return datetime.combine(day, clock or time())
    if not word and clock is None:
        raise ValueError(text)

    clock = clock or time()
    day = to_datetime(now).astimezone(clock.tzinfo or zone).date()
    if word and weekday is None:
        return datetime.combine(day + timedelta(_DAYS[word[0]]), clock)
    which = word["which"] if word else None
    if word:
        day += relativedelta(days=_FIRST_DAY.get(which, -6 if past else 0), weekday=weekday)
    moment = datetime.combine(day, clock)
    if not (past or moved or which == "last") and _place(moment, zone) < now:
        raise _Refused("has passed today: say which day, as in 'today 9am', 'tomorrow 9am' or 'next monday'")
    return moment


def _take(pattern: str, text: str, what: str) -> tuple[re.Match[str] | None, str]:
    """The one match, and the text without it."""
    rest, count = re.subn(pattern, " ", text)
    if count > 1:
        raise _Refused(f"has more than one {what}: leave one out")
    return re.search(pattern, text), rest


def _take_time_of_day(text: str) -> tuple[time | None, str]:
    text = re.sub(r"\b(12 )?midnight\b", "00:00", re.sub(r"\b(12 )?noon\b", "12:00", text))
    # ISO 8601 joins it to the date, and may leave the colons out.
    text = re.sub(
        r"(\d{4}-?\d\d-?\d\d)(?:t| (?=\d{4}))(\d\d):?(\d\d)?:?(\d\d)?",
        lambda iso: f"{iso[1]} {iso[2]}:{iso[3] or '00'}" + (f":{iso[4]}" if iso[4] else ""),
        text,
    )
    clock, text = _take(_TIME_OF_DAY, text, "time of day")
    if clock is None:
        return None, text
    named, text = _take(_ZONE, text, "zone")
    abbreviation, text = _take(_ZONE_ABBREVIATION, text, "zone")
    if abbreviation and not (named and named["sign"]):
        raise _Refused(f"has {abbreviation[0].upper()}, which names no one zone: give an offset such as +01:00, or UTC")
    zone = None
    if named:
        offset = time(int(named["hours"] or 0), int(named["minutes"] or 0))
        zone = timezone(timedelta(hours=offset.hour, minutes=offset.minute) * (-1 if named["sign"] == "-" else 1))
    hour = int(clock["hour"])
    if clock["half"]:
        if hour > 12:
            raise ValueError(text)
        hour = hour % 12 + (12 if clock["half"] == "p" else 0)
    second, micros = divmod(round(float((clock["second"] or "0").replace(",", ".")) * SECOND), SECOND)
    return time(hour, int(clock["minute"] or 0), second, micros, zone), text


def _date(text: str) -> date:
    """dateutil fills in what is left out and guesses at the order, so it reads in several ways, which must agree."""
    if len(re.findall(r"\d+|[a-z]+", text)) > 3:
        raise ValueError(text)
    moment, other = (parser.parse(text, default=filler) for filler in _FILLERS)
    if moment != other or str(moment.year) not in text or moment.time() != time():
        raise _Refused("is not a whole date: give the year in full, the month and the day, as in 2027-02-01")
    if not re.match(r"\d{4}", text) and moment != (swapped := parser.parse(text, dayfirst=True)):
        raise _Refused(f"is ambiguous: write {moment.date()} or {swapped.date()}")
    return moment.date()


def _place(moment: datetime, zone: tzinfo) -> int:
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=zone)
        if not tz.datetime_exists(moment):
            raise _Refused(f"does not exist in {zone}, where the clocks skip it: choose another")
        if tz.datetime_ambiguous(moment):
            first, second = (moment.replace(fold=fold).isoformat() for fold in (0, 1))
            raise _Refused(f"comes twice in {zone}, as the clocks go back: write {first} or {second}")
    return to_micros(moment.astimezone(UTC))
