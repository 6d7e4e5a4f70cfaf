"""A pass: one trigger's look at what is due, and the count of what came of it."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from scheduler.domain.model import Status, Summary
from scheduler.domain.registry import Hook
from scheduler.errors import ConfigurationError, SchedulerError
from scheduler.guard.holder import lock_names_of
from scheduler.store import Store
from scheduler.store.due_events import DueEvent, Scope
from scheduler.store.hooks import HookLock
from scheduler.store.leases import Lease
from scheduler.system.forks import start_thread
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
    waits_for_rates: float = 0  # It waits for a hook's rate if that allows a start before then.
    interrupted: bool = False
    started: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    failures: list[Exception] = field(default_factory=list)
    stuck: list[str] = field(default_factory=list)
    busy: set[str] = field(default_factory=set)
    crashed: set[int] = field(default_factory=set)  # By id, since two parts of a pass may meet one run.

    @property
    def stopped(self) -> bool:
        spent = self.deadline is not None and time.monotonic() >= self.deadline
        return spent or self.switch.stopped or self.interrupted

    def continues(self, earlier: "Pass") -> bool:
        """Whether it takes up the other's work: nobody waits for either, or it is the same pass with a budget."""
        return self is earlier or not (self.awaited or earlier.awaited)

    def sleep(self, seconds: float) -> None:
        """At least this long, unless the pass is stopped."""
        until = time.monotonic() + seconds
        while not self.stopped and (left := until - time.monotonic()) > -0.01:
            time.sleep(min(max(left, 0.01), 0.1))

    def note_busy(self, hook: str, holders: str) -> None:
        self.busy.add(hook)
        self.quiet.log((hook, holders), logging.INFO, "hook %r is busy, held by %s", hook, holders)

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


class Assignment(NamedTuple):
    """One hook's share of a pass."""

    current_pass: Pass
    hook: Hook
    scope: Scope
    locks: Mapping[str, HookLock]
    looked_at: float  # on the monotonic clock
    rate_ends: float  # When its rate allows the next start, on the same clock.
    handed_over: Sequence[DueEvent]  # These start before then.
    chosen: list[int] | None  # Events to run now, due or not, in place of all that are due.


class Due(NamedTuple):
    """The store as a pass found it."""

    hooks: Mapping[str, Hook]  # that the pass serves
    now: int
    leases: list[Lease]
    since: Mapping[str, int] = {}  # For each hook with work, its first due time.
    last_id: int = 0  # Events that are added later wait for the next pass.
    over_rate: Mapping[str, int] = {}  # When each hook that is over its rate can start.
    handed_over: Mapping[str, list[DueEvent]] = {}  # Their hand-overs, which need no rate. Only those count as work.
    locks: Mapping[str, HookLock] = {}  # What each name of a hook or of a hook's lock stands for.
    chosen: Mapping[str, list[int]] = {}  # Events to run now, in place of their hooks' backlogs.

    def holders_of(self, hook: Hook) -> list[Lease]:
        """Of the one among its locks that has the fewest free slots."""
        leases = [lease for lease in self.leases if lease.slot < hook.concurrency]
        return max(([lease for lease in leases if lease.name == name] for name in lock_names_of(hook)), key=len)

    def free(self) -> dict[str, int]:
        """``since`` without the hooks that are busy."""
        hooks = [self.hooks[name] for name in self.since]
        return {hook.name: self.since[hook.name] for hook in hooks if len(self.holders_of(hook)) < hook.concurrency}


def find_due(store: Store, hooks: Mapping[str, Hook]) -> Due:
    with store.session() as session:
        now, leases = store.now(session), store.leases.read(session)
        since = store.hooks.earliest_due(session, hooks, now)
        if not since:
            return Due(hooks, now, leases)
        rates = {name: None if hooks[name].rate_by else hooks[name].rate for name in since}
        waits = store.rate_limits.over_rate(session, rates, now)
        handed_over = {name: rows for name in waits if (rows := store.due_events.handed_over(session, hooks[name]))}
        since = {
            name: since[name]
            for name in sorted(since, key=since.__getitem__)
            if name not in waits or name in handed_over
        }
        last_id, locks = store.due_events.last_id(session), store.hooks.locks(session)
    store.due_events.prepare_for_backlog(last_id)
    return Due(hooks, now, leases, since, last_id, waits, handed_over, locks)


def find_chosen(store: Store, hooks: Mapping[str, Hook], events: Sequence[tuple[str, int]]) -> Due:
    """``events`` are hook names and ids."""
    chosen: dict[str, list[int]] = {}
    for hook, event_id in events:
        chosen.setdefault(hook, []).append(event_id)
    with store.session() as session:
        now, leases, locks = store.now(session), store.leases.read(session), store.hooks.locks(session)
    return Due(hooks, now, leases, dict.fromkeys(chosen, 0), locks=locks, chosen=chosen)


class BackgroundPasses:
    """Passes that nobody waits for. A process makes one at a time, so a slow store cannot pile them up."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._looking = False
        self._next: Callable[[], None] | None = None

    def start(self, look: Callable[[], None], *, run_again_if_busy: bool) -> bool:
        """Whether it will start. Those who ask to run again while one is under way share the next."""
        with self._mutex:
            if self._looking and not run_again_if_busy:
                return False
            self._next = look
            if not self._looking:
                try:
                    start_thread("pass", self._keep_looking)
                except RuntimeError:  # The interpreter is shutting down.
                    return False
                self._looking = True
            return True

    def _keep_looking(self) -> None:
        while True:
            with self._mutex:
                look, self._next = self._next, None
                if look is None:
                    self._looking = False
                    return
            try:
                look()
            except BaseException:
                self._looking = False
                raise
