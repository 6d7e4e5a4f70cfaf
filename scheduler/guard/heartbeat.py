"""The threads that renew a process's leases and locks, and that keep its connection open while it has work."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence, Sized
from functools import partial

from scheduler.errors import LockUnavailable, SchedulerError, StoreUnavailable
from scheduler.store.connection.shared import SharedConnection
from scheduler.system.forks import start_thread
from scheduler.system.logs import QuietLog

# The connection is kept this long after the last slot, since the next run often follows soon.
_IDLE_SECONDS = 5.0


class Heartbeat:
    def __init__(
        self,
        seconds: float,
        renewals: Sequence[Callable[[], None]],
        slots: Sized,
        connections: Sequence[SharedConnection],
    ) -> None:
        self._seconds = seconds
        self._renewals = renewals
        self._slots = slots
        self._connections = connections
        self._mutex = threading.Lock()
        self._stopped: threading.Event | None = None
        self._needed_at = 0.0
        self._quiet = QuietLog()

    def start(self) -> None:
        """Call it after a slot has been added. It does nothing if the threads are running."""
        self._needed_at = time.monotonic()
        with self._mutex:
            if self._stopped is not None:
                return
            stopped = threading.Event()
            try:
                for renew in self._renewals:
                    start_thread("heartbeat", partial(self._beat, renew, stopped))
            except RuntimeError as error:
                stopped.set()
                raise SchedulerError(f"the heartbeat cannot start: {error}") from None
            self._stopped = stopped
        for connection in self._connections:
            connection.keep()

    def stop_if_idle(self) -> None:
        with self._mutex:
            if self._slots or self._stopped is None:
                return
            self._stopped.set()
            self._stopped = None
        for connection in self._connections:
            connection.let_go()

    def _beat(self, renew: Callable[[], None], stopped: threading.Event) -> None:
        pid, pause = os.getpid(), self._seconds
        while True:
            time.sleep(pause)  # Not stopped.wait(), which follows the wall clock on some builds of Python.
            # Under gevent this is a greenlet, which lives on in a forked child.
            if stopped.is_set() or os.getpid() != pid:
                return
            pause = self._seconds
            if self._slots:
                self._needed_at = time.monotonic()
                if not self._succeeds(renew):
                    pause /= 4
            elif time.monotonic() - self._needed_at > _IDLE_SECONDS:
                self.stop_if_idle()

    def _succeeds(self, renew: Callable[[], None]) -> bool:
        try:
            renew()
        except Exception as error:  # The heartbeat must outlive any failure, a user's lock's too.
            unexpected = not isinstance(error, StoreUnavailable | LockUnavailable)
            message = "a heartbeat failed and will try again: %s"
            self._quiet.log(renew, logging.WARNING, message, error, traceback=unexpected)
            return False
        return True
