"""Django's ``TaskResult``, read from a task's event and its runs."""

import json
from collections.abc import Sequence
from datetime import datetime
from itertools import groupby
from typing import Any

from scheduler.app import services_of
from scheduler.domain.model import Event, Run
from scheduler.errors import SchedulerError
from scheduler.integrations.django.project import cron
from scheduler.integrations.django.tasks import catalog
from scheduler.integrations.django.tasks.events import from_event, site_time
from scheduler.integrations.django.tasks.interface import (
    TaskError,
    TaskResult,
    TaskResultDoesNotExist,
    TaskResultStatus,
)
from scheduler.store import Store
from scheduler.store.runs import RunFilter

_CLASS, _SIGNALLED = "exception_class_path", "task_finished_sent"


def waiting_result(event_id: int, first: Event | Run) -> Any:
    """As it is before the first attempt."""
    if catalog.task_of(first.hook) is None:
        raise TaskResultDoesNotExist(
            f"{event_id} belongs to {first.hook!r}, which is no task that this process defines"
        )
    task, kwargs, enqueued_at, secret = from_event(first.hook, first.kwargs, first.priority, first.due_at)
    return TaskResult(
        task=task,
        id=f"{event_id}{secret}",
        status=TaskResultStatus.READY,
        enqueued_at=enqueued_at,
        started_at=None,
        last_attempted_at=None,
        finished_at=None,
        args=first.args,
        kwargs=kwargs,
        backend=task.backend,
        errors=[],
        worker_ids=[],
    )


def read_result(event_id: int) -> Any:
    """None if the store has no such event or run."""
    store = services_of(cron).store
    # In this order, since a claim removes the event as it adds the run.
    event, runs = store.events.get(event_id), _latest_attempts(store, event_id)
    if not runs:
        return None if event is None else waiting_result(event_id, event)
    last = runs[-1]
    if last.finished_at is None:
        return _result_of(event_id, runs, again=False)
    again = store.read(lambda session: store.runs.has_retry(session, event_id))  # One by hand changes no verdict.
    if not again and next(store.runs.find(RunFilter(event=event_id), 1), last).id != last.id:
        return read_result(event_id)  # The retry has started meanwhile.
    return _result_of(event_id, runs, again=again)


def start_attempt(result: Any, at: datetime, worker: str) -> None:
    result.worker_ids.append(worker)
    _set(result, status=TaskResultStatus.RUNNING, started_at=result.started_at or at, last_attempted_at=at)


def succeed(result: Any, at: datetime, value: Any) -> None:
    _set(result, status=TaskResultStatus.SUCCESSFUL, finished_at=at, _return_value=value)


def fail(result: Any, at: datetime) -> None:
    _set(result, status=TaskResultStatus.FAILED, finished_at=at)


def class_path(kind: type[BaseException]) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def dump_failure(path: str, *, signalled: bool) -> str:
    """What a run that raised stores as its result. A traceback does not tell the exception's class for certain."""
    return json.dumps({_CLASS: path, _SIGNALLED: signalled})


def has_signalled_failure(run: Run) -> bool:
    return isinstance(run.result, dict) and run.result.get(_SIGNALLED) is True


def _latest_attempts(store: Store, event_id: int) -> list[Run]:
    """Oldest first. A recurring event has those of its latest occurrence."""
    occurrences = groupby(store.runs.find(RunFilter(event=event_id), 20), lambda run: run.occurrence_id)
    return next((list(runs)[::-1] for _, runs in occurrences), [])


def _result_of(event_id: int, runs: Sequence[Run], *, again: bool) -> Any:
    result, last = waiting_result(event_id, runs[0]), runs[-1]
    for run in runs:
        if run.status not in ("snoozed", "expired"):
            start_attempt(result, site_time(run.started_at), f"{run.host}:{run.pid}")
        if run.finished_at is not None and run.status != "snoozed" and not _succeeded(run):
            result.errors.append(_error_of(run))
    if again:
        _set(result, status=TaskResultStatus.READY)
    elif last.finished_at is not None and _succeeded(last):
        succeed(result, site_time(last.finished_at), last.result)
    elif last.finished_at is not None:
        fail(result, site_time(last.finished_at))
    return result


def _succeeded(run: Run) -> bool:
    """Also if it returned after its timeout. A process of an earlier release stores no verdict."""
    return (run.verdict or run.status) == "succeeded"


def _error_of(run: Run) -> Any:
    path = class_path(TimeoutError if run.status == "timed_out" else SchedulerError)
    if run.status == "failed" and isinstance(run.result, dict):
        path = run.result.get(_CLASS, path)
    return task_error(path, run.error or f"The run was {run.status}.")


def task_error(path: str, traceback: str) -> Any:
    return TaskError(exception_class_path=path, traceback=f"{traceback}\n")  # It ends as Python's own do.


def _set(result: Any, **values: Any) -> None:
    """A result is frozen, and Django's own backends change it this way."""
    for name, value in values.items():
        object.__setattr__(result, name, value)
