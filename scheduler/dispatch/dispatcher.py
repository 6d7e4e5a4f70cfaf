"""The one way to run a hook.

trigger -> pass: which hooks have something due? -> engine: choose, take the guard, claim, call, finish
"""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Protocol

from scheduler.dispatch.engine import Engine
from scheduler.dispatch.passes import (
    Assignment,
    BackgroundPasses,
    Due,
    OnOutcome,
    Pass,
    StopSwitch,
    find_chosen,
    find_due,
)
from scheduler.dispatch.poller import Poller
from scheduler.dispatch.reminders import Reminders
from scheduler.dispatch.stuck_runs import StuckRuns
from scheduler.domain.model import Event, Summary
from scheduler.domain.registry import ALL_HOOKS, Hook, HookFilter, Registry
from scheduler.domain.settings import Settings
from scheduler.domain.times import SECOND
from scheduler.errors import ConfigurationError, InvalidInput, LockUnavailable, StoreUnavailable
from scheduler.execution.calling import is_in_run, refuse_deadlock
from scheduler.execution.execute import Executor
from scheduler.execution.notifications import Listeners
from scheduler.guard.guard import Guard, describe_holders
from scheduler.store import Store
from scheduler.store.connection.session import Session
from scheduler.store.due_events import Scope
from scheduler.system.forks import PerProcess
from scheduler.system.logs import QuietLog

_LISTENER_SECONDS = 1.0
# How often a pass with a budget looks for what has come due.
_LOOK_SECONDS = 0.25


class Maintenance(Protocol):
    """What a pass does besides running hooks."""

    def declare(self, hooks: Mapping[str, Hook]) -> None:
        """Stores the schedules that the code declares."""

    def finish_groups(self) -> None:
        """Schedules the summary of each group whose members have all ended."""

    def mark_seen(self, hooks: Collection[str], now: int) -> None:
        """Notes that a trigger serves these hooks."""

    def mark_manual(self, now: int) -> None:
        """Notes that somebody started a pass by hand, which is no sign of a trigger."""

    def tidy(self, now: int, current_pass: Pass) -> None:
        """Prunes the history, now and then."""


class Dispatcher:
    def __init__(
        self,
        store: Store,
        settings: Settings,
        registry: Registry,
        guard: Guard,
        executor: Executor,
        listeners: Listeners,
        maintenance: Maintenance,
    ) -> None:
        self._store = store
        self._settings = settings
        self._registry = registry
        self._guard = guard
        self._listeners = listeners
        self._maintenance = maintenance
        self._stuck = PerProcess(lambda: StuckRuns(self.stop))
        self._pollers = PerProcess(lambda: Poller(store, registry, exact_clock=settings.clock is not None))
        self._engines = PerProcess(
            lambda: Engine(store, settings, guard, executor, listeners, self.stuck_runs, self._pollers.get().look_again)
        )
        self._background = PerProcess(BackgroundPasses)
        self._reminders = PerProcess(Reminders)
        self._switch = StopSwitch()
        self._quiet = QuietLog()

    # Triggers

    def run_due(
        self,
        only: HookFilter = ALL_HOOKS,
        budget: float | None = None,
        on_outcome: OnOutcome | None = None,
        rate_wait: float = 0,
    ) -> Summary:
        """One pass, waited for. With a ``budget`` of seconds it also runs what comes due meanwhile.

        It waits for hooks' rates within the budget, or without one for ``rate_wait`` seconds.
        """
        current_pass, began = Pass(self._switch, QuietLog(), True, on_outcome), time.monotonic()
        current_pass.deadline = None if budget is None else began + budget
        if self._settings.clock is None:  # Waiting would not move a clock of the user's.
            current_pass.waits_for_rates = current_pass.deadline or began + rate_wait
        return self._await_pass(current_pass, partial(self._find_due, only))

    def run_now(self, events: Sequence[Event], *, on_outcome: OnOutcome | None = None) -> Summary:
        """These events, due or not, through the same guard and claim."""
        hooks = self._registry.hooks
        for event in events:
            if event.hook not in hooks:
                raise InvalidInput(f"this process has no callback for hook {event.hook!r}")

        def find() -> Due:
            self._maintenance.declare(hooks)
            return find_chosen(self._store, hooks, [(event.hook, event.id) for event in events])

        return self._await_pass(Pass(self._switch, QuietLog(), True, on_outcome), find, manual=True)

    def trigger(
        self,
        launcher: Callable[[], object] | None = None,
        *,
        only: HookFilter = ALL_HOOKS,
        run_again_if_busy: bool = False,
        manual: bool = False,
    ) -> bool:
        """Starts a pass in the background, or ``launcher`` in its place. It does no I/O and never raises.

        A pass that is still looking may have read the store too early for the caller. With ``run_again_if_busy``,
        another follows it. A ``manual`` pass is no sign that triggers are alive.
        """
        current_pass = self._background_pass()

        def look() -> None:
            try:
                self._make_pass(current_pass, self._find_due(only), manual=manual) if launcher is None else launcher()
            except Exception as error:
                current_pass.note_failure("nothing can run", error)

        return not current_pass.stopped and self._background.get().start(look, run_again_if_busy=run_again_if_busy)

    def poll(self, seconds: float, only: HookFilter = ALL_HOOKS) -> None:
        """Triggers a pass at this interval, and whenever something comes due, until ``stop_polling``."""
        self._pollers.get().start(seconds, lambda: self.trigger(only=only, run_again_if_busy=True))

    def keep_reminders(self, only: HookFilter) -> None:
        """From now on ``wants_pass`` tells when an event of these hooks, stored by this process, has come due."""

        def remind(session: Session, name: str, due_at: int) -> None:
            if (hook := self._registry.hooks.get(name)) is not None and only.admits(hook):
                self._reminders.get().add(name, due_at, in_callers_transaction=session.lent)

        self._store.on_stored = remind

    def wants_pass(self) -> bool:
        return self._reminders.get().wants_pass()

    def find_work(self, only: HookFilter = ALL_HOOKS) -> Due:
        """A pass that runs nothing, for a trigger that leaves the running to a child process."""
        current_pass = self._background_pass()
        due = self._sweep(current_pass, self._find_due(only))
        self._maintenance.mark_seen(due.hooks, due.now)
        self._maintenance.tidy(due.now, current_pass)
        return due

    # A pass

    def _find_due(self, only: HookFilter) -> Due:
        self._registry.refresh()
        hooks = self._registry.hooks
        self._maintenance.declare(hooks)
        self._maintenance.finish_groups()
        began = self._reminders.get().pass_begins()
        due = find_due(self._store, only.apply(hooks))
        self._reminders.get().pass_found(due, began)
        return due

    def _make_pass(self, current_pass: Pass, due: Due, *, manual: bool = False) -> None:
        due = self._sweep(current_pass, due)
        if manual:
            self._maintenance.mark_manual(due.now)
        else:
            self._maintenance.mark_seen(due.hooks, due.now)  # First: a lock name waits only for hooks that are served.
        busy = self._submit(current_pass, due, due.since)
        self._maintenance.tidy(due.now, current_pass)
        # Nobody may come after a one-shot trigger, so it sees a takeover through itself.
        if current_pass.awaited and current_pass.deadline is None and (grace := self._guard.grace_left(due.leases)):
            current_pass.sleep(grace)
            after = self._sweep(current_pass, due._replace(leases=self._guard.leases()))
            # A crashed holder may also have had the lock name that another hook's event waits for.
            self._submit(current_pass, after, due.since if current_pass.crashed else busy)

    def _sweep(self, current_pass: Pass, due: Due) -> Due:
        """Challenges every lease that has expired or whose holder is dead, whether or not its hook is due or known."""
        suspects = list(filter(self._guard.may_challenge, due.leases))
        try:
            for lease in suspects:
                current_pass.crashed.update(self._guard.challenge(lease))
        except LockUnavailable as error:
            current_pass.note_failure("a silent holder cannot be checked", error)
        return due._replace(leases=self._guard.leases()) if suspects else due

    def _submit(self, current_pass: Pass, due: Due, names: Collection[str]) -> list[str]:
        """Hands each hook's due events to the engine. Returns the hooks that are busy."""
        assignments, busy, now = [], [], time.monotonic()
        rate_ends = {name: now + (until - due.now) / SECOND for name, until in due.over_rate.items()}
        if rate_ends:
            self._pollers.get().look_again(min(rate_ends.values()) - now)
        worth_waiting = [name for name, ends in rate_ends.items() if ends < current_pass.waits_for_rates]
        for hook in map(due.hooks.__getitem__, dict.fromkeys([*names, *worth_waiting])):
            holders = due.holders_of(hook)
            # The engine knows best whether they can queue up behind this process's runs, which may have just ended.
            if len(holders) < hook.concurrency or any(self._guard.holder().has_held(each.token) for each in holders):
                scope = Scope(hook.name, due.now, due.last_id)
                ends, handed_over = rate_ends.get(hook.name, 0), due.handed_over.get(hook.name, ())
                chosen = due.chosen.get(hook.name)
                assignments.append(Assignment(current_pass, hook, scope, due.locks, now, ends, handed_over, chosen))
            else:
                busy.append(hook.name)
                current_pass.note_busy(hook.name, describe_holders(holders))
        if assignments:
            self._engines.get().submit(assignments)
        return busy

    def _background_pass(self) -> Pass:
        return Pass(self._switch, self._quiet, awaited=False)

    def _await_pass(self, current_pass: Pass, find: Callable[[], Due], *, manual: bool = False) -> Summary:
        refuse_deadlock(self._store, self._registry)
        due, deadline = find(), current_pass.deadline
        try:
            try:
                self._make_pass(current_pass, due, manual=manual)
                if deadline is not None:
                    self._spend_budget(current_pass, find, deadline)
            except StoreUnavailable as error:
                current_pass.note_failure("the pass was cut short", error)
            self._engines.get().wait(current_pass)
            if current_pass.started or current_pass.crashed:
                self._maintenance.finish_groups()
        except BaseException:
            current_pass.interrupted = True
            raise
        self._listeners.wait(_LISTENER_SECONDS)
        for failure in current_pass.failures:
            if isinstance(failure, ConfigurationError):
                raise failure
        return current_pass.summary()

    def _spend_budget(self, current_pass: Pass, find: Callable[[], Due], deadline: float) -> None:
        """Looks again and again, until a look with nothing running starts nothing and has nothing to wait for."""
        engine, started, was_idle = self._engines.get(), 0, True
        while not current_pass.stopped:
            idle = engine.wait(current_pass, min(_LOOK_SECONDS, deadline - time.monotonic()))
            if idle and was_idle and current_pass.started == started:
                grace = self._guard.grace_left(self._guard.leases())
                if current_pass.failures or not grace or time.monotonic() + grace >= deadline:
                    return
                current_pass.sleep(min(grace, _LOOK_SECONDS))
            started, was_idle = current_pass.started, idle
            if not current_pass.stopped:
                self._make_pass(current_pass, find())

    # Stopping

    def stop(self) -> None:
        """No more claims until ``open()``. Safe in a signal handler."""
        self._switch.stopped = True

    def stop_polling(self) -> None:
        self._pollers.get().stop()

    def open(self) -> None:
        if self._switch.stopped:
            self._switch = StopSwitch()
            self.stuck_runs.stay()

    @property
    def stopped(self) -> bool:
        return self._switch.stopped

    @property
    def stuck_runs(self) -> StuckRuns:
        return self._stuck.get()

    def wait(self, seconds: float | None = None) -> bool:
        """For the runs in progress, bar stuck ones. False if time ran out, or the caller is one of them."""
        if is_in_run(self._store):
            return False
        done = self._engines.get().wait(None, seconds)
        self._listeners.wait(_LISTENER_SECONDS)
        return done
