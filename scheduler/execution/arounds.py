"""Enters the app's ``@around`` generators where the callbacks run: in their task, or in their thread."""

import contextvars
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from typing import Any

from scheduler.execution.current_run import CurrentRun
from scheduler.execution.run_state import RunState


async def in_task(run: RunState, current: CurrentRun, callbacks: Callable[[], Awaitable[Any]]) -> Any:
    async with AsyncExitStack() as stack:
        for around in run.registry.surroundings.arounds:
            if inspect.isasyncgenfunction(around):
                await stack.enter_async_context(_async(around, current))
            else:
                stack.enter_context(_plain(around, current))
        return await callbacks()


def in_thread(run: RunState, current: CurrentRun, callbacks: Callable[[], Any]) -> Any:
    with ExitStack() as stack:
        for around in run.registry.surroundings.arounds:
            is_async = inspect.isasyncgenfunction(around)
            stack.enter_context(_on_the_loop(_async(around, current), run) if is_async else _plain(around, current))
        return callbacks()


# An around may raise another exception, but cannot swallow one: a failure or a snooze would count as a success.


@contextmanager
def _plain(around: Any, current: CurrentRun) -> Iterator[None]:
    raised: list[BaseException] = []
    with contextmanager(around)(current), _noting(raised):
        yield
    if raised:
        raise raised.pop()


@asynccontextmanager
async def _async(around: Any, current: CurrentRun) -> AsyncIterator[None]:
    raised: list[BaseException] = []
    async with asynccontextmanager(around)(current):
        with _noting(raised):
            yield
    if raised:
        raise raised.pop()


@contextmanager
def _noting(raised: list[BaseException]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        raised.append(error)
        raise


@contextmanager
def _on_the_loop(manager: AbstractAsyncContextManager[None], run: RunState) -> Iterator[None]:
    """Holds an async block open in one task while this thread goes on, with the variables that the block has set."""
    import asyncio

    from scheduler.execution.event_loops import complete

    raised: list[BaseException] = []
    may_leave = asyncio.Event()

    async def hold(entered: asyncio.Future[contextvars.Context]) -> BaseException | None:
        try:
            async with manager:
                entered.set_result(contextvars.copy_context())
                await may_leave.wait()
                if raised:
                    raise raised.pop()
        except BaseException as error:  # Raised here, SystemExit would stop the loop.
            return error
        return None

    async def enter() -> tuple[asyncio.Task[BaseException | None], contextvars.Context]:
        entered = asyncio.get_running_loop().create_future()
        task = asyncio.create_task(hold(entered))
        try:
            await asyncio.wait([task, entered], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            task.cancel()
        else:
            if not task.done():
                return task, entered.result()
        raise await task or asyncio.CancelledError()

    async def leave() -> None:
        may_leave.set()
        if (error := await task) is not None:
            raise error

    task, context = complete(enter(), run.registry.loop, run.must_end)
    for variable, value in context.items():
        variable.set(value)
    try:
        with _noting(raised):
            yield
    finally:
        complete(leave(), task.get_loop(), lambda: False)
