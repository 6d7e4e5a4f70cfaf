"""A pass, and its tasks: one for each slot of a hook that it drains."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from scheduler.errors import ConfigurationError, SchedulerError
from scheduler.logs import QuietLog
from scheduler.model import Status, Summary
from scheduler.registry import Hook
from scheduler.store.claims import BEGINNING, Backlog, Place


class Outcome(NamedTuple):
    run_id: int
    hook: str
    status: Status
    seconds: float


OnOutcome = Callable[[Outcome], object]


@dataclass
class Gate:
    """Closing it stops all claiming. It takes no mutex, so a signal handler may do it."""

    closed: bool = False


@dataclass(eq=False)
class Pass:
    gate: Gate
    quiet: QuietLog
    awaited: bool  # Somebody waits for its summary.
    on_outcome: OnOutcome | None = None
    interrupted: bool = False
    failures: list[Exception] = field(default_factory=list)
    stuck: list[str] = field(default_factory=list)
    crashed: set[int] = field(default_factory=set)  # By id, since two parts of a pass may meet one run.
    served: set[str] = field(default_factory=set)
    _busy: set[str] = field(default_factory=set)
    _counts: Counter[str] = field(default_factory=Counter)
    _mutex: threading.Lock = field(default_factory=threading.Lock)

    @property
    def stopped(self) -> bool:
        return self.gate.closed or self.interrupted

    def sleep(self, seconds: float) -> None:
        """At least this long, unless the pass is stopped."""
        until = time.monotonic() + seconds
        while not self.stopped and (left := until - time.monotonic()) > -0.01:
            time.sleep(min(max(left, 0.01), 0.1))

    def count(self, status: Status) -> None:
        with self._mutex:
            self._counts[status] += 1

    def note_busy(self, hook: str, holders: str) -> None:
        self._busy.add(hook)
        self.quiet.log((hook, holders), logging.INFO, "hook %r is busy, held by %s", hook, holders)

    def note_failure(self, what: str, error: Exception) -> None:
        """``what`` says what did not happen because of it."""
        self.failures.append(error)
        if not (self.awaited and isinstance(error, ConfigurationError)):  # That one is raised to the caller.
            unexpected = not isinstance(error, SchedulerError)
            self.quiet.log((what, type(error).__name__), logging.ERROR, "%s: %s", what, error, traceback=unexpected)

    def summary(self) -> Summary:
        with self._mutex:
            return Summary(
                **self._counts,
                crashed=len(self.crashed),
                busy=tuple(sorted(self._busy - self.served)),
                stuck=tuple(self.stuck),
                errors=tuple(dict.fromkeys(map(str, self.failures))),
            )


@dataclass(eq=False)
class Task:
    during: Pass
    hook: Hook
    backlog: Backlog
    chosen: list[int] | None = None  # Events to run now, due or not, in place of the backlog.
    reached: Place = BEGINNING
    stuck: bool = False
