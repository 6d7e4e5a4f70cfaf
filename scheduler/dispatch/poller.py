"""Triggers passes for ``work`` and ``cron.start()``: at a fixed interval, and as soon as something comes due.

Between passes it asks the store for its newest event and its next due time, which costs two index seeks. That
works alike on every database and through a pooler, and asks nothing of those who schedule. It is only a hint:
what it misses waits for the interval.
"""

import math
import os
import threading
import time
from collections.abc import Callable
from functools import partial

from scheduler.process import start_thread
from scheduler.store import Store
from scheduler.store.connection.shared import SharedConnection
from scheduler.times import SECOND

_PROBE_SECONDS = 0.05
_PROBE_TIMEOUT_SECONDS = 5


class Poller:
    def __init__(self, store: Store, *, exact_clock: bool) -> None:
        self._store = store
        self._exact_clock = exact_clock
        self._mutex = threading.Lock()
        self._stopped: threading.Event | None = None
        self._look_at = math.inf  # on the monotonic clock
        self._last_id: int | None = None
        self._probed_at = 0

    def start(self, seconds: float, trigger: Callable[[], object]) -> None:
        with self._mutex:
            if self._stopped is None:
                stopped = threading.Event()
                start_thread("poller", partial(self._poll, seconds, trigger, stopped))
                self._stopped = stopped

    def stop(self) -> None:
        with self._mutex:
            if self._stopped is not None:
                self._stopped.set()
            self._stopped = None

    def look_again(self, seconds: float) -> None:
        """Asks for a pass that the store would give no sign of."""
        self._look_at = min(self._look_at, time.monotonic() + seconds)

    def _poll(self, seconds: float, trigger: Callable[[], object], stopped: threading.Event) -> None:
        pid, interval_ends, probing = os.getpid(), time.monotonic(), False
        connection = SharedConnection(self._store.database, _PROBE_TIMEOUT_SECONDS)
        connection.keep()
        # Under gevent this is a greenlet, which lives on in a forked child.
        while not stopped.is_set() and os.getpid() == pid:
            if probing:
                try:
                    self._probe(connection)
                except Exception:  # The next pass meets the same trouble, and reports it.
                    probing = False
            now = time.monotonic()
            if now >= min(interval_ends, self._look_at) and not stopped.is_set():
                if now >= interval_ends:
                    interval_ends += ((now - interval_ends) // seconds + 1) * seconds  # Missed ones count as one.
                    probing = True
                self._look_at = math.inf
                trigger()
            # Not stopped.wait(): where Python was built without sem_clockwait, that follows the wall clock.
            time.sleep(max(0, min(now + _PROBE_SECONDS, interval_ends, self._look_at) - time.monotonic()))
        if os.getpid() == pid:
            connection.let_go()

    def _probe(self, connection: SharedConnection) -> None:
        self._store.ready()
        with connection as session:
            last_id, next_due, now = self._store.due_events.probe(session, self._probed_at)
            if self._exact_clock:
                now = self._store.now(session)
        if last_id != self._last_id or (next_due is not None and next_due <= now):
            self._last_id, self._probed_at = last_id, now
            self.look_again(0)
        elif next_due is not None and next_due - now < _PROBE_SECONDS * SECOND and not self._exact_clock:
            self.look_again((next_due - now) / SECOND)
        else:
            self._probed_at = min(self._probed_at, now)  # The clock may have been put back.
