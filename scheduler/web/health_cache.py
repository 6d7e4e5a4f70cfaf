"""One health check at a time, so that a flood of requests takes one connection and leaves the rest to runs."""

import threading
import time

from scheduler.app import Scheduler, services_of
from scheduler.domain.model import Health


class HealthCache:
    def __init__(self, cron: Scheduler) -> None:
        self._cron = cron
        self._mutex = threading.Lock()
        self._last: tuple[Health, float] | None = None  # and when its check ended

    def get(self, seconds: float) -> Health:
        """The result of a check that ended at most so long before this call."""
        clock = services_of(self._cron).settings.clock or time.monotonic
        asked_at = clock()
        with self._mutex:
            if self._last is None or not asked_at - seconds < self._last[1] <= clock():
                self._last = self._cron.health(), clock()
            return self._last[0]
