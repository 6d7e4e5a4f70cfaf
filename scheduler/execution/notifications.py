"""Calls listeners. Only the process that committed a run's status calls them, so each is called at most once."""

import atexit
import logging
import threading
import time
from collections import deque
from dataclasses import replace

from scheduler.domain.model import Run, Status
from scheduler.domain.registry import Listener, Registry
from scheduler.errors import StoreUnavailable
from scheduler.execution.calling import call_listener
from scheduler.execution.pings import Pings
from scheduler.store import Store
from scheduler.store.connection.session import Refused
from scheduler.system.forks import PerProcess, start_thread
from scheduler.system.logs import QuietLog, logger
from scheduler.system.signals import wait_for

_LONGEST_QUEUE = 100_000
_EXIT_SECONDS = 30
_READ_TIMEOUT_SECONDS = 300
_LONGEST_PAUSE_SECONDS = 2.0


class _Backlog:
    """Each listener has its own queue and, while that is not empty, its own thread."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.queues: dict[int, deque[tuple[Status, int]]] = {}


class Listeners:
    def __init__(self, store: Store, registry: Registry) -> None:
        self._store = store
        self._registry = registry
        self.sends_pings = True
        self._pings = PerProcess(Pings)
        self._backlog = PerProcess(_Backlog)
        self._waits_at_exit = False
        self._quiet = QuietLog()

    def notify(self, status: Status, run_id: int, hook: str) -> None:
        known = self._registry.hooks.get(hook)
        if known is not None and known.ping is not None and self.sends_pings:
            self._pings.get().send(hook, known.ping, status, run_id)
        for listener in self._registry.listeners.get(status, ()):
            if not self._enqueue(listener, status, run_id):
                logger.warning("a %r listener could not be told of run %d", status, run_id)

    def wait(self, seconds: float | None = _EXIT_SECONDS) -> bool:
        """False if some listener still has calls waiting."""
        backlog = self._backlog.get()
        with backlog.changed:
            return wait_for(backlog.changed, lambda: not backlog.queues, seconds)

    def wait_for_pings(self) -> None:
        """For a process that may end without Python's exit handlers."""
        self._pings.get().wait_at_exit()

    def _enqueue(self, listener: Listener, status: Status, run_id: int) -> bool:
        backlog = self._backlog.get()
        with backlog.changed:
            if id(listener) not in backlog.queues:
                try:
                    start_thread("listener", lambda: self._deliver(backlog, listener))
                except RuntimeError:  # The interpreter is shutting down.
                    return False
                backlog.queues[id(listener)] = deque()
            if not self._waits_at_exit:
                self._waits_at_exit = True
                atexit.register(self.wait)
            queue = backlog.queues[id(listener)]
            if len(queue) == _LONGEST_QUEUE:
                return False
            queue.append((status, run_id))
            return True

    def _deliver(self, backlog: _Backlog, listener: Listener) -> None:
        while True:
            with backlog.changed:
                if not backlog.queues[id(listener)]:
                    del backlog.queues[id(listener)]
                    backlog.changed.notify_all()
                    return
                status, run_id = backlog.queues[id(listener)].popleft()
            try:
                if (run := self._read(run_id)) is not None:
                    call_listener(self._registry, listener, replace(run, status=status))
            except BaseException:
                logger.exception("a %r listener failed on run %d", status, run_id)

    def _read(self, run_id: int) -> Run | None:
        """Waits for a store that is out of reach, since nobody else will make this call."""
        give_up_at, pause = time.monotonic() + _READ_TIMEOUT_SECONDS, 0.05
        while True:
            try:
                return self._store.runs.get(run_id)
            except StoreUnavailable as error:
                if isinstance(error, Refused) or time.monotonic() > give_up_at:
                    raise
                self._quiet.log("read", logging.WARNING, "a listener waits for the store: %s", error)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
