"""The rules by which events repeat: pure values, from a caller's arguments or from the store."""

import json
from collections.abc import Callable, Mapping
from datetime import tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo

from scheduler.domain.recurrence.base import Advance, Recurrence
from scheduler.domain.recurrence.crontab import Crontab
from scheduler.domain.recurrence.interval import BUILT_IN_SCHEDULES, Interval
from scheduler.domain.recurrence.trigger import TRIGGER_KINDS, Trigger
from scheduler.domain.times import Duration, UnreadableDuration, parse_duration, refusal
from scheduler.errors import InvalidInput

__all__ = [
    "BUILT_IN_SCHEDULES",
    "Advance",
    "Crontab",
    "Interval",
    "Recurrence",
    "Trigger",
    "load_recurrence",
    "parse_recurrence",
]

_KINDS: dict[str, Callable[..., Recurrence]] = {"interval": Interval, "crontab": Crontab, **TRIGGER_KINDS}


def parse_recurrence(
    *,
    every: Duration | None,
    crontab: str | None,
    trigger: object,
    timezone: str | tzinfo | None,
    default_timezone: ZoneInfo,
    schedules: Mapping[str, int],
) -> Recurrence | None:
    """The recurrence that these arguments ask for; None for a one-off. `schedules` has every known name."""
    rules = {"every": every, "crontab": crontab, "trigger": trigger}
    given = [f"{name}=" for name, value in rules.items() if value is not None]
    if len(given) > 1:
        raise InvalidInput(f"{' and '.join(given)} were given together: keep one of them")
    if crontab is not None:
        return Crontab(crontab, default_timezone if timezone is None else timezone)
    if timezone is not None:
        fix = "remove it" if trigger is None else "pass it to the trigger's own constructor"
        raise refusal("timezone", timezone, f"applies only to crontab=: {fix}")
    if trigger is not None:
        return Trigger.of(trigger)
    return None if every is None else _parse_every(every, schedules)


def _parse_every(every: Duration, schedules: Mapping[str, int]) -> Interval:
    if isinstance(every, str):
        names = [every] if every in schedules else [name for name in schedules if _fold(name) == _fold(every)]
        if len(names) > 1:
            raise refusal("every", every, f"is ambiguous: write exactly one of {sorted(names)}")
        if names:
            return Interval(schedules[names[0]], names[0])
    try:
        return Interval(parse_duration(every, "every"))
    except UnreadableDuration:
        raise refusal(
            "every",
            every,
            f"is an unknown schedule: use one of {', '.join(sorted(schedules))}, a duration such as '15m', "
            "add_schedule() to name a new one, or crontab= for calendar times",
        ) from None


def _fold(name: str) -> str:
    return "".join(name.casefold().split())


@lru_cache(maxsize=1024)
def load_recurrence(text: str) -> Recurrence:
    """The recurrence that `dumps()` wrote. A stored kind picks from a fixed table, and is never imported."""
    try:
        fields = json.loads(text)
        return _KINDS[fields.pop("kind")](**fields)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        reason = f"cannot be read ({error}): upgrade hookcron if a newer one wrote it, or schedule it again"
        raise refusal("recurrence", text, reason) from error
