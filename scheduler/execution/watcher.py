"""Watches all the runs of a process: their timeouts, their progress, and requests to cancel them.

One thread keeps the time, and never touches the store. It sends other threads on errands there, one of each kind at
a time, so a write that waits delays neither a deadline nor a cancel.
"""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from scheduler.domain.settings import Settings
from scheduler.errors import SchedulerError
from scheduler.execution.notifications import Listeners
from scheduler.execution.run_state import RunState
from scheduler.store import Store
from scheduler.system.forks import start_thread
from scheduler.system.logs import QuietLog

_TICK_SECONDS = 0.1


class Watcher:
    """A run that ends within a tick costs only its entry in a dict."""

    def __init__(self, store: Store, settings: Settings, listeners: Listeners, *, reads_cancels: bool = True) -> None:
        self._store = store
        self._settings = settings
        self._listeners = listeners
        self._reads_cancels = reads_cancels
        self._tick = min(_TICK_SECONDS, settings.heartbeat / 2)
        self._runs: dict[RunState, bool] = {}  # Whether its timeout is ours to keep.
        self._ticking = threading.Lock()  # Held by the thread, for as long as it lives.
        self._mutex = threading.Lock()  # So that no run is called stuck once it has ended.
        self._errands: dict[str, float] = {}  # When each kind may start again; never, while one is under way.
        self._quiet = QuietLog()

    def watch(self, run: RunState, *, timeout: bool) -> None:
        self._runs[run] = timeout
        if not self._ticking.locked() and self._ticking.acquire(blocking=False):
            try:
                start_thread("watcher", self._keep_time)
            except RuntimeError:  # The run still knows its deadline, its end stores its progress, and the next retries.
                self._ticking.release()

    def release(self, run: RunState) -> None:
        """No write of ours comes after this."""
        with run.writing, self._mutex:
            self._runs.pop(run, None)

    def tell_cancelled(self, run_id: int) -> None:
        for run in list(self._runs):
            if run.id == run_id:
                run.cancel_requested = True

    # Keeping the time

    def _keep_time(self) -> None:
        pid = os.getpid()
        while True:
            time.sleep(self._tick)
            if os.getpid() != pid:  # Under gevent this is a greenlet, which lives on in a forked child.
                return
            if self._runs:
                with suppress(Exception):  # It must outlive a log handler that raises.
                    self._look(time.monotonic())
            else:
                self._ticking.release()
                # A run that came just now found the lock held, and counts on us.
                if not self._runs or not self._ticking.acquire(blocking=False):
                    return

    def _look(self, now: float) -> None:
        runs, beat = self._runs.copy(), self._settings.heartbeat
        for run, timed in runs.items():
            if timed and not run.stuck and (deadline := run.deadline) is not None and now >= deadline:
                self._keep_deadline(run, now - deadline)
        if unrecorded := [run for run in runs if run.overdue and not run.timeout_recorded]:
            self._send("timeouts", self._record_timeouts, unrecorded, pause=beat / 10)
        lasting = [run for run in runs if now - run.began >= self._tick]
        for run in lasting:
            if run.offspring is not None:
                run.offspring.look()
        if reporting := [run for run in lasting if run.progress is not None or run.read_output is not None]:
            self._send("progress", self._write_reports, reporting, pause=beat / 2)
        if self._reads_cancels and (older := [run for run in lasting if now - run.began >= beat]):
            self._send("cancels", self._read_cancels, older, pause=beat)

    def _keep_deadline(self, run: RunState, late: float) -> None:
        """A thread cannot be killed, so we can only record, tell and report."""
        # A stuck run may end the process, so the record of its timeout gets a little longer.
        patience = self._settings.grace + (0 if run.timeout_recorded else self._settings.heartbeat)
        if not run.overdue:
            run.overdue = True
            run.log(logging.ERROR, "has timed out and was told to stop")
        elif late >= patience:
            with self._mutex:
                if run in self._runs:
                    run.stuck = True
                    run.on_stuck()
            if run.stuck:
                run.log(logging.ERROR, "is stuck: its hook stays guarded until it returns or its process ends")

    def _send(self, kind: str, errand: Callable[[list[RunState]], None], runs: list[RunState], pause: float) -> None:
        def go() -> None:
            try:
                errand(runs)
            finally:
                self._errands[kind] = time.monotonic() + pause

        if time.monotonic() >= self._errands.get(kind, 0):
            self._errands[kind] = math.inf
            try:
                start_thread(kind, go)
            except RuntimeError:
                self._errands[kind] = 0

    # Errands

    def _record_timeouts(self, runs: list[RunState]) -> None:
        for run in runs:
            with self._asking_store("a timeout is not recorded yet", logging.INFO), run.writing:
                if run in self._runs and self._store.runs.mark_timed_out(run.id, run.start.token, run.timeout_message):
                    run.timeout_recorded = True
                    self._listeners.notify("timed_out", run.id, run.hook.name)

    def _write_reports(self, runs: list[RunState]) -> None:
        for run in runs:
            with self._asking_store("a run's progress is not stored yet", logging.WARNING), run.writing:
                if run in self._runs and (report := run.report()) != run.reported:
                    with self._store.session() as session:
                        if self._store.runs.still_open(session, run.id, run.start.token):
                            self._store.run_details.put(
                                session, run.id, report | {"reported_at": self._store.now(session)}
                            )
                    run.reported = report

    def _read_cancels(self, runs: list[RunState]) -> None:
        with self._asking_store("requests to cancel runs cannot be read just now", logging.INFO):
            with self._store.session() as session:
                requested = self._store.run_details.cancel_requested(session, [run.id for run in runs])
            for run_id in requested:
                self.tell_cancelled(run_id)

    @contextmanager
    def _asking_store(self, otherwise: str, level: int) -> Iterator[None]:
        try:
            yield
        except SchedulerError as error:
            self._quiet.log(otherwise, level, "%s: %s", otherwise, error)
