"""The policies of a hook and the options of an event, each stated once: for type checkers, and to check at run time."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import tzinfo
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

from scheduler.domain import limits
from scheduler.domain.names import check_name, suggestion
from scheduler.domain.ping_urls import check_ping_url
from scheduler.domain.recurrence import Recurrence
from scheduler.domain.settings import check_count
from scheduler.domain.times import Duration, Instant, UnreadableDuration, parse_duration, refusal
from scheduler.errors import InvalidInput

_FORM = re.compile(r"(\d+|\d{1,3}(?:[, _]\d{3})+)(?: ?/ ?| (?:per|an?|each|every) )([^/]+)", re.ASCII)
_FORMS = "give a whole number of starts and a span, as in '10/s', '100/m' or '5000/2h'"
_LONGEST_TEXT = 100


class Rate(NamedTuple):
    starts: int
    span: int  # microseconds


def parse_rate(value: object) -> Rate:
    """Text such as ``"10/s"``, ``"5,000/2h"`` or ``"100 per minute"``."""
    short = isinstance(value, str) and len(value) <= _LONGEST_TEXT
    match = _FORM.fullmatch(" ".join(str.lower(value).split())) if isinstance(value, str) and short else None
    if match is None:
        raise refusal("rate", value, f"is not a rate: {_FORMS}")
    starts, span = int(re.sub(r"\D", "", match[1])), match[2]
    if starts == 0:
        raise refusal("rate", value, "allows no start: to stop a hook, pause it")
    if starts > limits.RATE_STARTS:
        raise refusal("rate", value, f"has more than {limits.RATE_STARTS:,} starts: give fewer, in a shorter span")
    try:
        return Rate(starts, parse_duration(f"1 {span}" if span[0].isalpha() else span, "span"))
    except UnreadableDuration:
        raise refusal("rate", value, f"is not a rate: {_FORMS}") from None
    except InvalidInput:
        raise refusal(
            "rate", value, "has no usable span: give a positive one in seconds, minutes, hours or days"
        ) from None


def check_flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise InvalidInput(f"{name} must be True or False, not {value!r}")
    return value


def _check_queue(queue: object, what: str) -> str:
    name = check_name(queue, what)
    if "," in name or name != name.strip():
        raise InvalidInput(
            f"queue {name!r} holds a comma or an outer space: a hook is in one queue, and commas list several"
        )
    return name


def _parse_backoff(backoff: Duration | Sequence[Duration], what: str) -> int | tuple[int, ...]:
    if not isinstance(backoff, list | tuple):
        return parse_duration(backoff, what, allow_zero=True)
    if not 1 <= len(backoff) <= limits.RETRIES:
        raise InvalidInput(f"backoff lists {len(backoff)} waits: give from 1 to {limits.RETRIES}")
    return tuple(parse_duration(wait, f"backoff[{index}]", allow_zero=True) for index, wait in enumerate(backoff))


def _check_rate_by(value: object, what: str) -> str:
    if value != "lock_name":
        raise InvalidInput(f'{what} must be "lock_name" or None, not {value!r}')
    return "lock_name"


def _parse_names(names: object, what: str) -> tuple[str, ...]:
    return tuple(sorted({check_name(name, what) for name in (names if isinstance(names, list | tuple) else [names])}))


class Repetition(TypedDict, total=False):
    """When a hook or an event recurs."""

    every: Duration | None
    crontab: str | None
    trigger: object
    timezone: str | tzinfo | None


class Policies(Repetition, total=False):
    """What every kind of hook takes. Beside each type is the check that makes the value of ``Hook``'s field."""

    retries: Annotated[int | None, lambda count, what: check_count(count, what, 0, limits.RETRIES)]
    backoff: Annotated[Duration | Sequence[Duration] | None, _parse_backoff]
    timeout: Annotated[Duration | None, parse_duration]
    expires: Annotated[Duration | None, parse_duration]
    catch_up: Annotated[bool | None, check_flag]
    lock_name: Annotated[str | None, check_name]
    concurrency: Annotated[int | None, lambda count, what: check_count(count, what, 1, limits.CONCURRENCY)]
    rate: Annotated[str | None, lambda rate, _: parse_rate(rate)]
    rate_by: Annotated[Literal["lock_name"] | None, _check_rate_by]
    formerly: Annotated[str | Sequence[str] | None, _parse_names]
    on_failure: Annotated[str | Callable[..., Any] | None, check_name]
    ping: Annotated[str | None, lambda url, _: check_ping_url(url)]


class CommandPolicies(Policies, total=False):
    queue: Annotated[str | None, _check_queue]


class TaskPolicies(Policies, total=False):
    """Django sets a task's queue, and always keeps its result."""

    isolate: Annotated[bool | None, check_flag]


class HookPolicies(CommandPolicies, TaskPolicies, total=False):
    keep_result: Annotated[bool | None, check_flag]


class EventOptions(Repetition, total=False):
    """What ``schedule`` takes about the event itself."""

    at: Instant | None
    delay: Duration | None
    max_delay: Duration | None
    key: str | None
    priority: int
    lock_name: str | None


class EventSpec(EventOptions, total=False):
    """One event of ``schedule_many``."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any] | None


def check_options(given: Collection[Any], known: type, what: str = "option", also: Collection[str] = ()) -> None:
    """Refuses a name that the TypedDict ``known`` lacks. ``also`` has the function's own keywords, for the message."""
    for name in given:
        if name not in known.__annotations__:
            names = {*known.__annotations__, *also}
            raise InvalidInput(
                f"{name!r} is no {what}{suggestion(str(name), names)}; there are {', '.join(sorted(names))}"
            )


def parse_policies(*, schedule: Recurrence | None = None, **given: Any) -> dict[str, Any]:
    """The policies that were given, as ``Hook`` holds them. ``schedule`` stands for those of ``Repetition``."""
    policies: dict[str, Any] = {} if schedule is None else {"schedule": schedule}
    for name, value in given.items():
        if value is not None:
            (check,) = HookPolicies.__annotations__[name].__metadata__
            policies[name] = check(value, name)
    return policies
