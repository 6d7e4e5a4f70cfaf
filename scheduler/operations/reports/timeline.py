"""The runs in a window of time: one by one where a hook has few, and counted by cell where it has many."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sqlalchemy as sa

from scheduler.operations.reports.scans import RunIds, batch_sizes
from scheduler.store.base import StoreBase
from scheduler.store.conditions import is_held, is_paused, not_cancelled
from scheduler.store.connection.session import Session
from scheduler.store.dialects.base import EqualByIndex
from scheduler.store.run_stats import RunStats

CELLS = 120
BARS_IN_LANE = 750
_BARS_IN_ALL = 2000
_CELLS_IN_ALL = 750
_FOLLOWING = 100  # of a hook's runs after the window. The longest overdue are among the first to start.


class RunGroup(NamedTuple):
    """A hook's runs of one status that began in one cell."""

    runs: int
    started_at: int
    finished_at: int
    latest: int  # the greatest lateness
    first_id: int

    def join(self, other: "RunGroup") -> "RunGroup":
        return RunGroup(
            self.runs + other.runs,
            min(self.started_at, other.started_at),
            max(self.finished_at, other.finished_at),
            max(self.latest, other.latest),
            min(self.first_id, other.first_id),
        )


@dataclass
class Lane:
    hook: str
    runs: list[Any] = field(default_factory=list)
    groups: dict[tuple[int, str], RunGroup] = field(default_factory=dict)  # by cell and status
    uncounted_until: int | None = None  # time ran out, and runs that began earlier were not read
    first_due: Any = None  # of its pending events
    overdue_since: int | None = None  # the first due time of runs that began only after the window


class Timeline:
    def __init__(self, store: StoreBase, session: Session) -> None:
        self._runs, self._events = store.tables.runs, store.tables.events
        self._session = session
        self._stats = RunStats(store)
        self._ids = RunIds(store, session)
        events, name = self._events, sa.bindparam("name", type_=self._events.c.hook.type)
        # An event is not late while its key is paused, or while an earlier occurrence waits for its next attempt.
        free = not_cancelled(store.tables) & ~is_paused(store.tables) & ~is_held(store.tables)
        due = sa.select(events.c.due_at).where(
            EqualByIndex(events.c.hook, name), events.c.due_at < sa.bindparam("until")
        )
        self._first_free = due.where(free).order_by(events.c.hook, events.c.due_at).limit(1)

    def lanes(self, hooks: Mapping[str, int], since: int, until: int, now: int) -> tuple[list[Lane], int]:
        """A lane for each hook, given with its concurrency, and an id above those of the window's runs."""
        runs, execute = self._runs, self._session.execute
        low, high = self._ids.around(since, until)
        bars = sa.select(*runs.c["id", "hook", "status", "due_at", "started_at", "finished_at", "token"])
        within = (runs.c.id >= low) & (runs.c.id < high)
        lanes, counts = {hook: Lane(hook) for hook in hooks}, {}
        # Each statement is built once: that takes longer than to run it.
        name = sa.bindparam("name", type_=runs.c.hook.type)
        ids = sa.select(runs.c.id).where(runs.c.hook == name, within).limit(BARS_IN_LANE + 1)
        due = self._session.database.dialect.first_due(self._events, name)
        figures = sa.select(sa.func.count(), due).select_from(ids.subquery())
        # What began earlier may reach into the window. With several slots, short runs can follow a long one.
        earlier = bars.where(runs.c.hook == name, runs.c.id < low).order_by(runs.c.id.desc())
        one, several = earlier.limit(1), earlier.limit(BARS_IN_LANE)
        for hook, lane in lanes.items():
            counts[hook], lane.first_due = execute(figures, {"name": hook}).one()
            if type(lane.first_due) is int and lane.first_due < until:
                lane.first_due = execute(self._first_free, {"name": hook, "until": until}).scalar()
            lane.runs += execute(one if hooks[hook] == 1 else several, {"name": hook})
        # Where some lanes must be counted, their cells need half of the room.
        room, grouped = _BARS_IN_ALL // (1 if sum(counts.values()) <= _BARS_IN_ALL else 2), []
        for hook in sorted(counts, key=counts.__getitem__):
            if counts[hook] > min(room, BARS_IN_LANE):
                grouped.append(lanes[hook])
            elif counts[hook]:
                room -= counts[hook]
                lanes[hook].runs += execute(bars.where(runs.c.hook == hook, within))
        # An open run is never counted into a cell, so that its bar can show a silent holder.
        for run in execute(bars.where(self._stats.open_now(self._session), runs.c.id + 0 < high)):
            if run.hook in lanes and all(run.id != each.id for each in lanes[run.hook].runs):
                lanes[run.hook].runs.append(run)
        for lane in lanes.values():
            lane.runs = sorted((run for run in lane.runs if _shows(run, since, until)), key=lambda run: run.started_at)
        if grouped:
            self._count(grouped, low, high, since, until)
        if until < now:
            self._find_overdue(lanes.values(), until)
        return list(lanes.values()), high

    def _find_overdue(self, lanes: Iterable[Lane], until: int) -> None:
        runs, name = self._runs, sa.bindparam("name", type_=self._runs.c.hook.type)
        later = (runs.c.id >= self._ids.before(until)) & (runs.c.started_at > until)
        following = sa.select(runs.c.due_at).where(runs.c.hook == name, later).order_by(runs.c.id).limit(_FOLLOWING)
        due_at = following.subquery().c.due_at
        query = sa.select(sa.func.min(due_at)).where(due_at.between(0, until - 1))
        for lane in lanes:
            lane.overdue_since = self._session.execute(query, {"name": lane.hook}).scalar()

    def _count(self, lanes: Sequence[Lane], low: int, high: int, since: int, until: int) -> None:
        """Newest first, for as long as time allows."""
        runs, by_hook = self._runs, {lane.hook: lane.groups for lane in lanes}
        end, elapsed = runs.c.finished_at, runs.c.started_at - since
        cell = elapsed - elapsed % ((until - since) // min(CELLS, _CELLS_IN_ALL // len(lanes)))
        query = (
            sa.select(
                cell.label("cell"),
                runs.c.hook,
                runs.c.status,
                sa.func.count(),
                sa.func.min(runs.c.started_at),
                sa.func.max(end),
                sa.func.max(runs.c.started_at - runs.c.due_at),
                sa.func.min(runs.c.id),
            )
            .where(runs.c.hook.in_(by_hook), runs.c.started_at <= until, end >= since)
            .group_by(sa.text("cell"), runs.c.hook, runs.c.status)
        )
        for batch_size in batch_sizes():
            edge = max(low, high - batch_size)
            rows = self._session.execute(query.where(runs.c.id.between(edge, high - 1)))
            for offset, hook, status, *figures in rows:
                if all(type(figure) is int for figure in figures):
                    group, groups = RunGroup(*figures), by_hook[hook]
                    groups[offset, status] = group.join(groups[offset, status]) if (offset, status) in groups else group
            if (high := edge) == low:
                return
        reached = self._ids.first_start_from(high)
        for lane in lanes:
            lane.uncounted_until = reached or until


def _shows(run: Any, since: int, until: int) -> bool:
    end = until if run.finished_at is None else run.finished_at
    times = (run.due_at, run.started_at, end)
    return all(type(each) is int for each in times) and run.started_at <= until and end >= since
