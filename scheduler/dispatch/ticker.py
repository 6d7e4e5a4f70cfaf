"""Triggers a pass at a fixed interval, by the monotonic clock."""

import os
import threading
import time
from collections.abc import Callable

from scheduler.process import start_thread

# How long the thread may outlive stop().
_LONGEST_SLEEP_SECONDS = 0.5


class Ticker:
    def __init__(self, trigger: Callable[[], object]) -> None:
        self._trigger = trigger
        self._mutex = threading.Lock()
        self._stopped: threading.Event | None = None

    def start(self, seconds: float) -> None:
        with self._mutex:
            if self._stopped is None:
                stopped = threading.Event()
                start_thread("ticker", lambda: self._tick(seconds, stopped))
                self._stopped = stopped

    def stop(self) -> None:
        with self._mutex:
            if self._stopped is not None:
                self._stopped.set()
            self._stopped = None

    def _tick(self, seconds: float, stopped: threading.Event) -> None:
        pid, next_at = os.getpid(), time.monotonic()
        # Under gevent this is a greenlet, which lives on in a forked child.
        while not stopped.is_set() and os.getpid() == pid:
            if (left := next_at - time.monotonic()) > 0:
                # Not stopped.wait(): where Python was built without sem_clockwait, that follows the wall clock.
                time.sleep(min(left, _LONGEST_SLEEP_SECONDS))
            else:
                next_at += (-left // seconds + 1) * seconds  # Ticks that were missed count as one.
                self._trigger()
