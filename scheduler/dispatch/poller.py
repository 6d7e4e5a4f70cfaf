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

from scheduler.domain.registry import Registry
from scheduler.domain.times import SECOND
from scheduler.store import Store
from scheduler.store.connection.shared import SharedConnection
from scheduler.system.forks import start_thread

# While the store is idle, passes have only housekeeping to do, and this is often enough.
_IDLE_PASS_SECONDS = 10
_PROBE_TIMEOUT_SECONDS = 5


class Poller:
    def __init__(self, store: Store, registry: Registry, *, exact_clock: bool) -> None:
        self._store = store
        self._registry = registry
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
        passed_at, hooks = interval_ends, self._registry.hooks
        connection = SharedConnection(self._store.database, _PROBE_TIMEOUT_SECONDS)
        connection.keep()
        # Under gevent this is a greenlet, which lives on in a forked child.
        while not stopped.is_set() and os.getpid() == pid:
            now, idle = time.monotonic(), False
            if probing:
                try:
                    may_skip = now - passed_at < _IDLE_PASS_SECONDS and hooks is self._registry.hooks
                    idle = self._probe(connection, ask_if_idle=may_skip and now >= interval_ends)
                except Exception:  # The next pass meets the same trouble, and reports it.
                    probing = False
            if now >= interval_ends:
                interval_ends += ((now - interval_ends) // seconds + 1) * seconds  # Missed ones count as one.
                probing, self._look_at = True, self._look_at if idle else 0
            if time.monotonic() >= self._look_at and not stopped.is_set():
                self._look_at, passed_at, hooks = math.inf, now, self._registry.hooks
                trigger()
            # Not stopped.wait(): where Python was built without sem_clockwait, that follows the wall clock.
            wake_at = min(now + self._store.dialect.probe_seconds, interval_ends, self._look_at)
            time.sleep(max(0, wake_at - time.monotonic()))
        if os.getpid() == pid:
            connection.let_go()

    def _probe(self, connection: SharedConnection, *, ask_if_idle: bool) -> bool:
        """Asks for a pass if something has come. Returns whether the store is known to be idle."""
        self._store.ready()
        with connection as session:
            last_id, next_due, now = self._store.due_events.probe(session, self._probed_at)
            if self._exact_clock:
                now = self._store.now(session)
            idle = ask_if_idle and self._store.due_events.is_idle(session, now)
        if last_id != self._last_id or (next_due is not None and next_due <= now):
            self._last_id, self._probed_at = last_id, now
            self.look_again(0)
        elif (
            next_due is not None
            and next_due - now < self._store.dialect.probe_seconds * SECOND
            and not self._exact_clock
        ):
            self.look_again((next_due - now) / SECOND)
        else:
            self._probed_at = min(self._probed_at, now)  # The clock may have been put back.
        return idle
