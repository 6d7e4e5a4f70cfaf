"""Watches a run that has a timeout. A thread cannot be killed, so it can only record, tell and report."""

import logging
import math
import threading
from collections.abc import Callable

from scheduler.domain.settings import Settings
from scheduler.domain.times import SECOND, describe_duration
from scheduler.errors import SchedulerError
from scheduler.execution.current_run import CurrentRun
from scheduler.execution.listeners import Listeners
from scheduler.store import Store
from scheduler.system.forks import start_thread
from scheduler.system.logs import logger


class TimeoutWatcher:
    def __init__(
        self,
        store: Store,
        settings: Settings,
        listeners: Listeners,
        run: CurrentRun,
        timeout: int,
        on_stuck: Callable[[], None],
    ) -> None:
        self.message = f"The run passed its timeout of {describe_duration(timeout)}."
        self.announced = False
        self._store = store
        self._settings = settings
        self._listeners = listeners
        self._run = run
        self._ended = threading.Event()
        self._thread = self._start(lambda: self._watch(timeout / SECOND, on_stuck))

    def end(self) -> None:
        """After this, ``announced`` no longer changes."""
        self._ended.set()
        if self._thread is not None:
            self._thread.join()

    def _start(self, target: Callable[[], None]) -> threading.Thread | None:
        """The event is claimed, so it runs even with no thread to spare. It still knows its own deadline."""
        try:
            return start_thread("timeout", target)
        except RuntimeError as error:
            self._log(logging.WARNING, f"can be recorded as timed out only once it ends: {error}")
            return None

    def _watch(self, timeout: float, on_stuck: Callable[[], None]) -> None:
        parts = math.ceil(timeout / threading.TIMEOUT_MAX)  # On Windows, no wait may pass 49 days.
        if any(self._ended.wait(timeout / parts) for _ in range(parts)):
            return
        self._log(logging.ERROR, "has timed out and was told to stop")
        # Apart from the recording, which the run's own open transaction can hold up.
        recorder = self._start(self._record)
        if not self._ended.wait(self._settings.grace):
            if recorder is not None:
                recorder.join(self._settings.heartbeat)  # The process may be about to exit.
            self._log(logging.ERROR, "is stuck: its hook stays guarded until it returns or its process ends")
            on_stuck()
        if recorder is not None:
            recorder.join()

    def _record(self) -> None:
        while True:
            try:
                self.announced = self._store.runs.mark_timed_out(self._run.id, self._run._token, self.message)
            except SchedulerError as error:
                self._log(logging.DEBUG, f"is not yet recorded as timed out: {error}")
            if self.announced:
                self._listeners.notify("timed_out", self._run.id, self._run.hook)
            if self.announced or self._ended.wait(self._settings.heartbeat):
                return

    def _log(self, level: int, news: str) -> None:
        run = self._run
        logger.log(level, "run %d of %r %s", run.id, run.hook, news, extra={"run_id": run.id, "hook": run.hook})
