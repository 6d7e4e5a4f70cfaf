"""Calls users' functions: plain or async, in a fresh context, inside what the integrations put around them."""

import contextvars
import copy
import inspect
import os
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from scheduler.domain import limits
from scheduler.domain.model import Run
from scheduler.domain.registry import Hook, Listener, Registry
from scheduler.errors import ConfigurationError
from scheduler.execution.current_run import CURRENT, CurrentRun
from scheduler.store import Store


def call_hook(registry: Registry, hook: Hook, run: CurrentRun) -> BaseException | None:
    """Calls the callbacks by priority, up to the first that raises. Returns what it raised."""

    def callbacks() -> None:
        CURRENT.set(run)
        run._registry = registry
        for callback in hook.callbacks:
            args, kwargs = (run.args, run.kwargs)
            if len(hook.callbacks) > 1:
                args, kwargs = copy.deepcopy((args, kwargs))
            run._returned = _call(registry, partial(callback.function, *args, **kwargs), run._must_end)
            _end_if_forked(pid, 0)

    pid = os.getpid()
    try:
        contextvars.Context().run(_surrounded, registry, callbacks)
    except BaseException as error:
        _end_if_forked(pid, error.code if isinstance(error, SystemExit) else 1)
        return error
    return None


def call_listener(registry: Registry, listener: Listener, run: Run) -> None:
    contextvars.Context().run(_surrounded, registry, lambda: _call(registry, partial(listener, run), lambda: False))


def is_in_run(store: Store) -> bool:
    run = CURRENT.get()
    return run is not None and run._store is store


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
    text = "".join(traceback.format_exception(error)).strip()
    text = text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()
    if len(text) <= limits.ERROR_LENGTH:
        return text
    half = limits.ERROR_LENGTH // 2 - 32
    return f"{text[:half]}\n[{len(text) - 2 * half} characters cut]\n{text[-half:]}"


def _surrounded(registry: Registry, work: Callable[[], object], entered: int = 0) -> None:
    if entered == len(registry.contexts):
        work()
    else:
        with registry.contexts[entered]():
            _surrounded(registry, work, entered + 1)


def _call(registry: Registry, function: Callable[[], Any], must_end: Callable[[], bool]) -> Any:
    try:
        result = function()
        if result is not None and inspect.isawaitable(result):
            from scheduler.execution.event_loops import complete

            return complete(result, registry.loop, must_end)
        return result
    except SystemExit as error:
        if error.code not in (0, None):  # Scripts and click commands end so when all is well.
            raise
        return None


def _end_if_forked(pid: int, status: object) -> None:
    """A child that returns from its parent's callback must not go on to finish and claim."""
    if os.getpid() != pid:
        os._exit(status if isinstance(status, int) else int(status is not None))
