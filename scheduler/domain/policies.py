"""Checks the policies that a caller gives for a hook."""

from collections.abc import Sequence
from typing import Any

from scheduler.domain import limits
from scheduler.domain.names import check_name
from scheduler.domain.ping_urls import check_ping_url
from scheduler.domain.rates import parse_rate
from scheduler.domain.recurrence import Recurrence
from scheduler.domain.settings import check_count
from scheduler.domain.times import Duration, parse_duration
from scheduler.errors import InvalidInput


def parse_policies(
    *,
    schedule: Recurrence | None = None,
    retries: int | None = None,
    backoff: Duration | Sequence[Duration] | None = None,
    timeout: Duration | None = None,
    expires: Duration | None = None,
    lock_name: str | None = None,
    concurrency: int | None = None,
    rate: str | None = None,
    queue: str | None = None,
    isolate: bool | None = None,
    keep_result: bool | None = None,
    on_failure: str | None = None,
    ping: str | None = None,
) -> dict[str, Any]:
    """The policies that were given, as ``Hook`` holds them."""
    policies = {
        "schedule": schedule,
        "retries": None if retries is None else check_count(retries, "retries", 0, limits.RETRIES),
        "backoff": None if backoff is None else _parse_backoff(backoff),
        "timeout": None if timeout is None else parse_duration(timeout, "timeout"),
        "expires": None if expires is None else parse_duration(expires, "expires"),
        "lock_name": None if lock_name is None else check_name(lock_name, "lock_name"),
        "concurrency": (
            None if concurrency is None else check_count(concurrency, "concurrency", 1, limits.CONCURRENCY)
        ),
        "rate": None if rate is None else parse_rate(rate),
        "queue": None if queue is None else _check_queue(queue),
        "isolate": None if isolate is None else check_flag(isolate, "isolate"),
        "keep_result": None if keep_result is None else check_flag(keep_result, "keep_result"),
        "on_failure": None if on_failure is None else check_name(on_failure, "on_failure"),
        "ping": None if ping is None else check_ping_url(ping),
    }
    return {name: value for name, value in policies.items() if value is not None}


def check_flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise InvalidInput(f"{name} must be True or False, not {value!r}")
    return value


def _check_queue(queue: object) -> str:
    name = check_name(queue, "queue")
    if "," in name or name != name.strip():
        raise InvalidInput(
            f"queue {name!r} holds a comma or an outer space: a hook is in one queue, and commas list several"
        )
    return name


def _parse_backoff(backoff: Duration | Sequence[Duration]) -> int | tuple[int, ...]:
    if not isinstance(backoff, list | tuple):
        return parse_duration(backoff, "backoff", allow_zero=True)
    if not 1 <= len(backoff) <= limits.RETRIES:
        raise InvalidInput(f"backoff lists {len(backoff)} waits: give from 1 to {limits.RETRIES}")
    return tuple(parse_duration(wait, f"backoff[{index}]", allow_zero=True) for index, wait in enumerate(backoff))
