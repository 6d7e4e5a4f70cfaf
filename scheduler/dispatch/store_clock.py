"""The store's time, without asking the store for every run."""

import time
from collections.abc import Callable

from scheduler.domain.times import SECOND
from scheduler.guard.holder import Holder
from scheduler.store import Store

_SET_EVERY_SECONDS = 1.0


class StoreClock:
    def __init__(self, store: Store, *, exact: bool) -> None:
        """``exact`` if the user gave a clock, whose word stands as it is."""
        self.exact = exact
        self._store = store
        self._read: Callable[[], int] = int
        self._set_at = -_SET_EVERY_SECONDS
        self._latest = 0

    def checked_now(self, holder: Holder) -> int:
        """``now``, after asking the store if that was last done a while ago."""
        if time.monotonic() - self._set_at >= _SET_EVERY_SECONDS:
            with holder.connection() as session:
                self._read, self._set_at = self._store.stopwatch(session), time.monotonic()
        return self.now()

    def has_reached(self, instant: int) -> None:
        """The store has been seen to tell this time."""
        if self._read is not int and abs(instant - self._read()) > SECOND // 10:
            self._set_at = -_SET_EVERY_SECONDS
        self._latest = max(self._latest, instant)

    def now(self) -> int:
        # Setting it anew may put it back a little, and runs must not seem to overlap.
        now = self._read()
        if self.exact or not 0 < self._latest - now < SECOND:
            self._latest = now
            return now
        return self._latest
