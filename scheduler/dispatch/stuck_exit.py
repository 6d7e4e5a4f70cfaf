"""When a process that will exit to end a stuck run stops claiming.

It must wait for its healthy runs anyway, so other hooks go on until those have ended. Runs that start meanwhile
do not put the moment off, or a busy process would never get there.
"""

import threading
from collections.abc import Callable


class StuckExit:
    def __init__(self, stop_claiming: Callable[[], None]) -> None:
        self._stop_claiming = stop_claiming
        self._mutex = threading.Lock()
        self._healthy: set[int] = set()
        self._awaited: set[int] | None = None

    def started(self, run_id: int) -> None:
        with self._mutex:
            self._healthy.add(run_id)

    def ended(self, run_id: int, *, stuck: bool = False) -> None:
        """Call it before the next claim. A stuck run is not waited for, so it counts as ended."""
        with self._mutex:
            self._healthy.discard(run_id)
            if stuck and self._awaited is None:
                self._awaited = self._healthy.copy()
            if self._awaited is not None and self._awaited.isdisjoint(self._healthy):
                self._awaited = None
                self._stop_claiming()
