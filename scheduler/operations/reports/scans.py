"""Reading where no index serves: a stretch of rows at a time until time is up, and runs by when they began."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa

from scheduler.domain.times import LAST_INSTANT, MINUTE
from scheduler.operations.reports.search import Condition
from scheduler.store.base import StoreBase
from scheduler.store.connection.session import Session

SCAN_SECONDS = 0.15
_FIRST_BATCH = 1000
_LARGEST_BATCH = 32_000
# A claim takes its start time before it waits for the database, so ids may lag by as long as that wait.
_DISORDER = MINUTE


class Page(NamedTuple):
    rows: list[Any]
    rest: Any = None  # the last row that was dealt with, if more may follow
    stopped: bool = False  # time ran out before the page was full


def batch_sizes(share: float = 1) -> Iterator[int]:
    """How many rows to read next, until time is up. They start short, as rows may be large."""
    size, deadline = _FIRST_BATCH, time.monotonic() + share * SCAN_SECONDS
    while True:
        began = time.monotonic()
        yield size
        if (now := time.monotonic()) >= deadline:
            return
        fitting = int(size * (deadline - now) / max(now - began, 0.001))
        size = max(_FIRST_BATCH, min(fitting, 2 * size, _LARGEST_BATCH))


class Order(NamedTuple):
    """An order that an index serves. A place in it is a row of ``places``."""

    places: Any
    after: Callable[[Any], Condition]
    up_to: Callable[[Any], Condition]

    def page(
        self, session: Session, listed: Any, scanned: list[Condition], start: Any, size: int, share: float
    ) -> Page:
        """The rows of ``listed`` after ``start`` that meet the ``scanned`` conditions, a stretch at a time."""
        found: list[Any] = []
        for batch_size in batch_sizes(share):
            ahead = [] if start is None else [self.after(start)]
            edge = session.execute(self.places.where(*ahead).offset(batch_size).limit(1)).first() if scanned else None
            stretch = ahead if edge is None else [*ahead, self.up_to(edge)]
            found += session.execute(listed.where(*stretch, *scanned).limit(size + 1 - len(found)))
            if len(found) > size:
                return Page(found[:size], found[size - 1])
            if edge is None:
                return Page(found)
            start = edge
        return Page(found, start, stopped=True)


class RunIds:
    """Ids rise with start times, so a time is found by bisecting them, and no run pays for another index."""

    def __init__(self, store: StoreBase, session: Session) -> None:
        runs, self._session = store.tables.runs, session
        self._ids = range((session.execute(sa.select(sa.func.max(runs.c.id))).scalar() or 0) + 1)
        # Passes over a start time that is plainly corrupt, which would mislead a bisection.
        sound = sa.select(runs.c.started_at).where(runs.c.started_at.between(1, LAST_INSTANT))
        self._next_start = sound.where(runs.c.id >= sa.bindparam("start")).order_by(runs.c.id).limit(1)

    def around(self, since: int, until: int) -> tuple[int, int]:
        """An id below which no run began in this time, and one from which none did."""
        return self.before(since), self._first_at(until + _DISORDER)

    def before(self, instant: int) -> int:
        return self._first_at(instant - _DISORDER)

    def first_start_from(self, run_id: int) -> int | None:
        return self._session.execute(self._next_start, {"start": run_id}).scalar()

    def _first_at(self, instant: int) -> int:
        def is_reached(run_id: int) -> bool:
            return (started_at := self.first_start_from(run_id)) is None or started_at >= instant

        return bisect_left(self._ids, True, key=is_reached)
