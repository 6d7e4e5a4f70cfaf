"""The callbacks of tasks' hooks, and the signals that tell of a task's start and end."""

from inspect import iscoroutinefunction
from typing import Any

from asgiref.sync import sync_to_async
from django.utils import timezone
from django.utils.module_loading import import_string

from scheduler.app import services_of
from scheduler.domain.arguments import dump_value
from scheduler.domain.model import GiveUp, Run, Snooze, Status
from scheduler.errors import InvalidInput
from scheduler.execution.calling import describe_error
from scheduler.execution.current_run import current_run, state_of
from scheduler.execution.run_state import RunState
from scheduler.integrations.django.project import cron
from scheduler.integrations.django.tasks import catalog, results
from scheduler.integrations.django.tasks.events import as_json
from scheduler.integrations.django.tasks.interface import TaskContext, signals, task_backends

# Ends that the callback may be unable to tell of, since it is dead or never began.
ENDS_FROM_OUTSIDE: tuple[Status, ...] = ("failed", "crashed", "timed_out", "cancelled", "expired")


def run_task(*_args: Any, **_kwargs: Any) -> Any:
    attempt = _Attempt()
    try:
        value = attempt.storable(attempt.call())
    except BaseException as error:
        attempt.fail(error)
        raise
    attempt.succeed(value)
    return value


async def run_async_task(*_args: Any, **_kwargs: Any) -> Any:
    """A coroutine itself, so that ``@cron.around`` is entered in its task. Signals' receivers may use the ORM."""
    attempt = await sync_to_async(_Attempt)()
    try:
        value = attempt.storable(await attempt.call())
    except BaseException as error:
        await sync_to_async(attempt.fail)(error)
        raise
    await sync_to_async(attempt.succeed)(value)
    return value


class _Attempt:
    """It sends ``task_finished`` itself where it can, so that Django's receiver logs the task's traceback."""

    def __init__(self) -> None:
        self._run = state_of(current_run())
        self._result = _started_result(self._run)
        _send(signals.task_started, self._result)

    def call(self) -> Any:
        result, task = self._result, self._result.task
        try:
            args, kwargs = catalog.annotations_of(task.func, task.takes_context).restore(result.args, result.kwargs)
        except InvalidInput as error:  # It would fit no better in a retry.
            raise GiveUp(str(error)) from None
        context = [TaskContext(task_result=result)] if task.takes_context else []
        return (task.acall if iscoroutinefunction(task.func) else task.call)(*context, *args, **kwargs)

    def storable(self, returned: Any) -> Any:
        if self._run.interruption is not None:  # The task caught it, and has not done its work.
            raise self._run.interruption
        dump_value(value := as_json(returned), "return value")
        return value

    def succeed(self, value: Any) -> None:
        if self._decides_its_end():
            results.succeed(self._result, timezone.now(), value)
            _send(signals.task_finished, self._result)

    def fail(self, error: BaseException) -> None:
        if isinstance(error := self._run.meant(error), Snooze):
            return
        run, result = self._run, self._result
        path = results.class_path(TimeoutError if run.timed_out() else type(error))
        # In an isolated run's process, only the registry's hook has the policies.
        is_last = isinstance(error, GiveUp) or run.event.attempt > run.registry.hooks[run.hook.name].retries
        tells = is_last and self._decides_its_end()
        run.details["result"] = results.dump_failure(path, signalled=tells)
        if tells:
            result.errors.append(results.task_error(path, describe_error(error)))
            results.fail(result, timezone.now())
            _send(signals.task_finished, result)
        if isinstance(error, SystemExit):  # For a hook a status of 0 is a success, and text is a failure.
            error.code = str(error)

    def _decides_its_end(self) -> bool:
        """False if it was cancelled or displaced, and in an isolated run's process also after a timeout."""
        return not (self._run.cancel_requested or any(slot.displaced for slot in self._run.slots))


def report_end(run: Run) -> None:
    """A listener for ``ENDS_FROM_OUTSIDE``. A run without a verdict has passed its timeout, and goes on."""
    if catalog.task_of(run.hook) is None or run.verdict in (None, "continued") or results.has_signalled_failure(run):
        return
    registry = services_of(cron).registry
    if run.verdict != "succeeded" or registry.hooks[registry.name_of(run.hook)].isolate:  # Else the attempt sent it.
        _send(signals.task_finished, results.read_result(run.event_id))


def _started_result(run: RunState) -> Any:
    if not run.is_first:
        stored = run.store.runs.get(run.id)
        assert stored is not None
        return results.read_result(stored.event_id)
    # A first attempt has no history, so the store is not asked.
    result = results.waiting_result(run.event.id, run.event)
    results.start_attempt(result, timezone.now(), f"{run.start.host}:{run.start.pid}")
    return result


def _send(signal: Any, result: Any) -> None:
    """A receiver's error is logged, and changes no outcome."""
    # Not by task_backends[alias], which makes a backend for each context, and so for each run.
    signal.send_robust(import_string(task_backends.settings[result.backend]["BACKEND"]), task_result=result)
