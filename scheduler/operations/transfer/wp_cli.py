"""A row of ``wp cron event list --format=json``, whichever fields it was asked for."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from scheduler.domain.arguments import digest, dump_arguments
from scheduler.domain.names import check_name
from scheduler.domain.recurrence import Interval
from scheduler.domain.registry import Registry
from scheduler.domain.times import UnreadableDuration, parse_duration, parse_instant, refusal
from scheduler.errors import InvalidInput
from scheduler.operations.transfer.entries import Entry
from scheduler.store.events import NewEvent

_ASK = "list them with --fields=hook,time,args,schedule,interval"
FIELDS = frozenset(
    {"hook", "time", "next_run", "next_run_gmt", "next_run_relative", "args", "sig"}
    | {"schedule", "interval", "recurrence", "actions"}
)
# Only hookcron's own files and listings have these, and an event read without them would be another event.
_HOOKCRON_FIELDS = frozenset({"kwargs", "key", "due_at"})
_DAYS = {"month": 30, "year": 365}  # As WP-CLI counts them.


def read_row(row: Mapping[str, Any], registry: Registry, warn: Callable[[str], None]) -> Entry:
    if ours := row.keys() & _HOOKCRON_FIELDS:
        raise InvalidInput(f"{min(ours)!r} is not a field of WP-CLI's: {_ASK}, or use hookcron export")
    if "hook" not in row:
        raise InvalidInput(f"it has no hook: {_ASK}")
    # PHP turns a name made of digits into a number.
    hook = registry.name_of(check_name(str(row["hook"]) if type(row["hook"]) is int else row["hook"], "hook"))
    if "args" not in row:
        warn(f"the list leaves out the arguments, so its events get none: {_ASK}")
    if not row.keys() & {"schedule", "interval", "recurrence"}:
        warn(f"the list leaves out the recurrences, so its events run once: {_ASK}")
    args = row.get("args", [])
    if isinstance(args, dict):
        args = list(args.values())  # WordPress passes an associative array's values by position.
    interval = _interval(row, registry.schedules)
    recurrence = None if interval is None else interval.dumps()
    return Entry(NewEvent(hook, _due_at(row), *dump_arguments(args), digest(hook, args), recurrence))


def _due_at(row: Mapping[str, Any]) -> int:
    if (time := row.get("time")) is not None:
        if isinstance(time, str):
            with suppress(ValueError):
                time = float(time)
        return parse_instant(time, "time")
    if (text := row.get("next_run_gmt")) is None:
        raise InvalidInput(f"it has neither time nor next_run_gmt (next_run does not say its zone): {_ASK}")
    try:
        moment = datetime.fromisoformat(str(text).strip())
    except ValueError:
        raise refusal("next_run_gmt", text, "is not a time as WP-CLI writes it: 2027-02-01 09:00:00") from None
    return parse_instant(moment.replace(tzinfo=moment.tzinfo or UTC), "next_run_gmt")


def _interval(row: Mapping[str, Any], schedules: Mapping[str, int]) -> Interval | None:
    """From the most exact field that is there."""
    name = check_name(row["schedule"], "schedule") if row.get("schedule") else None
    if row.get("schedule") is False:
        return None
    if row.get("interval"):
        return Interval(parse_duration(row["interval"], "interval"), name)
    if name is not None and name in schedules:
        return Interval(schedules[name], name)
    words = " ".join(str(row.get("recurrence", "non-repeating")).lower().split())
    if words == "non-repeating":
        if name is not None:
            raise refusal("schedule", name, f"is unknown here: name it with add_schedule(), or {_ASK}")
        return None
    try:
        in_days = re.sub(r"(\d{1,9}) (month|year)s?", lambda unit: f"{int(unit[1]) * _DAYS[unit[2]]} days", words)
        # WP-CLI writes up to two units, and both may have become days.
        micros = sum(parse_duration(part, "recurrence") for part in re.split(r"(?<=[a-z]) (?=\d)", in_days))
    except UnreadableDuration:
        raise refusal("recurrence", row["recurrence"], f"is not an interval: {_ASK}, or use hookcron export") from None
    return Interval(micros, name or next((known for known, length in schedules.items() if length == micros), None))
