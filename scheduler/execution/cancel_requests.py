"""Tells this process's runs that somebody has asked to cancel them."""

import logging
import os
import threading
import time
from contextlib import suppress

from scheduler.errors import SchedulerError
from scheduler.execution.current_run import CurrentRun
from scheduler.store import Store
from scheduler.system.forks import start_thread
from scheduler.system.logs import QuietLog


class CancelRequests:
    """One query a heartbeat serves all the runs. A short run costs only its entry in ``runs``."""

    def __init__(self, store: Store) -> None:
        self.runs: dict[int, CurrentRun] = {}
        self._store = store
        self._polling = threading.Lock()  # Held by the thread, for as long as it lives.
        self._quiet = QuietLog()

    def watch(self, run: CurrentRun) -> None:
        """The caller takes it out of ``runs`` when it has ended."""
        self.runs[run.id] = run
        if not self._polling.locked() and self._polling.acquire(blocking=False):
            try:
                start_thread("cancels", self._poll)
            except RuntimeError:  # The next run tries again.
                self._polling.release()

    def tell(self, run_id: int) -> None:
        if (run := self.runs.get(run_id)) is not None:
            run._cancel_requested = True

    def _poll(self) -> None:
        pid = os.getpid()
        while True:
            time.sleep(self._store.heartbeat)
            if os.getpid() != pid:  # Under gevent this is a greenlet, which lives on in a forked child.
                return
            if ids := list(self.runs):
                with suppress(Exception):  # It must outlive a log handler that raises.
                    self._read(ids)
            else:
                self._polling.release()
                # A run that came just now found the lock held, and counts on us.
                if not self.runs or not self._polling.acquire(blocking=False):
                    return

    def _read(self, ids: list[int]) -> None:
        try:
            for run_id in self._store.read(lambda session: self._store.run_details.cancel_requested(session, ids)):
                self.tell(run_id)
        except SchedulerError as error:
            self._quiet.log("read", logging.INFO, "requests to cancel runs cannot be read just now: %s", error)
