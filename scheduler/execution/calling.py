"""Calls users' functions: plain or async, in a fresh context, inside what the integrations put around them."""

import contextvars
import copy
import inspect
import logging
import os
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from types import TracebackType
from typing import Any

from scheduler.domain import limits
from scheduler.domain.arguments import dump_value
from scheduler.domain.callbacks import Callback
from scheduler.domain.model import GiveUp, Run, Snooze
from scheduler.domain.registry import Listener, Registry
from scheduler.errors import ConfigurationError, InvalidInput
from scheduler.execution import arounds
from scheduler.execution.current_run import CURRENT, CurrentRun, state_of
from scheduler.execution.offspring import OWNER
from scheduler.execution.run_state import SUCCEEDED, Ending, RunState, release_frames
from scheduler.store import Store


def call_hook(run: RunState) -> Ending:
    """Calls the callbacks in this thread, by priority, up to the first that raises."""
    try:
        returned = contextvars.Context().run(_surrounded, run.registry.contexts, _call_in_arounds, run)
    except BaseException as error:
        return _raised(run, run.meant(error))  # An around may have wrapped it too.
    return _keep_result(run, returned) if run.hook.keep_result and returned is not None else SUCCEEDED


def failure(error: BaseException) -> Ending:
    return Ending("failed", describe_error(error), error.with_traceback(_from_the_apps_code(error)), may_retry=True)


def call_listener(registry: Registry, listener: Listener, run: Run) -> None:
    contextvars.Context().run(_surrounded, registry.contexts, _call, registry, partial(listener, run), lambda: False)


def is_in_run(store: Store) -> bool:
    run = CURRENT.get()
    return run is not None and state_of(run).store is store


def refuse_deadlock(store: Store, registry: Registry) -> None:
    """Raises if the caller, by waiting for a pass, would keep a thread or a loop that the pass needs."""
    if is_in_run(store):
        raise ConfigurationError("a callback cannot wait for a pass: the pass may need the callback's thread")
    if registry.loop is not None:
        import asyncio

        with suppress(RuntimeError):
            if asyncio.get_running_loop() is registry.loop:
                raise ConfigurationError(
                    "run_due() would block the event loop that async callbacks need: "
                    "use await asyncio.to_thread(cron.run_due)"
                )


def describe_error(error: BaseException) -> str:
    """The traceback as text that every database can store. A long one loses its middle."""
    text = "".join(traceback.format_exception(type(error), error, _from_the_apps_code(error))).strip()
    text = text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()
    if len(text) <= limits.ERROR_LENGTH:
        return text
    half = limits.ERROR_LENGTH // 2 - 32
    return f"{text[:half]}\n[{len(text) - 2 * half} characters cut]\n{text[-half:]}"


def _from_the_apps_code(error: BaseException) -> TracebackType | None:
    """Its traceback without the frames by which we called the app, unless all of them are ours."""
    frames = error.__traceback__
    while frames is not None and str(frames.tb_frame.f_globals.get("__name__")).startswith("scheduler."):
        frames = frames.tb_next
    return frames or error.__traceback__


def _raised(run: RunState, error: BaseException) -> Ending:
    if isinstance(error, Snooze):
        release_frames(error)
        snooze = error.duration // timedelta(microseconds=1)
        return Ending("snoozed", snooze=snooze, handed_over=not snooze and run.stopping())
    if isinstance(error, GiveUp):
        return failure(error)._replace(may_retry=False, gave_up=True)
    return failure(error)


def _keep_result(run: RunState, result: Any) -> Ending:
    """The work is done, so a result that cannot be stored must not fail the run."""
    try:
        run.details["result"] = dump_value(result, "result")
    except (InvalidInput, RuntimeError) as error:  # A thread of the callback's may still be changing it.
        run.log(logging.WARNING, f"has a result that was not kept: {error}")
        return Ending("succeeded", f"The result was not kept: {str(error)[:1000]}")
    return SUCCEEDED


def _surrounded(contexts: Sequence[Callable[[], Any]], work: Callable[..., Any], *args: Any) -> Any:
    if not contexts:
        return work(*args)
    with contexts[0]():
        return _surrounded(contexts[1:], work, *args)


def _call_in_arounds(run: RunState) -> Any:
    CURRENT.set(current := CurrentRun(run))
    OWNER.set(run.offspring)
    surroundings = run.registry.surroundings
    if run.event.carried:
        surroundings.set_carried(run.event.carried)
    if not surroundings.arounds:
        return _call_callbacks(run)
    if all(inspect.iscoroutinefunction(callback.function) for callback in run.hook.callbacks):
        return _call(run.registry, partial(arounds.in_task, run, current, _await_callbacks), run.must_end)
    return arounds.in_thread(run, current, _call_callbacks)


def _call_callbacks(run: RunState) -> Any:
    pid, returned = os.getpid(), None
    for callback in run.hook.callbacks:
        try:
            returned = _call(run.registry, _with_arguments(run, callback), run.must_end)
            error: BaseException | None = run.interruption  # A callback that caught it has not done its work.
        except BaseException as raised:
            error = run.meant(raised)
        if os.getpid() != pid:  # A child that returns from its parent's callback must not go on to finish and claim.
            status = error.code if isinstance(error, SystemExit) else error is not None
            os._exit(status if isinstance(status, int) else 1)
        if error is not None:
            raise error
    return returned


async def _await_callbacks(run: RunState) -> Any:
    for callback in run.hook.callbacks:
        returned, error = None, None
        try:
            returned = await _with_arguments(run, callback)()
        except BaseException as raised:
            error = None if _exited_well(raised) else run.meant(raised)
        if (error := run.interruption if error is None else error) is not None:
            raise error
    return returned


def _with_arguments(run: RunState, callback: Callback) -> Callable[[], Any]:
    args, kwargs = run.event.args, run.event.kwargs
    if not (args or kwargs):
        return callback.function
    if len(run.hook.callbacks) > 1:
        args, kwargs = copy.deepcopy((args, kwargs))
    try:
        args, kwargs = callback.annotations.restore(args, kwargs)
    except InvalidInput as error:  # It would fit no better in a retry.
        raise GiveUp(str(error)) from None
    return partial(callback.function, *args, **kwargs)


def _call(registry: Registry, function: Callable[[], Any], must_end: Callable[[], bool]) -> Any:
    try:
        result = function()
        if result is not None and inspect.isawaitable(result):
            from scheduler.execution.event_loops import complete

            return complete(result, registry.loop, must_end)
        return result
    except SystemExit as error:
        if not _exited_well(error):
            raise


def _exited_well(error: BaseException) -> bool:
    """Scripts and click commands end so."""
    return isinstance(error, SystemExit) and error.code in (0, None)
