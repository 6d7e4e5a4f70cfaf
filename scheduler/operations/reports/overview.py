"""Where each hook and group stands, for health, metrics and the dashboard. Its cost does not grow with the history."""

import json
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sqlalchemy as sa

from scheduler.domain.model import STATUSES, Group
from scheduler.domain.recurrence import Recurrence, load_recurrence
from scheduler.domain.times import LAST_INSTANT
from scheduler.errors import InvalidInput
from scheduler.guard.liveness import is_proved_dead
from scheduler.store import Store
from scheduler.store.conditions import cancelled_retries, holds_its_event
from scheduler.store.connection.session import Session
from scheduler.store.dialects.base import chunks
from scheduler.store.leases import Lease
from scheduler.store.run_stats import RunStat, RunStats

_GROUPS_SHOWN = 5
_MEMBERS_READ = 10_000  # for all that are shown
_CHUNK = 200
_MANY_EVENTS = 50_000
_COUNTED_OF_MANY = 1000


class Count(NamedTuple):
    number: int
    more: bool = False  # Counting stopped there.

    def __str__(self) -> str:
        return f"{self.number:,}{'+' if self.more else ''}"

    def __bool__(self) -> bool:
        return self.number > 0


class NextEvent(NamedTuple):
    id: int
    due_at: int
    recurrence: Recurrence | None
    attempt: int
    lock_name: str | None


class RunSummary(NamedTuple):
    """A run without its arguments and error, which may be large."""

    id: int
    hook: str
    origin_id: int
    status: str
    due_at: int
    started_at: int
    finished_at: int | None
    deadline_at: int | None
    attempt: int
    token: str
    host: str
    pid: int
    lock_name: str | None
    resolution: str | None
    verdict: str | None


@dataclass
class HookSummary:
    name: str
    lock_name: str
    paused: bool = False
    seen_at: int | None = None  # the last pass of a process that knows the hook
    declared: bool = False  # A trigger has stored a schedule that the code declares.
    catch_up: bool = False
    pending: int = 0
    due: int = 0  # and neither paused by its key nor behind an attempt that waits
    counted_all: bool = True  # of its events
    next_event: NextEvent | None = None
    open_runs: list[RunSummary] = field(default_factory=list)
    last_by_status: dict[str, RunSummary] = field(default_factory=dict)  # of finished runs

    @property
    def pending_count(self) -> Count:
        return Count(self.pending, not self.counted_all)

    @property
    def due_count(self) -> Count:
        return Count(self.due, not self.counted_all and self.due == self.pending)

    @property
    def last_run(self) -> RunSummary | None:
        """The newest that has finished."""
        return max(self.last_by_status.values(), default=None)

    @property
    def last_success(self) -> RunSummary | None:
        return self.last_by_status.get("succeeded")


@dataclass
class Overview:
    """Times are microseconds. ``hooks`` is sorted by name."""

    now: int
    hooks: dict[str, HookSummary]
    leases: list[Lease]
    run_stats: list[RunStat]
    given_up: dict[str, Count] = field(default_factory=dict)  # Health fills it in.
    checked_briefly: bool = False  # Likewise: it has read fewer rows than ``check`` does.


def read_overview(store: Store, known: Collection[str] = ()) -> Overview:
    return store.read(lambda session: summarize(store, session, known))


def summarize(
    store: Store, session: Session, known: Collection[str], *, skip_events: Collection[int] = (), exact: bool = True
) -> Overview:
    """Every hook that has a row, an event or a run in the store, and those in ``known``.

    Unless it is ``exact``, only each hook's first events are counted where there are very many.
    """
    reader = _Reader(store, session)
    now = store.now(session)
    reader.hooks()
    # In the order of an event's life, so that one which moves on meanwhile is seen twice, not missed.
    reader.events(now, skip_events, exact)
    reader.open_runs(RunStats(store).open_now(session))
    leases = read_leases(store, session)
    run_stats = [stat for stat in RunStats(store).read(session) if stat.status in STATUSES]
    reader.last_runs(run_stats)
    for name in known:
        reader.summary(name)
    return Overview(now, dict(sorted(reader.summaries.items())), leases, run_stats)


def read_leases(store: Store, session: Session) -> list[Lease]:
    """One whose holder is known to have died on this host counts as expired at once."""
    return [
        lease._replace(expires_at=lease.read_at) if lease.pid != os.getpid() and is_proved_dead(lease.token) else lease
        for lease in store.leases.read(session)
    ]


class _Reader:
    def __init__(self, store: Store, session: Session) -> None:
        self.summaries: dict[str, HookSummary] = {}
        self._tables = store.tables
        self._execute = session.execute
        self._session = session
        runs = store.tables.runs
        times = runs.c.due_at, runs.c.started_at, sa.func.coalesce(runs.c.finished_at, 0)
        self._runs = sa.select(*(runs.c[name] for name in RunSummary._fields)).where(*map(is_instant, times))

    def summary(self, name: str) -> HookSummary:
        return self.summaries.setdefault(name, HookSummary(name, name))

    def hooks(self) -> None:
        for row in self._execute(sa.select(self._tables.hooks).filter_by(renamed_to=None)):
            facts = bool(row.paused), row.seen_at, row.declaration is not None, bool(row.catch_up)
            self.summaries[row.name] = HookSummary(row.name, row.lock_name, *facts)

    def events(self, now: int, skip: Collection[int], exact: bool) -> None:
        events = self._tables.events
        # coalesce keeps planners off the index by time, which would have them visit every row out of order.
        sound = is_instant(sa.func.coalesce(events.c.due_at, 0))
        counted = sound & events.c.id.not_in([*skip, *self._cancelled_retries()])
        many = not exact and self._execute(sa.select(events.c.id).offset(_MANY_EVENTS).limit(1)).first() is not None
        free = self._not_held_back()
        firsts = []
        for name, pending, due_now, due_at in self._count_events(counted, free, now, many):
            if pending:
                hook = self.summary(name)
                hook.pending, hook.due, hook.counted_all = pending, due_now, not many or pending < _COUNTED_OF_MANY
                firsts += [] if due_at is None else [(events.c.hook == name) & (events.c.due_at == due_at)]
        for some in chunks(firsts, _CHUNK):
            ids = sa.select(sa.func.min(events.c.id)).where(sa.or_(*some), counted, free).group_by(events.c.hook)
            heads = sa.select(*events.c["id", "hook", "due_at", "recurrence", "attempt", "lock_name"])
            for row in self._execute(heads.where(events.c.id.in_(self._execute(ids).scalars().all()))):
                event = NextEvent(row.id, row.due_at, readable_recurrence(row.recurrence), row.attempt, row.lock_name)
                self.summary(row.hook).next_event = event

    def _count_events(
        self, counted: sa.ColumnElement[bool], free: sa.ColumnElement[bool], now: int, many: bool
    ) -> Iterable[Any]:
        """For each hook: its name, how many events it has, how many of the free ones are due, and their first time."""
        events = self._tables.events

        def figures(due_at: sa.ColumnElement[int]) -> tuple[Any, ...]:
            return sa.func.count(), sa.func.count(sa.case((due_at <= now, 1))), sa.func.min(due_at)

        due_at = sa.case((free, events.c.due_at)).label("free_at")
        if not many:
            return self._execute(sa.select(events.c.hook, *figures(due_at)).where(counted).group_by(events.c.hook))
        # Without the hook's name, a long column that MySQL would copy for each row and then group by.
        first = sa.select(due_at).where(counted, events.c.hook == sa.bindparam("name")).order_by(events.c.due_at)
        query = sa.select(*figures(first.limit(_COUNTED_OF_MANY).subquery().c.free_at))
        return [
            (name, *self._execute(query, {"name": name}).one()) for name in hooks_with_events(self._session, events)
        ]

    def _not_held_back(self) -> sa.ColumnElement[bool]:
        """By id, so that the count needs only an index."""
        tables, events, other = self._tables, self._tables.events, self._tables.events.alias("other")
        # For a join, SQLite would read every keyed event.
        has_paused_key = sa.tuple_(other.c.hook, other.c.event_key).in_(sa.select(tables.paused_keys))
        paused = sa.select(other.c.id).where(has_paused_key, other.c.event_key.is_not(None))
        held = sa.select(other.c.origin_id).where(other.c.origin_id > 0, holds_its_event(tables, other))
        found = [query for query in (paused, held) if self._execute(query.limit(1)).first() is not None]
        return sa.and_(events.c.id.is_not(None), *(events.c.id.not_in(query) for query in found))

    def _cancelled_retries(self) -> list[int]:
        """Found apart, so that the count needs only an index."""
        if self._execute(sa.select(self._tables.cancellations.c.id).limit(1)).first() is None:
            return []
        return list(self._execute(cancelled_retries(self._tables)).scalars())

    def open_runs(self, is_open: sa.ColumnElement[bool]) -> None:
        for run in sorted(RunSummary(*row) for row in self._execute(self._runs.where(is_open))):
            self.summary(run.hook).open_runs.append(run)

    def last_runs(self, run_stats: list[RunStat]) -> None:
        last = {(stat.hook, stat.status): stat.last_id for stat in sorted(run_stats, key=lambda t: t.last_id)}
        for some in chunks(list(last.values()), 5 * _CHUNK):
            for row in self._execute(self._runs.where(self._tables.runs.c.id.in_(some))):
                if row.status in STATUSES and row.finished_at is not None:
                    self.summary(row.hook).last_by_status[row.status] = RunSummary(*row)


def hooks_with_events(session: Session, events: sa.Table) -> Iterator[str]:
    """One index lookup for each, where DISTINCT would read every event."""
    following = sa.select(events.c.hook).where(events.c.hook > sa.bindparam("last")).order_by(events.c.hook).limit(1)
    last = ""
    while last := session.execute(following, {"last": last}).scalar() or "":
        yield last


def is_instant(column: sa.ColumnElement[Any]) -> sa.ColumnElement[bool]:
    return column.between(0, LAST_INSTANT)


def readable_recurrence(text: str | None) -> Recurrence | None:
    try:
        return None if text is None else load_recurrence(text)
    except InvalidInput:
        return None  # Health reports it.


class GroupProgress(NamedTuple):
    id: int
    hook: str
    then: str
    created_at: int
    total: int
    ended: int
    counts: Group | None  # None if ``ended`` is an estimate


def newest_groups(store: Store, session: Session, hook: str | None = None) -> tuple[list[GroupProgress], bool]:
    """Those that have not ended, or all of one hook's. Also returns whether there are more.

    Counting one reads all of its members, so a large one is only sampled.
    """
    table = store.tables.groups
    wanted = table.c.summary_id.is_(None) if hook is None else table.c.hook == hook
    query = sa.select(table).where(wanted, table.c.waits_for.is_not(None)).order_by(table.c.id.desc())
    rows, found = session.execute(query.limit(_GROUPS_SHOWN + 1)).all(), []
    most = _MEMBERS_READ // max(sum(row.summary_id is None for row in rows[:_GROUPS_SHOWN]), 1)
    for row in rows[:_GROUPS_SHOWN]:
        if row.summary_id is None and row.total > most:
            counts, pending = None, store.groups.estimate_pending(session, row.id, one_in=row.total // most + 1)
        elif (counts := next(store.groups.find(session, table.c.id == row.id), None)) is not None:
            pending = counts.pending
        else:
            continue  # It has been pruned meanwhile.
        then, ended = json.loads(row.summary)["hook"], max(row.total - pending, 0)
        found.append(GroupProgress(row.id, row.hook, then, row.created_at, row.total, ended, counts))
    return found, len(rows) > _GROUPS_SHOWN
