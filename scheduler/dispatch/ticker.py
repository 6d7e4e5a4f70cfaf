"""Triggers a pass at a fixed interval, on APScheduler."""

import logging
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any


class Ticker:
    def __init__(self, trigger: Callable[[], object]) -> None:
        self._trigger = trigger
        self._mutex = threading.Lock()
        self._loop: Any = None

    def start(self, seconds: float) -> None:
        from apscheduler.executors.debug import DebugExecutor
        from apscheduler.schedulers.background import BackgroundScheduler

        # APScheduler would log two lines for every tick.
        quiet = logging.getLogger("apscheduler.executors.hookcron")
        quiet.setLevel(logging.WARNING)
        with self._mutex:
            if self._loop is not None:
                return
            # A trigger returns at once, so it is called in the loop's own thread, with no pool.
            loop = BackgroundScheduler(executors={"hookcron": DebugExecutor()}, timezone=UTC, logger=quiet)
            loop.add_job(
                lambda: self._trigger(), "interval", seconds=seconds, executor="hookcron",
                next_run_time=datetime.now(UTC), coalesce=True, misfire_grace_time=None,
            )  # fmt: skip
            loop.start()
            self._loop = loop

    def stop(self) -> None:
        with self._mutex:
            loop, self._loop = self._loop, None
        if loop is not None:
            loop.shutdown()
