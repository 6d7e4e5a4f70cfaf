"""Runs that outlive their timeout and the grace. Only the end of the process can end them.

A process that will exit for that cuts no healthy run short, and does not stand idle for a long one either. Other
hooks go on until the runs in progress have ended. Then it *drains*: it starts nothing for a moment, and exits if
the runs that started meanwhile end in that time. Otherwise it goes on, and drains again when those have ended.
"""

import math
import time
from collections.abc import Callable, Collection

from scheduler.dispatch.lane import ActiveRun
from scheduler.system.logs import logger

# Each drain is twice as long as the last, so that a process which is never idle gets to exit too.
_FIRST_DRAIN_SECONDS = 5.0
_LONGEST_DRAIN_SECONDS = 60.0


class StuckRuns:
    def __init__(self, stop_claiming: Callable[[], None]) -> None:
        self.process_can_exit = False
        self.process_must_exit = False
        self.drain_ends = math.inf  # on the monotonic clock
        self._stop_claiming = stop_claiming
        self._runs: list[ActiveRun] = []
        self._awaited: list[ActiveRun] | None = None  # None unless the process is on its way out.
        self._drain_seconds = _FIRST_DRAIN_SECONDS

    def __bool__(self) -> bool:
        return bool(self._runs)

    @property
    def draining(self) -> bool:
        return self.drain_ends != math.inf

    def add(self, run: ActiveRun, runs: Collection[ActiveRun]) -> None:
        run.stuck = True
        self._runs.append(run)
        run.current_pass.stuck.append(run.hook.name)
        run.current_pass.counts["timed_out"] += 1
        if self.process_can_exit:
            self.process_must_exit = True
            if self._awaited is None:
                self._awaited = _healthy(runs)
            logger.error("stopping once the healthy runs have ended, to end the stuck run of %r", run.hook.name)

    def move_towards_exit(self, runs: Collection[ActiveRun]) -> None:
        if self._awaited is None or _healthy(self._awaited):
            return
        if not _healthy(runs):
            self._awaited, self.drain_ends = None, math.inf
            self._stop_claiming()
        elif not self.draining:
            self.drain_ends = time.monotonic() + self._drain_seconds
            self._drain_seconds = min(2 * self._drain_seconds, _LONGEST_DRAIN_SECONDS)
        elif time.monotonic() >= self.drain_ends:
            self._awaited, self.drain_ends = _healthy(runs), math.inf

    def stay(self) -> None:
        """The process has been told to go on after all."""
        self.process_must_exit, self._awaited, self.drain_ends = False, None, math.inf

    def forget_recorded(self, unrecorded: Collection[ActiveRun]) -> None:
        self._runs = [run for run in self._runs if run in unrecorded]


def _healthy(runs: Collection[ActiveRun]) -> list[ActiveRun]:
    return [run for run in runs if not (run.stuck or run.ended_at)]
