"""A process that is told to stop: it starts nothing new, waits for its runs, and says why if one is cut off.

SIGKILL leaves no time to say anything. So while runs remain, the reason is kept up to date on their leases, and
whoever records the crash reads it there. The guard is never released early: it goes with the process.
"""

import logging
import math
import os
import time
from collections.abc import Callable

from scheduler.dispatch.dispatcher import Dispatcher
from scheduler.errors import SchedulerError
from scheduler.guard.guard import Guard
from scheduler.store import Store
from scheduler.system.forks import start_thread
from scheduler.system.logs import QuietLog, logger

_LOOK_SECONDS = 0.1
_IDLE_LOOK_SECONDS = 0.25
_NOTE_SECONDS = 0.5
# A store that is out of reach must not keep the process from ending.
_LAST_NOTE_SECONDS = 1.0


class Shutdown:
    def __init__(self, store: Store, guard: Guard, dispatcher: Dispatcher) -> None:
        self.is_over = False
        self._store = store
        self._guard = guard
        self._dispatcher = dispatcher
        self._causes: tuple[str, ...] = ()
        self._began_at, self._deadline, self._noted_at = 0.0, math.inf, -math.inf  # on the monotonic clock
        self._is_standing_by = False
        self._quiet = QuietLog()

    @property
    def has_begun(self) -> bool:
        return bool(self._causes)

    def stand_by(self) -> None:
        """Starts the thread that writes the reason. A signal handler could not."""
        if not self._is_standing_by:
            self._is_standing_by = True
            start_thread("shutdown", self._keep_noting)

    def begin(self, cause: str, seconds: float = math.inf) -> None:
        """Runs get at most this long. A later call can only shorten that. Safe in a signal handler."""
        self._dispatcher.stop()
        now = time.monotonic()
        self._began_at, self._deadline = self._began_at or now, min(self._deadline, now + seconds)
        if cause not in self._causes:
            self._causes += (cause,)

    def wait(self, keep_alive: Callable[[], object] = lambda: None) -> None:
        """After ``begin``: until the runs have ended, or their time is up. Any number of threads may wait."""
        while not self.is_over:
            self._dispatcher.stop()  # A call of run_due() would have let claims start again.
            left = self._deadline - time.monotonic()
            if self._dispatcher.wait(max(0, min(left, _NOTE_SECONDS))):
                self.is_over = True
            elif left > 0:
                keep_alive()
            else:
                self.cut_off()
                logger.warning("a run in this process (pid %d) is out of time. %s", os.getpid(), self._reason())

    def cut_off(self) -> None:
        """Gives up on the runs, and returns once the reason is stored. It takes no mutex."""
        self._deadline = now = time.monotonic()
        while self._is_standing_by and self._noted_at < now and time.monotonic() < now + _LAST_NOTE_SECONDS:
            time.sleep(0.01)
        self.is_over = True

    def _keep_noting(self) -> None:
        while not self.is_over:
            now = time.monotonic()
            if self._causes and now >= min(self._noted_at + _NOTE_SECONDS, self._deadline):
                self._note()
                self._noted_at = now
            time.sleep(_LOOK_SECONDS if self._causes else _IDLE_LOOK_SECONDS)

    def _note(self) -> None:
        if self._dispatcher.wait(0):
            return
        try:
            ours = [lease for lease in self._guard.leases() if self._guard.holder().holds(lease.token)]
            with self._store.session() as session:
                for lease in ours:
                    self._store.leases.note_stopping(session, lease, self._reason())
        except SchedulerError as error:
            self._quiet.log("note", logging.WARNING, "why this process is stopping could not be stored: %s", error)

    def _reason(self) -> str:
        causes, seconds = " and then ".join(self._causes), time.monotonic() - self._began_at
        return f"It was told to stop by {causes}, and the run was cut off after about {seconds:.0f} s."
