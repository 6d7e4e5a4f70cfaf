"""Tells the middleware when an event that this process stored comes due, so that it needs no visitor to start.

It asks the store nothing. Each pass tells it the store's time, and which hooks still have due events.
"""

import bisect
import math
import threading
import time
from dataclasses import dataclass

from scheduler.dispatch.passes import Due
from scheduler.domain.times import SECOND

# The latest are forgotten. A site with that many has visitors.
_MOST_KEPT = 10_000
# An event is noted before its transaction commits. This long after, a pass that does not find it is believed.
_OWN_COMMIT_SECONDS = 2
_CALLERS_COMMIT_SECONDS = 30
_SHORTEST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30


@dataclass
class _Owed:
    """A hook's events that have come due, and that no pass has yet found gone. ``due_at`` is in the store's time."""

    due_at: int
    since: float
    committed_by: float
    look_at: float = 0


class Reminders:
    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._coming: list[tuple[int, str, float]] = []  # due_at, hook, committed_by
        self._owed: dict[str, _Owed] = {}
        self._offset = time.time() - time.monotonic()  # From the monotonic clock to the store's.

    def add(self, hook: str, due_at: int, *, in_callers_transaction: bool) -> None:
        committed_by = time.monotonic() + (_CALLERS_COMMIT_SECONDS if in_callers_transaction else _OWN_COMMIT_SECONDS)
        with self._mutex:
            bisect.insort(self._coming, (due_at, hook, committed_by))
            del self._coming[_MOST_KEPT:]

    def wants_pass(self) -> bool:
        with self._mutex:
            now = self._collect()
            return any(owed.look_at <= now for owed in self._owed.values())

    def pass_begins(self) -> float:
        """Returns what ``pass_found`` needs."""
        with self._mutex:
            return self._collect()

    def pass_found(self, due: Due, began: float) -> None:
        """A hook may be busy in another process, which need not notice our event. So we ask again, ever less often."""
        with self._mutex:
            now = time.monotonic()
            self._offset = due.now / SECOND - now
            for name, owed in list(self._owed.items()):
                if owed.since > began:
                    continue
                found = due.since.get(name, math.inf) <= owed.due_at
                if found:
                    owed.committed_by = 0
                    if due.hooks[name].rate is not None:  # Its backlog moves only as often as we ask.
                        owed.since = now
                if name in due.over_rate:
                    owed.look_at = due.over_rate[name] / SECOND - self._offset
                elif found or due.now < owed.due_at or began < owed.committed_by:
                    pause = max((now - owed.since) / 2, _SHORTEST_PAUSE_SECONDS)
                    owed.look_at = now + min(pause, _LONGEST_PAUSE_SECONDS)
                else:
                    del self._owed[name]

    def _collect(self) -> float:
        now = time.monotonic()
        count = bisect.bisect_right(self._coming, (now + self._offset) * SECOND, key=lambda each: each[0])
        for due_at, hook, committed_by in self._coming[:count]:
            old = self._owed.get(hook) or _Owed(due_at, now, committed_by)
            self._owed[hook] = _Owed(max(due_at, old.due_at), now, max(committed_by, old.committed_by))
        del self._coming[:count]
        return now
