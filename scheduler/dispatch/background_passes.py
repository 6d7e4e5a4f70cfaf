"""Passes that nobody waits for. A process makes one at a time, so a slow store cannot pile them up."""

import threading
from collections.abc import Callable

from scheduler.system.forks import start_thread


class BackgroundPasses:
    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._looking = False
        self._next: Callable[[], None] | None = None

    def start(self, look: Callable[[], None], *, run_again_if_busy: bool) -> bool:
        """Whether it will start. Those who ask to run again while one is under way share the next."""
        with self._mutex:
            if self._looking and not run_again_if_busy:
                return False
            self._next = look
            if not self._looking:
                try:
                    start_thread("pass", self._keep_looking)
                except RuntimeError:  # The interpreter is shutting down.
                    return False
                self._looking = True
            return True

    def _keep_looking(self) -> None:
        while True:
            with self._mutex:
                look, self._next = self._next, None
                if look is None:
                    self._looking = False
                    return
            try:
                look()
            except BaseException:
                self._looking = False
                raise
