"""The eager mode for tests: what is scheduled for now runs as its transaction commits, and its failure is raised.

The runs go through the dispatcher, one at a time, while the test's thread waits and lends them its connections.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from asgiref.sync import sync_to_async
from django.db import connections

from scheduler.dispatch.passes import Outcome
from scheduler.domain.model import Event, Snooze
from scheduler.domain.surroundings import FrameworkTransaction
from scheduler.errors import SchedulerError
from scheduler.services import Services

_due: deque[tuple[Services, Event]] = deque()
# An entry for each open block that keeps ``_due`` from being run. A run is one, since it cannot wait for a pass.
_postponing: list[None] = []


class EagerTransaction:
    """Stands in for the open transaction, or for none, to see what each write makes due."""

    def __init__(self, services: Services, transaction: FrameworkTransaction | None) -> None:
        self._services = services
        self._transaction = transaction

    def lend(self) -> AbstractContextManager[None]:
        return nullcontext()

    def on_commit(self, write: Callable[[], object]) -> None:
        def write_and_run() -> None:
            before = {(event.id, event.due_at) for event in self._pending()}
            write()
            store, hooks = self._services.store, self._services.registry.hooks
            new = [each for each in self._pending(store.read(store.now)) if (each.id, each.due_at) not in before]
            new.sort(key=lambda event: event.priority)
            _due.extend((self._services, event) for event in new if event.hook in hooks)
            _run_due()

        write_and_run() if self._transaction is None else self._transaction.on_commit(write_and_run)

    def defer(self, write: Mapping[str, Any]) -> None:
        self.on_commit(lambda: self._services.writes.make_deferred([write]))

    def keep(self, thing: object) -> None:
        if self._transaction is not None:
            self._transaction.keep(thing)

    def _pending(self, due_by: int | None = None) -> Iterator[Event]:
        return self._services.store.events.find(due_by=due_by)


@contextmanager
def postponed_runs() -> Iterator[None]:
    """What comes due in this block runs at its end."""
    _postponing.append(None)
    try:
        yield
    finally:
        _postponing.pop()
    _run_due()


def _run_due() -> None:
    if _due and not _postponing:
        with postponed_runs():
            try:
                while _due:
                    _run(*_due.popleft())
            finally:
                _due.clear()  # After a failure, the rest must not run in the next test.


def _run(services: Services, event: Event) -> None:
    raised: list[BaseException] = []
    outcomes: list[Outcome] = []
    databases, alone = connections.all(), threading.Lock()

    def borrow() -> None:
        for database in databases:
            connections[database.alias] = database

    def give_back() -> None:
        for database in databases:
            del connections[database.alias]

    @contextmanager
    def as_in_the_test() -> Iterator[None]:
        with alone:  # Listeners come through here too.
            _in_both_threads(borrow)
            try:
                yield
            except BaseException as error:
                raised.append(error)
                raise
            finally:
                _in_both_threads(give_back)

    with ExitStack() as stack:
        for database in databases:
            database.inc_thread_sharing()
            stack.callback(database.dec_thread_sharing)
        services.registry.contexts.append(as_in_the_test)
        stack.callback(services.registry.contexts.remove, as_in_the_test)
        services.dispatcher.open()
        summary = services.dispatcher.run_now([event], on_outcome=outcomes.append)
        services.listeners.wait()
    for error in raised:
        if not isinstance(error, Snooze | SystemExit):
            raise error
    for outcome in outcomes:
        if outcome.status not in ("succeeded", "snoozed") and (run := services.store.runs.get(outcome.run_id)):
            raise SchedulerError(f"run {run.id} of {run.hook!r} ended as {run.status}: {run.error}")
    if summary.errors:
        raise SchedulerError("; ".join(summary.errors))


def _in_both_threads(work: Callable[[], Any]) -> None:
    """A run's own, and the one that makes a coroutine's ORM calls."""
    work()
    asyncio.run(sync_to_async(work)())
