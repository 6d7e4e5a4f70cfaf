"""Enters the app's ``@around`` generators where the callbacks run: in their task, or in their thread."""

import contextvars
import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from typing import Any

from scheduler.execution.current_run import CurrentRun
from scheduler.execution.run_state import RunState


class _Around:
    """An around may raise another exception, but cannot swallow one: a failure or a snooze would count as a success."""

    def __init__(self, around: Any, current: CurrentRun) -> None:
        self.is_async = inspect.isasyncgenfunction(around)
        self._block: Any = asynccontextmanager(around)(current) if self.is_async else contextmanager(around)(current)

    def __enter__(self) -> None:
        self._block.__enter__()

    def __exit__(self, *raised: object) -> None:
        self._block.__exit__(*raised)

    async def __aenter__(self) -> None:
        await self._block.__aenter__() if self.is_async else self.__enter__()

    async def __aexit__(self, *raised: object) -> None:
        await self._block.__aexit__(*raised) if self.is_async else self.__exit__(*raised)


async def in_task(run: RunState, current: CurrentRun, callbacks: Callable[[RunState], Awaitable[Any]]) -> Any:
    async with AsyncExitStack() as stack:
        for around in run.registry.surroundings.arounds:
            await stack.enter_async_context(_Around(around, current))
        return await callbacks(run)


def in_thread(run: RunState, current: CurrentRun, callbacks: Callable[[RunState], Any]) -> Any:
    with ExitStack() as stack:
        for around in (_Around(each, current) for each in run.registry.surroundings.arounds):
            stack.enter_context(_on_the_loop(around, run) if around.is_async else around)
        return callbacks(run)


@contextmanager
def _on_the_loop(around: _Around, run: RunState) -> Iterator[None]:
    """Holds an async block open in one task while this thread goes on, with the variables that the block has set."""
    import asyncio

    from scheduler.execution.event_loops import complete

    raised: list[BaseException] = []
    may_leave = asyncio.Event()

    async def hold(entered: asyncio.Future[contextvars.Context]) -> BaseException | None:
        try:
            async with around:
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
        yield
    except BaseException as error:
        raised.append(error)
        raise
    finally:
        complete(leave(), task.get_loop(), lambda: False)
