"""The one way to run a hook.

trigger -> pass: what is due? -> guard: lock and lease -> drain: claim, callbacks, finish
"""

import os
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial

from scheduler.dispatch.declarations import Declarations
from scheduler.dispatch.drain import Drain
from scheduler.dispatch.guard import Guard, describe_holders
from scheduler.dispatch.housekeeping import Housekeeping
from scheduler.dispatch.listeners import Listeners
from scheduler.dispatch.passes import Gate, Outcome, Pass, Task
from scheduler.dispatch.running import CURRENT
from scheduler.dispatch.workers import Workers
from scheduler.errors import ConfigurationError, InvalidInput, LockUnavailable, StoreUnavailable
from scheduler.logs import QuietLog, logger
from scheduler.model import Event, Summary
from scheduler.process import PerProcess, start_thread
from scheduler.registry import Hook, Registry
from scheduler.settings import Settings
from scheduler.store import Store
from scheduler.store.claims import Backlog
from scheduler.store.leases import Lease

OnOutcome = Callable[[Outcome], object]

# Long enough for somebody who waits in cron.lock() to look again, connect and take it.
_GIVE_WAY_SECONDS = 0.3
_LISTENER_SECONDS = 1.0


class Dispatcher:
    def __init__(
        self, store: Store, settings: Settings, registry: Registry, guard: Guard, listeners: Listeners
    ) -> None:
        # For a process that can exit to end a stuck run: it stops claiming when it has one.
        self.stops_when_stuck = False
        self._store = store
        self._settings = settings
        self._registry = registry
        self._guard = guard
        self._listeners = listeners
        self._declarations = Declarations(store)
        self._housekeeping = Housekeeping(store, settings)
        self._workers = PerProcess(lambda: Workers(settings.threads, self._serve))
        self._looking = PerProcess(threading.Lock)
        self._gate = Gate()
        self._quiet = QuietLog()

    # Triggers

    def run_due(self, *, hooks: Collection[str] | None = None, on_outcome: OnOutcome | None = None) -> Summary:
        """One pass, waited for. ``hooks`` narrows it."""
        return self._await(partial(self._make_pass, only=hooks), on_outcome)

    def run_now(self, events: Sequence[Event], *, on_outcome: OnOutcome | None = None) -> Summary:
        """These events, due or not, through the same guard and claim."""
        chosen: dict[str, list[int]] = {}
        for event in events:
            if event.hook not in self._registry.hooks:
                raise InvalidInput(f"this process has no callback for hook {event.hook!r}")
            chosen.setdefault(event.hook, []).append(event.id)
        return self._await(partial(self._make_pass, chosen=chosen), on_outcome)

    def trigger(self, instead: Callable[[], object] | None = None) -> bool:
        """Starts a pass in the background, unless one is still looking. It does no I/O and never raises."""
        looking = self._looking.get()
        if self._gate.closed or not looking.acquire(blocking=False):
            return False
        during = Pass(self._gate, self._quiet, awaited=False)

        def look() -> None:
            try:
                self._make_pass(during) if instead is None else instead()
            except Exception as error:
                during.note_failure("nothing can run", error)
            finally:
                looking.release()

        try:
            start_thread("pass", look)
        except RuntimeError:  # The interpreter is shutting down.
            looking.release()
            return False
        return True

    def find_work(self) -> tuple[dict[str, int], list[Lease]]:
        """A pass that runs nothing. Returns the first due time of each hook that is due and free, and the leases."""
        hooks = self._registry.hooks
        now, leases, due, _ = self._survey(hooks)
        during = Pass(self._gate, self._quiet, awaited=False)
        leases = self._sweep(during, leases)
        self._housekeeping.tend(hooks, now, during)
        free = {name: at for name, at in due.items() if len(_holders(hooks[name], leases)) < hooks[name].concurrency}
        return free, leases

    # Stopping

    def stop(self) -> None:
        """No more claims until ``open()``. Safe in a signal handler."""
        self._gate.closed = True

    def open(self) -> None:
        if self._gate.closed:
            self._gate = Gate()

    @property
    def stopped(self) -> bool:
        return self._gate.closed

    @property
    def has_stuck_run(self) -> bool:
        return self._workers.get().any_stuck()

    def wait(self, seconds: float | None = None) -> bool:
        """For the runs in progress, bar stuck ones. False if time ran out."""
        done = self._workers.get().wait(None, seconds)
        self._listeners.wait(_LISTENER_SECONDS)
        return done

    # A pass

    def _await(self, make_pass: Callable[[Pass], None], on_outcome: OnOutcome | None) -> Summary:
        self._refuse_deadlock()
        during = Pass(self._gate, QuietLog(), awaited=True, on_outcome=on_outcome)
        workers = self._workers.get()
        try:
            try:
                make_pass(during)
            except StoreUnavailable as error:
                if not during.begun:
                    raise
                during.note_failure("the pass was cut short", error)
            workers.wait(during)
        except BaseException:
            during.interrupted = True
            raise
        self._listeners.wait(_LISTENER_SECONDS)
        for failure in during.failures:
            if isinstance(failure, ConfigurationError):
                raise failure
        return during.summary()

    def _make_pass(
        self, during: Pass, only: Collection[str] | None = None, chosen: Mapping[str, list[int]] | None = None
    ) -> None:
        hooks = self._registry.hooks
        now, leases, due, last_id = self._survey(hooks, only, chosen)
        during.begun = True
        tasks = [
            Task(during, hooks[name], Backlog(name, now, last_id), None if chosen is None else chosen[name])
            for name in sorted(due, key=due.__getitem__)
        ]
        leases = self._sweep(during, leases)
        busy = self._dispatch(during, tasks, leases)
        self._housekeeping.tend(hooks, now, during)
        # Nobody may come after a one-shot trigger, so it sees a takeover through itself.
        if during.awaited and (grace := self._guard.grace_left(leases)):
            self._sleep(during, grace)
            self._dispatch(during, busy, self._sweep(during, self._guard.leases()))

    def _survey(
        self, hooks: Mapping[str, Hook], only: Collection[str] | None = None, chosen: Collection[str] | None = None
    ) -> tuple[int, list[Lease], Mapping[str, int], int]:
        """The time, the leases, each due hook's first due time, and the newest event's id."""
        store = self._store
        self._declarations.reconcile(hooks)
        with store.session() as session:
            now, leases = store.now(session), store.leases.read(session)
            wanted = hooks if only is None else hooks.keys() & only
            due = store.hooks.earliest_due(session, wanted, now) if chosen is None else dict.fromkeys(chosen, 0)
            last_id = store.claims.last_event_id(session) if due else 0
        return now, leases, due, last_id

    def _sweep(self, during: Pass, leases: list[Lease]) -> list[Lease]:
        """Challenges every expired lease, whether or not its hook is due or known. Returns those that stand."""
        expired = [lease for lease in leases if lease.expired]
        for lease in expired:
            try:
                during.count("crashed", self._guard.challenge(lease))
            except LockUnavailable as error:
                during.note_failure("a silent holder cannot be checked", error)
                break
        return self._guard.leases() if expired else leases

    def _dispatch(self, during: Pass, tasks: Sequence[Task], leases: Sequence[Lease]) -> list[Task]:
        """Returns the tasks whose hooks are busy."""
        workers, busy = self._workers.get(), []
        for task in tasks:
            hook = task.hook
            holders = _holders(hook, leases)
            # A background pass queues up behind its own process, which then gives way.
            free = len(holders) < hook.concurrency or (not during.awaited and workers.holds(hook.lock_name))
            if not (free and workers.submit(task)):
                busy.append(task)
                during.note_busy(hook.name, describe_holders(holders) if holders else f"this process ({os.getpid()})")
        return busy

    def _serve(self, task: Task) -> bool:
        """In a worker's thread. Returns True if the task gave way with work left."""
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
                drain = Drain(
                    self._store, self._settings, self._registry, self._listeners, self._workers.get(),
                    partial(self._write_off, task), task, hold,
                )  # fmt: skip
                drain.run()
            finally:
                during.count("crashed", self._guard.release(hold))
        except Exception as error:
            during.note_failure(f"hook {hook.name!r} stays due", error)
            return False
        if drain.gave_way:
            during.served.discard(hook.name)
        if drain.wanted:
            self._sleep(during, _GIVE_WAY_SECONDS)
        return drain.gave_way

    def _write_off(self, task: Task) -> None:
        if self.stops_when_stuck:
            self.stop()
            logger.error("stopping once the healthy runs have ended, to end the stuck run of %r", task.hook.name)
        task.during.stuck.append(task.hook.name)
        task.during.count("timed_out")
        self._workers.get().write_off(task)

    def _sleep(self, during: Pass, seconds: float) -> None:
        until = time.monotonic() + seconds
        while not during.stopped and (left := until - time.monotonic()) > -0.01:
            time.sleep(min(max(left, 0.01), 0.1))

    def _refuse_deadlock(self) -> None:
        run = CURRENT.get()
        if run is not None and run._store is self._store:
            raise ConfigurationError("a callback cannot wait for a pass: the pass may need the callback's thread")
        if (loop := self._registry.loop) is not None:
            import asyncio

            with suppress(RuntimeError):
                if asyncio.get_running_loop() is loop:
                    raise ConfigurationError(
                        "run_due() would block the event loop that async callbacks need: "
                        "use await asyncio.to_thread(cron.run_due)"
                    )


def _holders(hook: Hook, leases: Sequence[Lease]) -> list[Lease]:
    return [lease for lease in leases if lease.name == hook.lock_name and lease.slot < hook.concurrency]
