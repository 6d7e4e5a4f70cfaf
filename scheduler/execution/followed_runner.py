"""What surrounds every runner: it watches for a request to cancel the run, and collects the run's last report."""

from collections.abc import Callable

from scheduler.domain.registry import Hook
from scheduler.execution.cancel_requests import CancelRequests
from scheduler.execution.current_run import CurrentRun
from scheduler.execution.runner import Ending, Runner
from scheduler.store import Store
from scheduler.system.forks import PerProcess


class FollowedRunner:
    def __init__(self, store: Store, runner: Runner) -> None:
        self._store = store
        self._runner = runner
        self._cancels = PerProcess(lambda: CancelRequests(store))

    def cancel(self, run_id: int) -> bool | None:
        """Returns as ``RunDetails.request_cancel`` does. A run in this very process is told at once."""
        if requested := self._store.run_details.request_cancel(run_id):
            self._cancels.get().tell(run_id)
        return requested

    def run(self, hook: Hook, run: CurrentRun, on_stuck: Callable[[], None]) -> Ending:
        cancels = self._cancels.get()
        cancels.watch(run)
        try:
            ending = self._runner.run(hook, run, on_stuck)
        finally:
            cancels.runs.pop(run.id, None)
            details = {} if run._report is None else run._report.close()
        if run._cancel_requested:
            ending = ending._replace(status="cancelled", exception=None, may_retry=False, snooze=None, announced=False)
        if ending.result is not None:
            details["result"] = ending.result
        if ending.output is not None:
            details["output"] = self._store.storable(ending.output)
        if ending.exit_code is not None:
            details["exit_code"] = ending.exit_code
        return ending._replace(details=details) if details or run._checkpointed else ending
