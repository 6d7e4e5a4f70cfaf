"""Tells listeners and outside monitors how runs went, from threads that no run waits for.

Only the process that committed a run's status tells of it, so each is told at most once.
"""

import atexit
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from scheduler.domain.model import Run, Status
from scheduler.domain.ping_urls import ping_url
from scheduler.domain.registry import Listener, Registry
from scheduler.errors import StoreUnavailable
from scheduler.execution.calling import call_listener
from scheduler.store import Store
from scheduler.store.connection.session import Refused
from scheduler.system.forks import PerProcess, start_thread
from scheduler.system.logs import QuietLog, logger
from scheduler.system.signals import wait_for

_LISTENER_EXIT_SECONDS = 30
_READ_TIMEOUT_SECONDS = 300
_LONGEST_PAUSE_SECONDS = 2.0
_PING_SECONDS = 5
_PING_TRIES = 3


class _Queues:
    """Calls that are made in order. Each recipient has its own queue and, while that is not empty, its own thread."""

    def __init__(self, name: str, *, longest: int, drops_oldest: bool, exit_seconds: float) -> None:
        self._name = name
        self._longest = longest
        self._drops_oldest = drops_oldest
        self._exit_seconds = exit_seconds
        self._changed = threading.Condition()
        self._queues: dict[Hashable, deque[Callable[[], None]]] = {}
        self._pid: int | None = None  # Set by the first call that is queued.
        self._exit_by: float | None = None

    def put(self, recipient: Hashable, call: Callable[[], None]) -> bool:
        with self._changed:
            if recipient not in self._queues:
                try:
                    start_thread(self._name, partial(self._deliver, recipient))
                except RuntimeError:  # The interpreter is shutting down.
                    return False
                self._queues[recipient] = deque(maxlen=self._longest)
            if self._pid is None:
                self._pid = os.getpid()
                atexit.register(self.wait_at_exit)
            if len(self._queues[recipient]) == self._longest and not self._drops_oldest:
                return False
            self._queues[recipient].append(call)
            self._exit_by = None
            return True

    def wait(self, seconds: float | None) -> bool:
        with self._changed:
            return wait_for(self._changed, lambda: not self._queues, seconds)

    def wait_at_exit(self) -> None:
        """A second call does not make the wait longer."""
        if os.getpid() == self._pid:  # A forked child inherits the queues and the exit handler, but no thread.
            exit_by = self._exit_by = self._exit_by or time.monotonic() + self._exit_seconds
            self.wait(exit_by - time.monotonic())

    def _deliver(self, recipient: Hashable) -> None:
        while True:
            with self._changed:
                if not self._queues[recipient]:
                    del self._queues[recipient]
                    self._changed.notify_all()
                    return
                call = self._queues[recipient].popleft()
            with suppress(Exception):  # The thread must outlive a log handler that raises.
                call()


class Listeners:
    def __init__(self, store: Store, registry: Registry) -> None:
        self._store = store
        self._registry = registry
        self.sends_pings = True
        self._calls = PerProcess(
            lambda: _Queues("listener", longest=100_000, drops_oldest=False, exit_seconds=_LISTENER_EXIT_SECONDS)
        )
        # A monitor needs the latest state.
        self._pings = PerProcess(lambda: _Queues("ping", longest=100, drops_oldest=True, exit_seconds=_PING_SECONDS))
        self._quiet = QuietLog()

    def notify(self, status: Status, run_id: int, hook: str) -> None:
        known = self._registry.hooks.get(hook)
        if known and known.ping and self.sends_pings and (url := ping_url(known.ping, status, run_id)):
            self._pings.get().put(hook, partial(self._ping, hook, url))
        for listener in self._registry.listeners.get(status, ()):
            if not self._calls.get().put(id(listener), partial(self._call, listener, status, run_id)):
                logger.warning("a %r listener could not be told of run %d", status, run_id)

    def wait(self, seconds: float | None = _LISTENER_EXIT_SECONDS) -> bool:
        """False if some listener still has calls waiting."""
        return self._calls.get().wait(seconds)

    def has_sent_pings(self) -> bool:
        return self._pings.get().wait(0)

    def wait_for_pings(self) -> None:
        """For a process that may end without Python's exit handlers."""
        self._pings.get().wait_at_exit()

    def _ping(self, hook: str, url: str) -> None:
        if (trouble := _request(url)) is not None:
            self._quiet.log(("ping", hook), logging.WARNING, "the monitor of hook %r missed a ping: %s", hook, trouble)

    def _call(self, listener: Listener, status: Status, run_id: int) -> None:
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


def _request(url: str) -> str | None:
    """Returns what went wrong, in words that cannot hold the URL."""
    from urllib.error import HTTPError
    from urllib.request import urlopen

    trouble = None
    for tried in range(_PING_TRIES):
        time.sleep(0.25 * tried)
        try:
            urlopen(url, timeout=_PING_SECONDS).close()
            return None
        except HTTPError as error:
            error.close()
            trouble = f"it answered {error.code}"
            if error.code < 500:
                break
        except Exception as error:
            trouble = type(getattr(error, "reason", error)).__name__
    return trouble
