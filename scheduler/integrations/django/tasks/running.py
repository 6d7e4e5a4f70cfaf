"""The callback of every task's hook, and the signals that tell of a task's start and end."""

import os
import socket
from contextlib import suppress
from inspect import iscoroutinefunction
from typing import Any

from django.utils import timezone

from scheduler.app import services_of
from scheduler.domain.arguments import dump_value
from scheduler.domain.endings import GiveUp, Snooze
from scheduler.domain.model import FAILURES, Run, Status
from scheduler.domain.registry import Registry
from scheduler.errors import SchedulerError
from scheduler.execution.calling import describe_error
from scheduler.execution.current_run import current_run, state_of
from scheduler.execution.event_loops import complete
from scheduler.execution.run_state import RunState
from scheduler.integrations.django.project import cron
from scheduler.integrations.django.tasks import catalog, results
from scheduler.integrations.django.tasks.events import as_json
from scheduler.integrations.django.tasks.interface import TaskContext, signals, task_backends

# Ends that the callback may be unable to tell of, since it is dead or never began.
ENDS_FROM_OUTSIDE: tuple[Status, ...] = ("failed", "crashed", "timed_out", "cancelled", "expired")


def run_task(*_args: Any, **_kwargs: Any) -> Any:
    run, registry = state_of(current_run()), services_of(cron).registry
    result, is_last = _started_result(run), run.event.attempt > registry.hooks[run.hook.name].retries
    _send(signals.task_started, result)
    try:
        value = as_json(_call(result, registry, run))
        dump_value(value, "return value")
    except Snooze:
        raise
    except BaseException as error:
        path = results.class_path(type(error))
        with suppress(SchedulerError):  # The task's own error matters more.
            results.store_error_class(run.store, run.id, path)
        if (is_last or isinstance(error, GiveUp)) and not run.must_end():
            _send_failure(result, path, describe_error(error))  # In here, so that Django logs the traceback.
        if isinstance(error, SystemExit):  # For a hook a status of 0 is a success, and text is a failure.
            error.code = str(error)
        raise
    if not run.must_end():
        results.succeed(result, timezone.now(), value)
        _send(signals.task_finished, result)
    elif run.timed_out() and not is_last:  # It did its work, however late, so no retry follows.
        _send_failure(result, results.class_path(TimeoutError), "The task returned after its timeout.")
    return value


def report_end(run: Run) -> None:
    """A listener for ``ENDS_FROM_OUTSIDE``."""
    if catalog.task_of(run.hook) is None or (run.status == "failed" and run.result is not None):  # It told.
        return
    if run.status in FAILURES and run.attempt <= services_of(cron).registry.hooks[run.hook].retries:
        return
    result = results.read_result(run.event_id)
    results.fail(result, result.finished_at or timezone.now())  # A thread may outlive its timeout.
    _send(signals.task_finished, result)


def _started_result(run: RunState) -> Any:
    if not run.is_first:
        stored = run.store.runs.get(run.id)
        assert stored is not None
        return results.read_result(stored.event_id)
    # A first attempt has no history, so the store is not asked.
    result = results.waiting_result(run.event.id, run.event)
    results.start_attempt(result, timezone.now(), f"{socket.gethostname()}:{os.getpid()}")
    return result


def _call(result: Any, registry: Registry, run: RunState) -> Any:
    task = result.task
    context = [TaskContext(task_result=result)] if task.takes_context else []
    if iscoroutinefunction(task.func):  # On the loop of async hooks, where a timeout can cancel it.
        return complete(task.acall(*context, *result.args, **result.kwargs), registry.loop, run.must_end)
    return task.call(*context, *result.args, **result.kwargs)


def _send_failure(result: Any, path: str, traceback: str) -> None:
    result.errors.append(results.task_error(path, traceback))
    results.fail(result, timezone.now())
    _send(signals.task_finished, result)


def _send(signal: Any, result: Any) -> None:
    """A receiver's error is logged, and changes no outcome."""
    signal.send_robust(type(task_backends[result.backend]), task_result=result)
