"""A run's progress and output so far. A thread writes them out, so that reporting them costs the run no I/O."""

import json
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from scheduler.domain import limits
from scheduler.errors import SchedulerError
from scheduler.store import Store
from scheduler.system.forks import start_thread
from scheduler.system.logs import QuietLog

_FIRST_WRITE_SECONDS = 0.1
_quiet = QuietLog()


class LiveReport:
    """It needs only the store and the run's id and token, so it also works in a child process."""

    def __init__(self, store: Store, run_id: int, token: str) -> None:
        self.progress: tuple[float, float | None, str | None] | None = None
        self.read_output: Callable[[], str | None] | None = None
        self._store = store
        self._run_id = run_id
        self._token = token
        self._written: dict[str, Any] = {}
        self._closed = threading.Event()
        self._writing = threading.Lock()
        with suppress(RuntimeError):  # With no thread to spare, the run's end still stores them.
            start_thread("progress", self._write_regularly)

    def close(self) -> dict[str, Any]:
        """Returns the last values, for the caller to store. No write of ours can come after."""
        with self._writing:
            self._closed.set()
        return self._values()

    def flush(self) -> None:
        """Writes what has changed. It never raises for the store's sake."""
        with self._writing:
            changed = {name: value for name, value in self._values().items() if self._written.get(name) != value}
            if not changed or self._closed.is_set():
                return
            try:
                with self._store.session() as session:
                    if self._store.runs.still_open(session, self._run_id, self._token):
                        self._store.run_details.put(session, self._run_id, changed)
                self._written |= changed
            except SchedulerError as error:
                _quiet.log("progress", logging.WARNING, "a run's progress is not stored yet: %s", error)

    def _write_regularly(self) -> None:
        pause = min(_FIRST_WRITE_SECONDS, self._store.heartbeat / 2)
        while not self._closed.wait(pause):
            self.flush()
            pause = self._store.heartbeat / 2

    def _values(self) -> dict[str, Any]:
        values = {}
        if (progress := self.progress) is not None:
            done, total, message = progress
            cut = message and message[: limits.PROGRESS_MESSAGE_LENGTH].encode(errors="backslashreplace").decode()
            values["progress"] = json.dumps([_plain(done), None if total is None else _plain(total), cut])
        if self.read_output is not None and (output := self.read_output()):
            values["output"] = self._store.storable(output)
        return values


def _plain(number: float) -> float:
    """JSON takes neither a Decimal nor NumPy's numbers."""
    return int(number) if number == int(number) else float(number)
