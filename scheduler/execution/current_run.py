"""What a callback can ask about the run that it is in."""

import json
import logging
import math
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from datetime import datetime
from typing import Any

from scheduler.domain.arguments import dump_value
from scheduler.domain.model import Event
from scheduler.domain.registry import Registry
from scheduler.domain.times import SECOND, to_datetime
from scheduler.errors import ConfigurationError, InvalidInput, NotInRun, RunDisplaced
from scheduler.execution.live_report import LiveReport
from scheduler.guard.held_slot import HeldSlot
from scheduler.store import Store
from scheduler.store.claim_statements import RunStart
from scheduler.store.connection.session import Session
from scheduler.system.logs import QuietLog

CURRENT: ContextVar["CurrentRun | None"] = ContextVar("hookcron_run", default=None)
_quiet = QuietLog()


class CurrentRun:
    # Few runs set these, and the others do not pay for them.
    _cancel_requested = False
    _checkpointed = False
    _report: LiveReport | None = None
    _registry: Registry | None = None
    _first_event: Event | None = None  # as it was scheduled; None for a retry, and in a child process
    _returned: Any = None  # by the last callback

    def __init__(self, run_id: int, event: Event, start: RunStart, store: Store, slots: Sequence[HeldSlot]) -> None:
        self.id = run_id
        self.hook = event.hook
        self.args = event.args
        self.kwargs = event.kwargs
        self.key = event.key
        self.attempt = event.attempt
        self.missed = start.missed
        self._due_at = start.due_at
        self._token = start.token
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
        """True once the callback should stop: it was cancelled or timed out, or its guard is lost or in doubt."""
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
            ours = self._store.runs.fence(session, self.id, self._token)
        else:
            if connection is not None:
                message = (
                    "hook %r fences a connection to another database than the store, which cannot be atomic: "
                    "keep the store in that database, or call fence() with no argument"
                )
                _quiet.log(self.hook, logging.WARNING, message, self.hook)
            ours = self._store.read(lambda own: self._store.runs.still_open(own, self.id, self._token))
        if not ours:
            raise self._displaced()

    async def afence(self, connection: Any = None) -> None:
        """``fence`` for an AsyncConnection or AsyncSession, or for none. It never blocks the event loop."""
        from scheduler.execution.event_loops import off_loop

        await off_loop(self.fence, connection)

    def progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        """Says how far the run is. It does no I/O; others see the latest values within a heartbeat."""
        try:
            sound = 0 <= done < math.inf and (total is None or 0 <= total < math.inf)
        except (TypeError, ArithmeticError):
            sound = False
        if not sound:
            raise InvalidInput(f"progress() takes numbers from 0 up, not done={done!r} and total={total!r}")
        if message is not None and not isinstance(message, str):
            raise InvalidInput(f"the message of progress() must be text, not {type(message).__name__}")
        (self._report or self._start_report()).progress = (done, total, message)

    @property
    def last_checkpoint(self) -> Any:
        """The latest checkpoint that this attempt or an earlier one has committed; None at first."""
        stored = self._store.read(lambda session: self._store.checkpoints.latest(session, self.id, self._token))
        return None if stored is None else json.loads(stored)

    def checkpoint(self, value: Any, *, connection: Any = None) -> None:
        """Stores a JSON value for the next attempt. Raises RunDisplaced if this run has lost its hook.

        With a connection or session to the store's own database, it commits with that transaction's other writes.
        """
        text, store = dump_value(value, "checkpoint"), self._store

        def save(session: Session) -> None:
            self._fenced = self._checkpointed = True
            if not store.runs.fence(session, self.id, self._token):
                raise self._displaced()
            store.checkpoints.save(session, self.id, text)

        if connection is not None:
            if (session := store.borrow(connection)) is None:
                raise ConfigurationError(
                    f"connection= leads to another database than the store at {store.database.label}, so the "
                    "checkpoint cannot commit with it: keep the store in that database, or leave connection= out"
                )
            store.write_in(session, save)
        elif self._registry is None or (transaction := self._registry.framework_transaction()) is None:
            store.write(save)
        else:
            with transaction.lend() as lent:
                if lent is not None and (session := store.borrow(lent)) is not None:
                    store.write_in(session, save)
                    return
            self.fence()  # While the caller's writes can still be rolled back.
            transaction.on_commit(lambda: store.write(save))

    async def acheckpoint(self, value: Any, *, connection: Any = None) -> None:
        """``checkpoint`` for an AsyncConnection or AsyncSession, or for none. It never blocks the event loop."""
        from scheduler.execution.event_loops import off_loop

        await off_loop(lambda lent: self.checkpoint(value, connection=lent), connection)

    def _publish_output(self, read: Callable[[], str | None]) -> None:
        """For a runner: ``read`` gives the whole output so far, and is called from another thread."""
        (self._report or self._start_report()).read_output = read

    def _flush_report(self) -> None:
        """For a child process, before it exits."""
        if self._report is not None:
            self._report.flush()

    def _start_report(self) -> LiveReport:
        made = LiveReport(self._store, self.id, self._token)
        report: LiveReport = vars(self).setdefault("_report", made)  # The callback's threads may race to be first.
        if report is not made:
            made.close()
        return report

    def _displaced(self) -> RunDisplaced:
        self._told = True
        return RunDisplaced(f"run {self.id} no longer holds hook {self.hook!r}")

    def _timed_out(self) -> bool:
        return self._deadline is not None and time.monotonic() >= self._deadline

    def _must_end(self) -> bool:
        """Certain reasons only, since a coroutine is cancelled for them."""
        return self._cancel_requested or any(slot.displaced for slot in self._slots) or self._timed_out()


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
