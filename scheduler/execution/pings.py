"""Tells outside monitors how runs went. Each hook's pings go in order, from a thread that no run waits for."""

import atexit
import logging
import os
import threading
import time
from collections import deque
from contextlib import suppress

from scheduler.domain.model import Status
from scheduler.domain.ping_urls import ping_url
from scheduler.system.forks import start_thread
from scheduler.system.logs import QuietLog

_REQUEST_SECONDS = 5
_EXIT_SECONDS = 5
_TRIES = 3
_LONGEST_QUEUE = 100  # The oldest are dropped, since a monitor needs the latest state.


class Pings:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queues: dict[str, deque[str]] = {}
        self._quiet = QuietLog()
        self._pid = os.getpid()
        self._exit_by: float | None = None
        atexit.register(self.wait_at_exit)

    def send(self, hook: str, url: str, status: Status, run_id: int) -> None:
        if (ping := ping_url(url, status, run_id)) is None:
            return
        with self._changed:
            if hook not in self._queues:
                try:
                    start_thread("ping", lambda: self._deliver(hook))
                except RuntimeError:  # The interpreter is shutting down.
                    return
                self._queues[hook] = deque(maxlen=_LONGEST_QUEUE)
            self._queues[hook].append(ping)
            self._exit_by = None

    def wait_at_exit(self) -> None:
        """A second call does not make the wait longer."""
        if os.getpid() != self._pid:  # A forked child inherits the queues and the exit handler, but no thread.
            return
        with self._changed:
            self._exit_by = self._exit_by or time.monotonic() + _EXIT_SECONDS
            self._changed.wait_for(lambda: not self._queues, self._exit_by - time.monotonic())

    def _deliver(self, hook: str) -> None:
        while True:
            with self._changed:
                if not self._queues[hook]:
                    del self._queues[hook]
                    self._changed.notify_all()
                    return
                url = self._queues[hook].popleft()
            if (trouble := _request(url)) is not None:
                with suppress(Exception):  # It must outlive a log handler that raises.
                    self._quiet.log(hook, logging.WARNING, "the monitor of hook %r missed a ping: %s", hook, trouble)


def _request(url: str) -> str | None:
    """Returns what went wrong, in words that cannot hold the URL."""
    from urllib.error import HTTPError
    from urllib.request import urlopen

    trouble = None
    for tried in range(_TRIES):
        time.sleep(0.25 * tried)
        try:
            urlopen(url, timeout=_REQUEST_SECONDS).close()
            return None
        except HTTPError as error:
            error.close()
            trouble = f"it answered {error.code}"
            if error.code < 500:
                break
        except Exception as error:
            trouble = type(getattr(error, "reason", error)).__name__
    return trouble
