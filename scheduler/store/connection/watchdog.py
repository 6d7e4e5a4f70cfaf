"""Ends a statement that gets no answer.

Drivers wait for ever on a silent socket, and psycopg has no read timeout at all. Shutting the socket down
turns the wait into an ordinary lost connection, with any driver.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from scheduler.system.forks import start_thread
from scheduler.system.platforms import interrupt_socket

_ROUND_SECONDS = 0.5
_IDLE_ROUNDS = 10


class Watchdog:
    def __init__(self, descriptor: Callable[[Any], int | None]) -> None:
        self._descriptor = descriptor
        self._waiting: dict[Any, float] = {}
        self._mutex = threading.Lock()
        self._running = False

    def watch(self, raw: Any, seconds: float) -> None:
        with self._mutex:
            self._waiting[raw] = seconds
            if not self._running:
                with suppress(RuntimeError):  # No thread starts while the interpreter shuts down.
                    start_thread("watchdog", self._check_timeouts)
                    self._running = True

    def forget(self, raw: Any) -> None:
        with self._mutex:
            self._waiting.pop(raw, None)

    def _check_timeouts(self) -> None:
        idle = 0
        while True:
            time.sleep(_ROUND_SECONDS)
            with self._mutex:
                idle = 0 if self._waiting else idle + 1
                if idle == _IDLE_ROUNDS:
                    self._running = False
                    return
                # Rounds are counted, not the clock: a process that was frozen has not been kept waiting.
                for raw in list(self._waiting):
                    self._waiting[raw] -= _ROUND_SECONDS
                    if self._waiting[raw] < 0:  # In each round, since on Windows a driver that polls can miss one.
                        self._shut_down_socket(raw)

    def _shut_down_socket(self, raw: Any) -> None:
        descriptor = self._descriptor(raw)
        if descriptor is not None:
            with suppress(OSError):
                interrupt_socket(descriptor)
