"""The one way to run a hook.

trigger -> pass: what is due? -> guard: lock and lease -> drain: claim, callbacks, finish
"""

import os
from collections.abc import Callable, Collection, Sequence
from functools import partial

from scheduler.dispatch.drain import Drain
from scheduler.dispatch.due import Due, Finder, holders_of
from scheduler.dispatch.lookout import Lookout
from scheduler.dispatch.passes import Gate, OnOutcome, Pass, Task
from scheduler.dispatch.stuck_exit import StuckExit
from scheduler.dispatch.workers import Workers
from scheduler.errors import ConfigurationError, InvalidInput, LockUnavailable, StoreUnavailable
from scheduler.execution.calling import is_in_run, refuse_deadlock
from scheduler.execution.listeners import Listeners
from scheduler.guard.guard import Guard, describe_holders
from scheduler.logs import QuietLog, logger
from scheduler.maintenance.housekeeping import Housekeeping
from scheduler.model import Event, Summary
from scheduler.process import PerProcess
from scheduler.registry import Registry
from scheduler.settings import Settings
from scheduler.store import Store
from scheduler.store.leases import Lease

# Long enough for somebody who waits in cron.lock() to look again, connect and take it.
_GIVE_WAY_SECONDS = 0.3
_LISTENER_SECONDS = 1.0


class Dispatcher:
    def __init__(
        self, store: Store, settings: Settings, registry: Registry, guard: Guard, listeners: Listeners
    ) -> None:
        # For a process that can exit to end a stuck run: StuckExit says when it then stops claiming.
        self.stops_when_stuck = False
        self.stopped_for_stuck = False
        self._store = store
        self._registry = registry
        self._guard = guard
        self._listeners = listeners
        self._finder = Finder(store, settings, registry)
        self._housekeeping = Housekeeping(store, settings)
        self._drain = partial(Drain, store, settings, registry, listeners)
        self._workers = PerProcess(lambda: Workers(settings.threads, self._serve))
        self._lookout = PerProcess(Lookout)
        self._stuck_exit = PerProcess(lambda: StuckExit(self.stop))
        self._gate = Gate()
        self._quiet = QuietLog()

    # Triggers

    def run_due(self, *, hooks: Collection[str] | None = None, on_outcome: OnOutcome | None = None) -> Summary:
        """One pass, waited for. ``hooks`` narrows it."""
        return self._await_pass(partial(self._finder.due, hooks), on_outcome)

    def run_now(self, events: Sequence[Event], *, on_outcome: OnOutcome | None = None) -> Summary:
        """These events, due or not, through the same guard and claim."""
        for event in events:
            if event.hook not in self._registry.hooks:
                raise InvalidInput(f"this process has no callback for hook {event.hook!r}")
        return self._await_pass(partial(self._finder.chosen, events), on_outcome)

    def trigger(self, instead: Callable[[], object] | None = None, *, run_again_if_busy: bool = False) -> bool:
        """Starts a pass in the background. It does no I/O and never raises.

        One that is still looking may have read the store too early for the caller:
        ``run_again_if_busy`` has another follow it.
        """
        during = self._background_pass()

        def look() -> None:
            try:
                self._make_pass(during, self._finder.due()) if instead is None else instead()
            except Exception as error:
                during.note_failure("nothing can run", error)

        return not during.stopped and self._lookout.get().send(look, run_again_if_busy=run_again_if_busy)

    def find_work(self) -> Due:
        """A pass that runs nothing, for a trigger that leaves the running to a child process."""
        during, due = self._background_pass(), self._finder.due()
        due = due._replace(leases=self._sweep(during, due.leases))
        self._housekeeping.tend(due.known, due.now, during)
        return due

    # A pass

    def _make_pass(self, during: Pass, due: Due) -> None:
        leases = self._sweep(during, due.leases)
        busy = self._dispatch(during, due.tasks(during), leases)
        self._housekeeping.tend(due.known, due.now, during)
        # Nobody may come after a one-shot trigger, so it sees a takeover through itself.
        if during.awaited and (grace := self._guard.grace_left(leases)):
            during.sleep(grace)
            self._dispatch(during, busy, self._sweep(during, self._guard.leases()))

    def _sweep(self, during: Pass, leases: list[Lease]) -> list[Lease]:
        """Challenges every expired lease, whether or not its hook is due or known. Returns those that stand."""
        expired = [lease for lease in leases if lease.expired]
        try:
            for lease in expired:
                during.crashed.update(self._guard.challenge(lease))
        except LockUnavailable as error:
            during.note_failure("a silent holder cannot be checked", error)
        return self._guard.leases() if expired else leases

    def _dispatch(self, during: Pass, tasks: Sequence[Task], leases: Sequence[Lease]) -> list[Task]:
        """Hands each task to a thread, which serves it. Returns those whose hooks are busy."""
        workers, busy = self._workers.get(), []
        for task in tasks:
            hook = task.hook
            holders = holders_of(hook, leases)
            # A background pass queues up behind its own process, which then gives way.
            free = len(holders) < hook.concurrency or (not during.awaited and workers.holds(hook.lock_name))
            if not (free and workers.submit(task)):
                busy.append(task)
                during.note_busy(hook.name, describe_holders(holders) if holders else f"this process ({os.getpid()})")
        return busy

    def _serve(self, task: Task) -> bool:
        """Guard, drain, release. Returns True if the task gave way with work left."""
        during, hook = task.during, task.hook
        if during.stopped:
            return False
        try:
            hold = self._guard.acquire(hook.lock_name, range(hook.concurrency))
            if hold is None:
                during.note_busy(hook.name, describe_holders(self._guard.leases(hook.lock_name)))
                return False
            try:
                during.served.add(hook.name)
                on_stuck = partial(self._write_off, task)
                drain = self._drain(self._workers.get(), self._stuck_exit.get(), on_stuck, task, hold)
                drain.run()
            finally:
                during.crashed.update(self._guard.release(hold))
        except Exception as error:
            during.note_failure(f"hook {hook.name!r} stays due", error)
            return False
        if drain.gave_way:
            during.served.discard(hook.name)
        if drain.wanted:
            during.sleep(_GIVE_WAY_SECONDS)
        return drain.gave_way

    def _background_pass(self) -> Pass:
        return Pass(self._gate, self._quiet, awaited=False)

    def _await_pass(self, find: Callable[[], Due], on_outcome: OnOutcome | None) -> Summary:
        refuse_deadlock(self._store, self._registry)
        during, due = Pass(self._gate, QuietLog(), awaited=True, on_outcome=on_outcome), find()
        try:
            try:
                self._make_pass(during, due)
            except StoreUnavailable as error:
                during.note_failure("the pass was cut short", error)
            self._workers.get().wait(during)
        except BaseException:
            during.interrupted = True
            raise
        self._listeners.wait(_LISTENER_SECONDS)
        for failure in during.failures:
            if isinstance(failure, ConfigurationError):
                raise failure
        return during.summary()

    # Stopping

    def stop(self) -> None:
        """No more claims until ``open()``. Safe in a signal handler."""
        self._gate.closed = True

    def open(self) -> None:
        if self._gate.closed:
            self._gate, self.stopped_for_stuck = Gate(), False

    @property
    def stopped(self) -> bool:
        return self._gate.closed

    @property
    def has_stuck_run(self) -> bool:
        return self._workers.get().any_stuck()

    def wait(self, seconds: float | None = None) -> bool:
        """For the runs in progress, bar stuck ones. False if time ran out, or the caller is one of them."""
        if is_in_run(self._store):
            return False
        done = self._workers.get().wait(None, seconds)
        self._listeners.wait(_LISTENER_SECONDS)
        return done

    def _write_off(self, task: Task, run_id: int) -> None:
        if self.stops_when_stuck:
            self.stopped_for_stuck = True
            self._stuck_exit.get().ended(run_id, stuck=True)
            logger.error("stopping once the healthy runs have ended, to end the stuck run of %r", task.hook.name)
        task.during.stuck.append(task.hook.name)
        task.during.count("timed_out")
        self._workers.get().write_off(task)
