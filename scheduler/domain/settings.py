"""A scheduler's settings, checked once."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import tzinfo
from enum import IntEnum
from typing import Any, Self
from zoneinfo import ZoneInfo

from scheduler.domain import limits
from scheduler.domain.names import check_name
from scheduler.domain.times import MINUTE, SECOND, Duration, parse_duration, parse_timezone
from scheduler.errors import ConfigurationError, InvalidInput

_SHORTEST_TOKEN = 16


def check_count(value: object, name: str, least: int, most: int | None = None) -> int:
    if type(value) is not int or value < least or (most is not None and value > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise InvalidInput(f"{name} must be a whole number {bounds}, not {value!r}")
    return value


def check_priority(value: object) -> int:
    """An event's priority. A member of an IntEnum will do."""
    number = int(value) if isinstance(value, IntEnum) else value
    return check_count(number, "priority", -limits.PRIORITY, limits.PRIORITY)


def check_token(token: str) -> str:
    """Nothing limits the guesses at a token, so its length must."""
    if len(token) < _SHORTEST_TOKEN:
        raise ConfigurationError(
            f"the token (token= or HOOKCRON_TOKEN) needs at least {_SHORTEST_TOKEN} characters, or it can be guessed. "
            'Make one with: python -c "import secrets; print(secrets.token_hex(32))"'
        )
    return token


@dataclass(frozen=True)
class Settings:
    """The guard's times are in seconds, as threads wait; the others in microseconds, as the store counts."""

    timezone: ZoneInfo
    threads: int
    clock: Callable[[], float] | None
    table_prefix: str
    lease: float
    heartbeat: float
    grace: float
    wait_timeout: float
    keep_runs: int
    late_after: int
    lock_namespace: str
    lock_ca_file: str | None
    plain_lock_names: bool

    @property
    def trigger_gap(self) -> int:
        """How old the record of a pass may be while triggers count as alive. Busy and idle ones write it seldom."""
        return max(self.late_after, MINUTE)

    @classmethod
    def parse(
        cls,
        *,
        timezone: str | tzinfo,
        threads: int,
        clock: Any,
        table_prefix: str,
        lock_namespace: str,
        lock_ca_file: str | None,
        lock_names: str = "hashed",
        **durations: Duration,
    ) -> Self:
        if clock is not None and not callable(clock):
            raise InvalidInput("clock must be a function that returns Unix seconds, such as time.time")
        if not isinstance(table_prefix, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,31}", table_prefix):
            raise InvalidInput(
                f"table_prefix {table_prefix!r} must be up to 32 letters, digits and underscores, "
                "and not start with a digit"
            )
        if lock_names not in ("hashed", "plain"):
            raise InvalidInput(f'lock_names must be "hashed" or "plain", not {lock_names!r}')
        micros = {name: parse_duration(value, name) for name, value in durations.items()}
        if 2 * micros["heartbeat"] > min(micros["lease"], micros["grace"], micros["wait_timeout"]):
            raise InvalidInput(
                "heartbeat must be at most half of lease, of grace and of wait_timeout, "
                "or one late beat would cost a live holder its hook"
            )
        return cls(
            timezone=parse_timezone(timezone),
            threads=check_count(threads, "threads", 1),
            clock=clock,
            table_prefix=table_prefix,
            lease=micros["lease"] / SECOND,
            heartbeat=micros["heartbeat"] / SECOND,
            grace=micros["grace"] / SECOND,
            wait_timeout=micros["wait_timeout"] / SECOND,
            keep_runs=micros["keep_runs"],
            late_after=micros["late_after"],
            lock_namespace=lock_namespace and check_name(lock_namespace, "lock_namespace"),
            lock_ca_file=lock_ca_file,
            plain_lock_names=lock_names == "plain",
        )
