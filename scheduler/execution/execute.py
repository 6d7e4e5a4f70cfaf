"""The one way in which a claimed run is called."""

from collections.abc import Callable, Sequence

from scheduler.domain.model import Event
from scheduler.domain.registry import Hook, Registry
from scheduler.domain.settings import Settings
from scheduler.execution.calling import call_hook, failure
from scheduler.execution.notifications import Listeners
from scheduler.execution.offspring import Offspring
from scheduler.execution.run_state import Ending, RunState
from scheduler.execution.watcher import Watcher
from scheduler.guard.held_slot import HeldSlot
from scheduler.store import Store
from scheduler.store.claim_statements import RunStart
from scheduler.system.forks import PerProcess


class Executor:
    def __init__(self, store: Store, settings: Settings, registry: Registry, listeners: Listeners) -> None:
        self._store = store
        self._settings = settings
        self._registry = registry
        self._watchers = PerProcess(lambda: Watcher(store, settings, listeners))

    def execute(
        self,
        run_id: int,
        hook: Hook,
        event: Event,
        start: RunStart,
        slots: Sequence[HeldSlot],
        *,
        origin_id: int | None,
        stopping: Callable[[], bool],
        save_checkpoint: Callable[[str], bool] | None,
        on_stuck: Callable[[], None],
    ) -> Ending:
        """Returns once nothing of the run is alive. RunState says what the arguments mean."""
        run = RunState(self._store, self._registry, run_id, hook, event, start, slots, origin_id, stopping, on_stuck)
        run.save_checkpoint = save_checkpoint
        watcher = self._watchers.get()
        # Under test, a child process would see neither the test's database nor its mocks.
        in_thread = hook.command is None and (not hook.isolate or self._registry.under_test())

        watcher.watch(run, timeout=in_thread)  # A process has a supervisor for its timeout.
        try:
            ending = self._call_in_thread(run) if in_thread else self._call_process(run)
        except BaseException as error:  # Ours, not the callback's. The run is claimed, so it must be recorded.
            ending = failure(error)
        late = in_thread and start.deadline_at is not None and run.timed_out()
        watcher.release(run)

        if late or run.timeout_recorded:
            ending = ending.cut_short("timed_out", run.timeout_message)._replace(announced=run.timeout_recorded)
        if run.cancel_requested:
            ending = Ending("cancelled", ending.released().message)
        # Its last progress and output go with its finish, so a short run has no write of its own.
        if (details := run.report()) or run.checkpointed:
            ending = ending._replace(details=details)
        return ending._replace(fenced=True) if run.fenced else ending

    def cancel(self, run_id: int) -> bool | None:
        """Returns as ``RunDetails.request_cancel`` does. A run in this very process is told at once."""
        if requested := self._store.run_details.request_cancel(run_id):
            self._watchers.get().tell_cancelled(run_id)
        return requested

    def _call_in_thread(self, run: RunState) -> Ending:
        run.offspring = Offspring(run.slots[0].liveness_descriptors)
        try:
            return call_hook(run)
        finally:
            run.offspring.close(self._settings.grace)

    def _call_process(self, run: RunState) -> Ending:
        from scheduler.execution.process.running import run_process

        return run_process(run, self._settings)
