"""What a callback can ask about the run that it is in."""

import logging
import time
from collections.abc import Sequence
from contextvars import ContextVar
from datetime import datetime
from typing import Any

from scheduler.errors import NotInRun, RunDisplaced
from scheduler.guard.held_slot import HeldSlot
from scheduler.logs import QuietLog
from scheduler.model import Event
from scheduler.store import Store
from scheduler.store.claim_statements import RunStart
from scheduler.times import SECOND, to_datetime

CURRENT: ContextVar["CurrentRun | None"] = ContextVar("hookcron_run", default=None)
_quiet = QuietLog()


class CurrentRun:
    def __init__(self, run_id: int, event: Event, start: RunStart, store: Store, slots: Sequence[HeldSlot]) -> None:
        self.id = run_id
        self.hook = event.hook
        self.args = event.args
        self.kwargs = event.kwargs
        self.key = event.key
        self.attempt = event.attempt
        self.missed = start.missed
        self._due_at = start.due_at
        self._store = store
        self._slots = slots
        self._told = False
        self._fenced = False  # A transaction of the callback's may hold the run's row.
        self._deadline = None
        if start.deadline_at is not None:
            self._deadline = time.monotonic() + (start.deadline_at - start.started_at) / SECOND

    @property
    def due_at(self) -> datetime:
        return to_datetime(self._due_at)

    @property
    def cancelled(self) -> bool:
        """True once the callback should stop: it has timed out, or its guard is lost or in doubt."""
        self._told = self._told or self._must_end() or any(slot.in_doubt() for slot in self._slots)
        return self._told

    def fence(self, connection: Any = None) -> None:
        """Raises RunDisplaced if this run has lost its hook.

        With a connection or session to the store's own database, no takeover can happen until that
        transaction ends. Without one it asks the store just now, which only narrows the window.
        """
        session = None if connection is None else self._store.borrow(connection)
        if session is not None:
            self._fenced = True
            ours = self._store.runs.fence(session, self.id)
        else:
            if connection is not None:
                message = (
                    "hook %r fences a connection to another database than the store, which cannot be atomic: "
                    "keep the store in that database, or call fence() with no argument"
                )
                _quiet.log(self.hook, logging.WARNING, message, self.hook)
            ours = self._store.runs.still_open(self.id)
        if not ours:
            self._told = True
            raise RunDisplaced(f"run {self.id} no longer holds hook {self.hook!r}")

    async def afence(self, connection: Any = None) -> None:
        """``fence`` for an AsyncConnection or AsyncSession, or for none. It never blocks the event loop."""
        from scheduler.execution.event_loops import off_loop

        await off_loop(self.fence, connection)

    def _timed_out(self) -> bool:
        return self._deadline is not None and time.monotonic() >= self._deadline

    def _must_end(self) -> bool:
        """Certain reasons only, since a coroutine is cancelled for them."""
        return any(slot.displaced for slot in self._slots) or self._timed_out()


def current_run() -> CurrentRun:
    run = CURRENT.get()
    if run is None:
        raise NotInRun("current_run() works only in a callback that the scheduler is running")
    return run


class RunLogFilter(logging.Filter):
    """Add it to a handler, and its format can use ``%(run_id)s`` and ``%(hook)s``; both are "-" outside a run."""

    def filter(self, record: logging.LogRecord) -> bool:
        run = CURRENT.get()
        vars(record).setdefault("run_id", "-" if run is None else run.id)
        vars(record).setdefault("hook", "-" if run is None else run.hook)
        return True
