"""Where coroutines run: on the app's event loop if it lent one, else on one loop of ours.

Ours lasts as long as the process, since an async pool belongs to the loop that first used it.
"""

import asyncio
import concurrent.futures
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from scheduler.errors import SchedulerError
from scheduler.execution.offspring import OWNER
from scheduler.system.forks import PerProcess, start_thread, threads_are_greenlets

T = TypeVar("T")

_POLL_SECONDS = 0.05


def _new_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def serve() -> None:
        if threads_are_greenlets():
            _hide_from_other_greenlets(loop)
        while True:
            # SystemExit in a task that a callback left behind stops the loop for everybody.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    start_thread("loop", serve)
    return loop


def _hide_from_other_greenlets(loop: asyncio.AbstractEventLoop) -> None:
    """asyncio marks the real thread as running a loop. Pages share it, and Django would refuse their queries.

    A real thread for the loop will not do: gevent's sockets, and so pooled connections, cannot cross threads.
    asyncio has no public way to change that mark; tests/test_private_names.py checks the private one.
    """
    import gevent
    import greenlet

    hub, parked = gevent.get_hub(), None

    def running_loop() -> asyncio.AbstractEventLoop | None:
        with suppress(RuntimeError):
            return asyncio.get_running_loop()
        return None

    def on_switch(event: str, greenlets: tuple[Any, Any]) -> None:
        nonlocal parked
        origin, target = greenlets
        if target is hub and running_loop() is loop:
            parked = origin
            asyncio._set_running_loop(None)
        elif target is parked:
            parked = None
            asyncio._set_running_loop(loop)
        if former is not None:
            former(event, greenlets)

    former = greenlet.settrace(on_switch)


_own_loop = PerProcess(_new_loop)


def complete(work: Awaitable[Any], loop: asyncio.AbstractEventLoop | None, must_end: Callable[[], bool]) -> Any:
    """Waits in this thread until ``work`` has really ended, cancelling it once if it must."""
    if loop is None or not loop.is_running():
        loop = _own_loop.get()
    tasks: list[asyncio.Task[Any]] = []

    async def attend() -> tuple[Any, BaseException | None]:
        tasks.extend(filter(None, [asyncio.current_task()]))
        try:
            return await work, None
        except BaseException as error:  # Raised here, SystemExit would stop the app's loop.
            return None, error

    future, cancelled = asyncio.run_coroutine_threadsafe(attend(), loop), False
    while not concurrent.futures.wait([future], _POLL_SECONDS).done and not future.done():
        if loop.is_closed():
            raise SchedulerError("the event loop was closed before the callback had finished")
        if tasks and not cancelled and must_end():
            cancelled = True
            loop.call_soon_threadsafe(tasks[0].cancel)
    result, failure = future.result()
    if (cancelled or isinstance(failure, asyncio.CancelledError)) and (offspring := OWNER.get()) is not None:
        offspring.cut_short = True
    if failure is not None:
        raise failure
    return result


async def off_loop(call: Callable[[Any], T], connection: Any) -> T:
    """Calls a blocking function with the caller's connection, without blocking the loop."""
    if hasattr(connection, "registry") and not hasattr(connection, "run_sync"):
        connection = connection()  # A scoped session belongs to this task or thread.
    if hasattr(connection, "run_sync"):
        result: T = await connection.run_sync(call)
        return result
    return await asyncio.to_thread(call, connection)
