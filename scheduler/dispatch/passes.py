"""A pass: one trigger's look at what is due, and the count of what came of it."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from scheduler.domain.model import Status, Summary
from scheduler.errors import ConfigurationError, SchedulerError
from scheduler.system.logs import QuietLog


class Outcome(NamedTuple):
    run_id: int
    hook: str
    status: Status
    seconds: float


OnOutcome = Callable[[Outcome], object]


@dataclass
class StopSwitch:
    """Stops all claiming. It takes no mutex, so a signal handler may set it."""

    stopped: bool = False


@dataclass(eq=False)
class Pass:
    switch: StopSwitch
    quiet: QuietLog
    awaited: bool  # Somebody waits for its summary.
    on_outcome: OnOutcome | None = None
    deadline: float | None = None  # When its budget is spent, on the monotonic clock.
    interrupted: bool = False
    started: int = 0
    rate_wait_ends: float | None = None  # When the first of the hooks that it left over their rate can start.
    counts: Counter[str] = field(default_factory=Counter)
    failures: list[Exception] = field(default_factory=list)
    stuck: list[str] = field(default_factory=list)
    busy: set[str] = field(default_factory=set)
    crashed: set[int] = field(default_factory=set)  # By id, since two parts of a pass may meet one run.

    @property
    def stopped(self) -> bool:
        spent = self.deadline is not None and time.monotonic() >= self.deadline
        return spent or self.switch.stopped or self.interrupted

    def sleep(self, seconds: float) -> None:
        """At least this long, unless the pass is stopped."""
        until = time.monotonic() + seconds
        while not self.stopped and (left := until - time.monotonic()) > -0.01:
            time.sleep(min(max(left, 0.01), 0.1))

    def note_busy(self, hook: str, holders: str) -> None:
        self.busy.add(hook)
        self.quiet.log((hook, holders), logging.INFO, "hook %r is busy, held by %s", hook, holders)

    def note_over_rate(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        self.rate_wait_ends = min(until, self.rate_wait_ends or until)

    def note_failure(self, what: str, error: Exception) -> None:
        """``what`` says what did not happen because of it."""
        if self.awaited:
            self.failures.append(error)
        if not (self.awaited and isinstance(error, ConfigurationError)):  # That one is raised to the caller.
            unexpected = not isinstance(error, SchedulerError)
            self.quiet.log((what, type(error).__name__), logging.ERROR, "%s: %s", what, error, traceback=unexpected)

    def summary(self) -> Summary:
        return Summary(
            **self.counts,
            crashed=len(self.crashed),
            busy=tuple(sorted(self.busy)),
            stuck=tuple(self.stuck),
            errors=tuple(dict.fromkeys(map(str, self.failures))),
        )
