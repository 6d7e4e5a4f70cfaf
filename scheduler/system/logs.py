"""The logger, and a way to say a thing that recurs at every pass without flooding it."""

import logging
import time
from collections.abc import Hashable

logger = logging.getLogger("hookcron")

_QUIET_SECONDS = 60


class QuietLog:
    """Logs each subject at most once a minute."""

    def __init__(self) -> None:
        self._said: dict[Hashable, float] = {}

    def log(self, subject: Hashable, level: int, message: str, *args: object, traceback: bool = False) -> None:
        now = time.monotonic()
        if now < self._said.get(subject, now):
            return
        self._said = {said: until for said, until in self._said.copy().items() if until > now}
        self._said[subject] = now + _QUIET_SECONDS
        logger.log(level, message, *args, exc_info=traceback)
