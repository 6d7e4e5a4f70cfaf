"""Runs that outlive their timeout and the grace. Only the end of the process can end them.

A process that will exit for that must wait for its healthy runs anyway, so other hooks go on until those have
ended. Runs that start meanwhile do not put the moment off, or a busy process would never get there.
"""

from collections.abc import Callable

from scheduler.dispatch.active_run import ActiveRun
from scheduler.system.logs import logger


class StuckRuns:
    def __init__(self, stop_claiming: Callable[[], None]) -> None:
        self.process_can_exit = False
        self.process_must_exit = False
        self._stop_claiming = stop_claiming
        self._runs: list[ActiveRun] = []
        self._awaited: list[ActiveRun] | None = None

    def __bool__(self) -> bool:
        return bool(self._runs)

    def add(self, run: ActiveRun, healthy: list[ActiveRun]) -> None:
        self._runs.append(run)
        run.backlog.current_pass.stuck.append(run.hook.name)
        run.backlog.current_pass.counts["timed_out"] += 1
        if self.process_can_exit:
            self.process_must_exit = True
            if self._awaited is None:
                self._awaited = healthy
            logger.error("stopping once the healthy runs have ended, to end the stuck run of %r", run.hook.name)

    def stop_claiming_if_due(self) -> None:
        if self._awaited is not None and all(run.stuck or run.ended_at for run in self._awaited):
            self._awaited = None
            self._stop_claiming()

    def forget_recorded(self) -> None:
        if self._runs:
            self._runs = [run for run in self._runs if run.recorded is None]
