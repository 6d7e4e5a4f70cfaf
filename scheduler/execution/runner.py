"""A runner is the one thing that calls a hook's callbacks. This one calls them in the calling thread."""

from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple, Protocol

from scheduler.domain.arguments import dump_value
from scheduler.domain.model import Status
from scheduler.domain.registry import Hook, Registry
from scheduler.domain.settings import Settings
from scheduler.domain.snooze import Snooze
from scheduler.errors import InvalidInput
from scheduler.execution.calling import call_hook, describe_error
from scheduler.execution.current_run import CurrentRun
from scheduler.execution.listeners import Listeners
from scheduler.execution.timeout_watcher import TimeoutWatcher
from scheduler.store import Store
from scheduler.store.run_details import Details
from scheduler.system.logs import logger


class Ending(NamedTuple):
    """How a run ended."""

    status: Status
    message: str | None = None  # What is stored as the run's error.
    exception: BaseException | None = None  # For the log.
    may_retry: bool = False  # A callback that returns has done its work, however late.
    snooze: int | None = None
    announced: bool = False  # The listeners have been told of this status already.
    result: str | None = None  # JSON
    output: str | None = None
    exit_code: int | None = None
    details: Details | None = None  # All that the finish stores beside the run's row. FollowedRunner gathers it.


SUCCEEDED = Ending("succeeded")


class Runner(Protocol):
    def run(self, hook: Hook, run: CurrentRun, on_stuck: Callable[[], None]) -> Ending:
        """Returns once nothing of the run is alive. ``on_stuck`` says that it should have ended and cannot be ended."""


class ThreadRunner:
    def __init__(self, store: Store, settings: Settings, registry: Registry, listeners: Listeners) -> None:
        self._store = store
        self._settings = settings
        self._registry = registry
        self._listeners = listeners

    def run(self, hook: Hook, run: CurrentRun, on_stuck: Callable[[], None]) -> Ending:
        if hook.timeout is None:
            return ending_of(hook, run, call_hook(self._registry, hook, run))
        watcher = TimeoutWatcher(self._store, self._settings, self._listeners, run, hook.timeout, on_stuck)
        ending = ending_of(hook, run, call_hook(self._registry, hook, run))
        timed_out = run._timed_out()
        watcher.end()
        if not (timed_out or watcher.announced):
            return ending
        message = "\n".join(filter(None, [watcher.message, ending.message]))
        return ending._replace(status="timed_out", message=message, announced=watcher.announced)


def ending_of(hook: Hook, run: CurrentRun, error: BaseException | None) -> Ending:
    """What ``call_hook`` came to."""
    if error is None:
        return _with_result(run) if hook.keep_result and run._returned is not None else SUCCEEDED
    if isinstance(error, Snooze):
        return Ending("snoozed", snooze=error.duration // timedelta(microseconds=1))
    return Ending("failed", describe_error(error), error, may_retry=True)


def _with_result(run: CurrentRun) -> Ending:
    """The work is done, so a result that cannot be stored must not fail the run."""
    try:
        return Ending("succeeded", result=dump_value(run._returned, "result"))
    except (InvalidInput, RuntimeError) as error:  # A thread of the callback's may still be changing it.
        extra = {"run_id": run.id, "hook": run.hook}
        logger.warning("the result of run %d of %r was not kept: %s", run.id, run.hook, error, extra=extra)
        return Ending("succeeded", f"The result was not kept: {str(error)[:1000]}")
