"""``current_run().each``: a loop that a later attempt can resume. The gaps between its items are the safe points."""

import json
import sys
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from contextvars import ContextVar
from datetime import date, time
from decimal import Decimal
from functools import cache, wraps
from pathlib import PurePath
from typing import Any, Generic, TypeVar
from uuid import UUID

from scheduler.domain.arguments import dump_value
from scheduler.domain.model import Snooze
from scheduler.errors import ConfigurationError, InvalidInput, SchedulerError
from scheduler.execution.run_state import RunState

T = TypeVar("T")

_STORED_AS_TEXT = (UUID, Decimal, PurePath, date, time)
_GROUP_TASKS: ContextVar[set[object]] = ContextVar("hookcron_group_tasks")


class Each(Generic[T]):
    """Its checkpoint is ``{"each": the key of the last item finished, "done": how many are finished}``."""

    def __init__(
        self,
        run: RunState,
        items: Iterable[T] | AsyncIterable[T],
        key: Callable[[T], Any] | None,
        load: Callable[[], Any],
        save: Callable[[Any], None],
    ) -> None:
        if key is not None and not callable(key):
            raise InvalidInput(
                f"the key of each() must be a function, as in key=lambda item: item.id, not {key!r:.200}"
            )
        self._run = run
        self._items: Any = items
        self._key = key
        self._load = load
        self._save = save
        self._begun = False
        self._resumed = False  # The items have left out the finished ones themselves, and vouch for their order.
        self._finished: Any = None  # The key at which an earlier attempt ended, as stored.
        self._previous: Any = None  # The key of the last item seen.
        self._in_hand: Any = None  # That key, as it is stored.
        self._done = self._done_before = 0
        self._interruption: Exception | None = None
        self._tasks = _follow_group_tasks()

    def __iter__(self) -> Iterator[T]:
        self._begin()
        for item in self._items:
            if self._admit(item):
                yield item
                self._finish_item()

    async def __aiter__(self) -> AsyncIterator[T]:
        import asyncio

        await asyncio.to_thread(self._begin)
        async for item in self._items if isinstance(self._items, AsyncIterable) else _as_async(self._items):
            if self._admit(item):
                yield item
                await asyncio.to_thread(self._finish_item)

    def _begin(self) -> None:
        if self._begun:
            raise ConfigurationError("the items of each() can be looped over only once")
        self._begun = True
        if (stored := self._load()) is not None:
            if not isinstance(stored, dict) or stored.keys() != {"each", "done"}:
                raise ConfigurationError(
                    "each() cannot go on from what an earlier attempt gave to checkpoint(): "
                    "retry the run with restart=True"
                )
            self._finished, self._done = stored["each"], stored["done"]
        if (remaining := self._run.registry.remaining(self._items, self._key, self._finished)) is not None:
            self._items, self._key, self._resumed = remaining, remaining.key, True
        elif isinstance(self._items, set | frozenset):  # Its own order differs from process to process.
            self._items = sorted(self._items, key=self._key)
        self._done_before = self._done
        self._interrupt(self._reason_to_end())

    def _admit(self, item: T) -> bool:
        """False for an item that an earlier attempt finished."""
        key = item if self._key is None else self._key(item)
        if not self._resumed:
            if self._previous is not None and not _follows(key, self._previous):
                raise InvalidInput(
                    f"each() needs keys that ascend, but {key!r:.200} comes after {self._previous!r:.200}: "
                    "sort the items by a key that no two of them share. A retry without restart=True skips lower keys"
                )
            self._previous = key
            if self._finished is not None and not _follows(key, _load_key(self._finished, like=key)):
                return False
            self._finished = None
        self._in_hand = _dump_key(key)
        dump_value(self._in_hand, "key of each()")  # Refused later, the item would be repeated by every retry.
        self._raise_interruption()
        return True

    def _interrupt(self, reason: Exception | None) -> None:
        """Only if an item is left. But an iterator is not asked, since it may not give that item a second time."""
        self._interruption = reason
        if isinstance(self._items, Iterator | AsyncIterator):
            self._raise_interruption()

    def _raise_interruption(self) -> None:
        if self._interruption is not None:
            self._run.interruption = self._interruption
            raise self._interruption

    def _finish_item(self) -> None:
        run = self._run
        self._done += 1
        self._save({"each": self._in_hand, "done": self._done})
        run.set_progress(self._done, self._total(), run.progress and run.progress[2])
        if self._done - self._done_before == run.registry.interrupt_after:
            run.stopping = lambda: True
        # An attempt does one item before it hands over, so even the shortest budget gets on.
        if run.stopping() and not run.timed_out() and self._is_safe_point():
            self._interrupt(Snooze(0))
        else:
            self._interrupt(self._reason_to_end())

    def _is_safe_point(self) -> bool:
        """The hand-over would roll back a transaction with its checkpoints, and cancel the tasks of finished items."""
        return not self._tasks and self._run.registry.framework_transaction() is None

    def _reason_to_end(self) -> Exception | None:
        if not self._run.should_end():
            return None
        return SchedulerError(f"each() was told to stop, with {self._done:,} items finished")

    def _total(self) -> int | None:
        if self._resumed:
            return None if self._items.count is None else self._done_before + self._items.count
        return max(self._done, len(self._items)) if isinstance(self._items, Sized) else None


def _follow_group_tasks() -> set[object]:
    """From now on, the set holds the unfinished tasks that the calling code starts in a task group."""
    if "asyncio" in sys.modules:
        _wrap_asyncio_groups()
    if "anyio" in sys.modules:
        with suppress(RuntimeError):  # The caller is no coroutine.
            _wrap_anyio_groups(sys.modules["anyio"].create_task_group().__class__)
    _GROUP_TASKS.set(tasks := set[object]())
    return tasks


@cache
def _wrap_asyncio_groups() -> None:
    """asyncio has no public way to list a group's tasks."""
    from asyncio import TaskGroup

    create_task = TaskGroup.create_task

    @wraps(create_task)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        task = create_task(*args, **kwargs)
        if (tasks := _GROUP_TASKS.get(None)) is not None:
            tasks.add(task)
            task.add_done_callback(tasks.discard)
        return task

    TaskGroup.create_task = wrapper  # type: ignore[method-assign]


@cache
def _wrap_anyio_groups(kind: Any) -> None:
    start_soon = kind.start_soon

    @wraps(start_soon)
    def wrapper(group: Any, function: Any, *args: Any, **options: Any) -> Any:
        if (tasks := _GROUP_TASKS.get(None)) is None:
            return start_soon(group, function, *args, **options)

        @wraps(function)
        async def task(*args: Any) -> Any:
            try:
                return await function(*args)
            finally:
                tasks.discard(task)

        tasks.add(task)
        return start_soon(group, task, *args, **options)

    kind.start_soon = wrapper


async def _as_async(items: Iterable[T]) -> AsyncIterator[T]:
    for item in items:
        yield item


def _follows(key: Any, earlier: Any) -> bool:
    try:
        return bool(key > earlier)
    except TypeError:
        raise InvalidInput(f"each() cannot compare the key {key!r:.200} with {earlier!r:.200}") from None


def _has_parts(key: object) -> bool:
    """A tuple, a list or the like, such as a row of SQLAlchemy's."""
    return isinstance(key, Sequence) and not isinstance(key, str | bytes)


def _dump_key(key: Any) -> Any:
    if _has_parts(key):
        return [_dump_key(part) for part in key]
    if isinstance(key, _STORED_AS_TEXT):
        return str(key)
    if isinstance(key, str | int | float):
        return json.loads(json.dumps(key))  # A subclass, such as an enum, as its plain value.
    raise InvalidInput(
        f"each() cannot store a key of type {type(key).__name__}: give it a key= that returns a number, text, "
        "a UUID, a date, a time, a path or a tuple of them"
    )


def _load_key(stored: Any, like: Any) -> Any:
    """The store holds no types, so a key comes back as the type of the one that it is compared with."""
    if _has_parts(like) and isinstance(stored, list):
        parts = [*map(_load_key, stored, like), *stored[len(like) :]]
        return parts if isinstance(like, list) else tuple(parts)
    if isinstance(like, _STORED_AS_TEXT) and isinstance(stored, str):
        kind: Any = type(like)
        return getattr(kind, "fromisoformat", kind)(stored)
    return stored
