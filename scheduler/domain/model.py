"""The values that the scheduler hands to its users, and the exceptions by which a callback answers."""

import re
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Literal, get_args

from scheduler.domain.lifecycle import Verdict
from scheduler.domain.recurrence import Recurrence
from scheduler.domain.times import Duration, parse_duration, spell_duration
from scheduler.errors import InvalidInput

Status = Literal["running", "succeeded", "failed", "crashed", "timed_out", "expired", "snoozed", "cancelled"]
STATUSES: tuple[Status, ...] = get_args(Status)
FAILURES: tuple[Status, ...] = ("failed", "timed_out", "crashed")
IfExists = Literal["keep", "replace", "error"]
Severity = Literal["error", "warning"]
DEFAULT_PRIORITY = 10
SECRET_DIGITS = 30


def parse_status(value: str) -> Status:
    spelling = str(value).strip().lower().replace("-", "_").replace(" ", "_")
    for status in STATUSES:
        if status == spelling:
            return status
    raise InvalidInput(f"unknown status {value!r}; the statuses are {', '.join(STATUSES)}")


@dataclass(frozen=True, slots=True)
class Event:
    """A hook that is to run with these arguments at ``due_at``."""

    id: int
    hook: str
    args: list[Any]
    kwargs: dict[str, Any]
    due_at: datetime
    recurrence: Recurrence | None
    key: str | None
    attempt: int = 1
    priority: int = DEFAULT_PRIORITY
    lock_name: str | None = None
    paused: bool = False  # Its key is.
    carried: dict[str, Any] = field(default_factory=dict, repr=False)


def event_id_of(given: Event | int | str) -> int:
    """Also takes the id of a Django task's result, which is the event's and then ``SECRET_DIGITS`` random digits."""
    number = given.id if isinstance(given, Event) else given
    if isinstance(number, str) and re.fullmatch("[0-9]{1,60}", number):
        number = int(number)
    if type(number) is int and number >= 10**SECRET_DIGITS:
        number //= 10**SECRET_DIGITS
    if type(number) is not int or not 0 < number < 2**63:
        raise InvalidInput(f"event must be an Event or its id, a whole number from 1 to {2**63 - 1}, not {given!r}")
    return number


@dataclass(frozen=True, slots=True)
class Progress:
    """How far a run has said that it is."""

    done: float
    total: float | None = None
    message: str | None = None


@dataclass(frozen=True, slots=True)
class Run:
    """One attempt at one occurrence. ``missed`` counts the other occurrences that it stands for."""

    id: int
    hook: str
    args: list[Any]
    kwargs: dict[str, Any]
    key: str | None
    status: Status
    due_at: datetime
    started_at: datetime
    finished_at: datetime | None
    attempt: int
    missed: int
    host: str
    pid: int
    error: str | None
    scheduled_for: datetime  # The occurrence's time, or that of the latest which has merged into it.
    occurrence_id: int  # The id of the occurrence's first run.
    verdict: Verdict | None  # None until it has ended.
    priority: int = DEFAULT_PRIORITY
    lock_name: str | None = None
    event_id: int = 0  # as ``schedule`` returned it, for retries too
    result: Any = None
    progress: Progress | None = None
    output: str | None = None
    exit_code: int | None = None


@dataclass(frozen=True, slots=True)
class Group:
    """The members of a ``schedule_many(…, then=)``, counted by how they ended. ``failed`` were given up."""

    total: int
    succeeded: int
    failed: int
    cancelled: int
    expired: int
    id: int
    hook: str  # of its members
    then: str  # The hook that follows them.

    @property
    def pending(self) -> int:
        """How many have not ended."""
        return self.total - self.succeeded - self.failed - self.cancelled - self.expired


@dataclass(frozen=True, slots=True)
class Summary:
    """What a pass did: runs by outcome, and why anything that was due did not run."""

    succeeded: int = 0
    failed: int = 0
    timed_out: int = 0
    expired: int = 0
    crashed: int = 0
    busy: tuple[str, ...] = ()
    stuck: tuple[str, ...] = ()
    errors: tuple[str, ...] = ()
    snoozed: int = 0
    cancelled: int = 0

    @property
    def ran(self) -> int:
        """How many runs called their callbacks."""
        return self.succeeded + self.failed + self.timed_out + self.snoozed + self.cancelled


@dataclass(frozen=True, slots=True)
class Finding:
    """Something that is wrong, and what to do about it. ``hook`` is None if it concerns them all."""

    kind: str
    hook: str | None
    severity: Severity
    message: str
    advice: str


@dataclass(frozen=True, slots=True)
class Health:
    """Findings, errors first."""

    findings: tuple[Finding, ...] = ()

    @property
    def ok(self) -> bool:
        """True if there are at most warnings."""
        return all(finding.severity != "error" for finding in self.findings)


class Snooze(Exception):
    """Raise it in a callback: the run ends as ``snoozed``, and the same attempt is due after ``duration``."""

    def __init__(self, duration: Duration) -> None:
        self.duration = timedelta(microseconds=parse_duration(duration, "duration", allow_zero=True))
        super().__init__(self.duration)

    def __str__(self) -> str:
        return f"snoozed for {spell_duration(self.duration // timedelta(microseconds=1))}"


class GiveUp(Exception):
    """Raise it in a callback: the run fails, and is not retried. ``on_failure`` fires, and a schedule goes on."""

    def __init__(self, reason: str = "") -> None:
        super().__init__(reason)
