"""Spawn on request: what the middleware and the frameworks share."""

import atexit
import os
import threading
from collections.abc import Sequence
from time import monotonic
from typing import Literal

from scheduler.app import Scheduler
from scheduler.errors import InvalidInput
from scheduler.logs import logger
from scheduler.times import SECOND, Duration, parse_duration

Spawn = Literal["thread", "process"]

NEVER = float("inf")


class Spawner:
    """Turns requests into at most one pass each ``interval``, in the background."""

    def __init__(
        self, cron: Scheduler, *, spawn: Spawn = "thread", interval: Duration = 1, drain: Duration = 5,
        command: Sequence[str] | None = None,
    ) -> None:  # fmt: skip
        if spawn not in ("thread", "process"):
            raise InvalidInput(f"spawn must be 'thread' or 'process', not {spawn!r}")
        self._cron = cron
        self._interval = parse_duration(interval, "interval") / SECOND
        self._drain = parse_duration(drain, "drain", allow_zero=True) / SECOND
        self._turn = threading.Lock()
        self.enabled = os.environ.get("HOOKCRON_DISABLE", "").strip().lower() not in ("1", "true", "yes", "on")
        self.next_at = 0.0 if self.enabled else NEVER
        atexit.register(self.shut_down)

    def poke(self) -> None:
        """Call it on each request. It does no I/O and never raises."""
        if monotonic() >= self.next_at:
            self.next_at = monotonic() + self._interval
            self._cron._core.dispatcher.trigger()

    def open(self) -> None:
        """Undoes ``shut_down``."""
        if self.enabled:
            self._cron._core.dispatcher.open()
            self.next_at = 0.0

    def shut_down(self) -> None:
        """Stops claiming, and gives the runs in progress ``drain`` to finish."""
        self.next_at = NEVER
        if self.enabled and not self._cron._core.stop(self._drain):
            logger.warning("runs are still in progress after %g s", self._drain)
