"""What a callback can ask about the run that it is in."""

import json
import logging
import math
from collections.abc import AsyncIterable, Callable, Iterable
from contextvars import ContextVar
from datetime import datetime
from functools import cached_property
from typing import Any, TypeVar

from scheduler.domain.arguments import dump_value
from scheduler.domain.model import Group
from scheduler.domain.times import to_datetime
from scheduler.errors import ConfigurationError, InvalidInput, NotInRun, RunDisplaced
from scheduler.execution.each import Each
from scheduler.execution.run_state import RunState
from scheduler.store.connection.session import Session
from scheduler.system.logs import QuietLog

T = TypeVar("T")

CURRENT: ContextVar["CurrentRun | None"] = ContextVar("hookcron_run", default=None)
_quiet = QuietLog()


class CurrentRun:
    def __init__(self, run: RunState) -> None:
        event = run.event
        self.id = run.id
        self.event_id = run.origin_id or event.id
        self.hook = event.hook
        self.args = event.args
        self.kwargs = event.kwargs
        self.key = event.key
        self.attempt = event.attempt
        self.missed = run.start.missed
        self._run = run

    @property
    def due_at(self) -> datetime:
        return to_datetime(self._run.start.due_at)

    @property
    def scheduled_for(self) -> datetime:
        """The occurrence's time. A retry keeps it, unless a later occurrence has merged in."""
        return to_datetime(self._run.start.scheduled_for)

    @cached_property
    def group(self) -> Group | None:
        """In the ``then=`` of ``schedule_many``, how the members ended. Otherwise None."""
        store = self._run.store
        return store.read(lambda session: store.groups.of_summary(session, self.id))

    @property
    def cancelled(self) -> bool:
        """True once the callback should stop: it was cancelled or timed out, or its guard is lost or in doubt."""
        return self._run.should_end()

    @property
    def stopping(self) -> bool:
        """True once the process is going, or the pass's budget is spent. ``raise Snooze(0)`` then hands over."""
        return self._run.stopping()

    def fence(self, connection: Any = None) -> None:
        """Raises RunDisplaced if this run has lost its hook.

        With a connection or session to the store's own database, no takeover can happen until that
        transaction ends. Without one it asks the store just now, which only narrows the window.
        """
        run, store = self._run, self._run.store
        session = None if connection is None else store.borrow(connection)
        if session is not None:
            run.fenced = True
            ours = store.runs.fence(session, self.id, run.start.token)
        else:
            if connection is not None:
                message = (
                    "hook %r fences a connection to another database than the store, which cannot be atomic: "
                    "keep the store in that database, or call fence() with no argument"
                )
                _quiet.log(self.hook, logging.WARNING, message, self.hook)
            ours = store.read(lambda own: store.runs.still_open(own, self.id, run.start.token))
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
        self._run.set_progress(done, total, message)

    def each(self, items: Iterable[T] | AsyncIterable[T], key: Callable[[T], Any] | None = None) -> Each[T]:
        """The items after the last one that an earlier attempt finished, for ``for`` or ``async for``.

        Between two items it checkpoints, reports progress, and hands over or stops if it should. The keys, which
        by default are the items, must ascend.
        """
        run = self._run
        if run.has_each or run.checkpointed:
            raise ConfigurationError(
                f"a run has one checkpoint, and this one has already called {'each' if run.has_each else 'checkpoint'}"
                "(): use one each(), or schedule another hook for the rest"
            )
        run.has_each = True
        return Each(run, items, key, lambda: self.last_checkpoint, self._store_checkpoint)

    @property
    def last_checkpoint(self) -> Any:
        """The latest checkpoint that this attempt or an earlier one has committed; None at first."""
        run, store = self._run, self._run.store
        stored = store.read(lambda session: store.checkpoints.latest(session, self.id, run.start.token))
        return None if stored is None else json.loads(stored)

    def checkpoint(self, value: Any, *, connection: Any = None) -> None:
        """Stores a JSON value for the next attempt. Raises RunDisplaced if this run has lost its hook.

        With a connection or session to the store's own database, it commits with that transaction's other writes.
        """
        if self._run.has_each:
            raise ConfigurationError("a run has one checkpoint, and each() uses it: a callback cannot use both")
        self._store_checkpoint(value, connection)

    def _store_checkpoint(self, value: Any, connection: Any = None) -> None:
        text, run, store = dump_value(value, "checkpoint"), self._run, self._run.store

        def save(session: Session) -> None:
            run.fenced = run.checkpointed = True
            if not store.runs.fence(session, self.id, run.start.token):
                raise self._displaced()
            store.checkpoints.save(session, self.id, text)

        if connection is not None:
            if (session := store.borrow(connection)) is None:
                raise ConfigurationError(
                    f"connection= leads to another database than the store at {store.database.label}, so the "
                    "checkpoint cannot commit with it: keep the store in that database, or leave connection= out"
                )
            store.write_in(session, save)
        elif (transaction := run.registry.framework_transaction()) is None:
            run.fenced = run.checkpointed = True
            if run.save_checkpoint is None or not run.save_checkpoint(text):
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

    def _displaced(self) -> RunDisplaced:
        self._run.told_to_stop = True
        return RunDisplaced(f"run {self.id} no longer holds hook {self.hook!r}")


def state_of(run: CurrentRun) -> RunState:
    """For integrations, which need more than a callback does."""
    return run._run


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
