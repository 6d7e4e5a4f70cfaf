"""Following an event to its outcome, and cancelling a run."""

import time
from collections.abc import Iterator

from scheduler.domain.model import Run
from scheduler.domain.settings import check_count
from scheduler.errors import InvalidInput
from scheduler.execution.execute import Executor
from scheduler.store import Store
from scheduler.store.runs import LARGEST_ID

_FIRST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 0.25


class Following:
    def __init__(self, store: Store, executor: Executor) -> None:
        self._store = store
        self._executor = executor

    def first_id(self, event_id: int) -> int:
        """The id that the event's runs carry: for a retry, that of the event which it retries."""
        return self._store.read(lambda session: self._store.runs.first_event_id(session, event_id))

    def outcome(self, event_id: int, seconds: float) -> Run | None:
        pauses = _pauses(time.monotonic() + seconds)
        while not (found := self._look(event_id))[0] and (pause := next(pauses, None)) is not None:
            time.sleep(pause)
        return found[1]

    async def aoutcome(self, event_id: int, seconds: float) -> Run | None:
        """It holds no thread between looks, so any number of requests can wait."""
        import asyncio

        pauses = _pauses(time.monotonic() + seconds)
        while not (found := await asyncio.to_thread(self._look, event_id))[0] and (pause := next(pauses, 0)):
            await asyncio.sleep(pause)
        return found[1]

    def cancel_run(self, run_id: int) -> bool:
        requested = self._executor.cancel(check_count(run_id, "run_id", 1, LARGEST_ID))
        if requested is None:
            raise InvalidInput(f"there is no run {run_id}")
        return requested

    def _look(self, event_id: int) -> tuple[bool, Run | None]:
        """Whether no attempt remains, and if so the last run."""
        settled, run_id = self._store.read(lambda session: self._store.runs.outcome(session, event_id))
        return settled, None if run_id is None else self._store.runs.get(run_id)


def _pauses(deadline: float) -> Iterator[float]:
    pause = _FIRST_PAUSE_SECONDS
    while (left := deadline - time.monotonic()) > 0:
        yield min(pause, left)
        pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
