"""Reading due events in the order in which they start: by priority, then due time, then id. It claims nothing."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import sqlalchemy as sa

from scheduler.domain.lifecycle import Timetable, Wait
from scheduler.domain.registry import Hook
from scheduler.errors import InvalidInput, StoreUnavailable
from scheduler.store.base import StoreBase
from scheduler.store.conditions import startable
from scheduler.store.connection.session import OwnSession
from scheduler.store.dialects.base import chunks
from scheduler.store.events import readable, timetable_of
from scheduler.store.raw_sql import RawSQL, as_text, placeholders

# Longer arguments are read only when their event's turn comes: parsed, JSON can take 20 times its length.
_READ_AHEAD_LENGTH = 2048
_LAST_PRIORITY = 32_767
_MANY_EVENTS = 1000

_SPARE_SNOOZES = 32
_LINES_AT_ONCE = 64
_BLOCKERS_AT_ONCE = 1024
_BLOCKERS_TO_CHECK = 32

# The order of a line. An event does not hold it up while it is paused or cancelled, or while its hook is over its
# rate or served by no trigger.
_LINE = """
SELECT %s FROM {events} e {by_line}
WHERE %s AND e.due_at <= ? AND e.id + 0 <= ? AND e.id NOT IN (%s) AND {startable}
  AND (SELECT 1 FROM {hooks} h WHERE h.name = e.hook AND COALESCE(h.rate_until, 0) <= ?
                                 AND (h.name = ? OR h.seen_at >= ?)) = 1
  AND (e.hook = ? OR COALESCE((SELECT r.rate_until FROM {name_rates} r
                               WHERE r.hook = e.hook AND r.lock_name = e.lock_name), 0) <= ?)
ORDER BY %s e.priority, e.due_at, e.id LIMIT %d"""
_ONE_LINE = "e.lock_name = ?"

Place = tuple[int, int, int]  # an event's priority, due time and id
BEGINNING: Place = (-_LAST_PRIORITY - 2, 0, 0)
_EARLIEST = -(2**62)


class Schedule(NamedTuple):
    """The recurring event behind a waiting attempt."""

    revision: int
    timetable: Timetable
    has_checkpoint: bool  # The attempt has.


class DueEvent(NamedTuple):
    """A row as it was read. Its first three fields are its place. Long arguments are None."""

    priority: int
    due_at: int
    id: int
    revision: int
    hook: str
    args: str | None
    kwargs: str | None
    recurrence: str | None
    event_key: str | None
    attempt: int
    origin_id: int | None
    lock_name: str | None
    carried: str | None
    earlier: str | None
    retry_of: int
    waits: Wait | None
    scheduled_for: int | None
    missed: int
    by_hand: int
    schedule: Schedule | None = None  # For a waiting attempt whose event recurs.


class Scope(NamedTuple):
    """The events of one hook that a pass deals with: those that were stored and due when it looked."""

    hook: str
    due_by: int
    last_id: int = 2**62
    corrupt: frozenset[int] = frozenset()


class DueEvents:
    def __init__(self, store: StoreBase, sql: RawSQL) -> None:
        self._store = store
        self._sql = sql
        self._table = store.tables.events
        self._analyzed_id = 0

    def last_id(self, session: OwnSession) -> int:
        return session.execute(sa.select(sa.func.max(self._table.c.id))).scalar() or 0

    def prepare_for_backlog(self, last_id: int) -> None:
        """After many new events, makes sure that the planner knows of them."""
        if abs(last_id - self._analyzed_id) >= _MANY_EVENTS:
            # Only speed depends on it, and the next pass tries again.
            with suppress(StoreUnavailable), self._store.session() as session:
                self._store.dialect.update_statistics(session, self._table)
                self._analyzed_id = last_id

    def probe(self, session: OwnSession, after: int) -> tuple[int | None, int | None, int]:
        """The newest id, the first due time past ``after``, and the database's time: two index seeks."""
        query = "SELECT (SELECT MAX(id) FROM {events}), (SELECT MIN(due_at) FROM {events} WHERE due_at > ?), {now}"
        [(last_id, next_due, now)] = self._sql.run(session, query, [after]).fetchall()
        return last_id, next_due, now

    def is_idle(self, session: OwnSession, now: int) -> bool:
        """Whether no event is due and no lease is held, so that a pass would find nothing to run or to sweep."""
        query = "SELECT (SELECT MIN(due_at) FROM {events}) <= ? OR (SELECT COUNT(*) FROM {leases}) > 0"
        return not self._sql.column(session, query, [now])[0]

    def page(
        self, session: OwnSession, scope: Scope, after: Place, size: int, without_names: Sequence[str]
    ) -> list[DueEvent]:
        """Up to ``size`` events past a place. Fewer means that there are no more.

        Among ``without_names``, "" stands for the events that have no name and need a rate.
        Each priority is read apart, or the index would be read through all the events that are not yet due.
        """
        found: list[DueEvent] = []
        values = {"hook": scope.hook, "due_by": scope.due_by, "last_id": scope.last_id, "names": without_names}
        values["with_unnamed"] = int("" not in without_names)
        query = self._page_without_names if without_names else self._page
        priority, due_at, event_id = after
        while True:
            if priority != BEGINNING[0]:
                place = {"priority": priority, "due_at": due_at, "id": event_id, "size": size - len(found)}
                found += self._events(session, session.execute(query, values | place).all())
            if len(found) == size:
                return found
            following = session.execute(self._next_priority, {"hook": scope.hook, "priority": priority}).scalar()
            if following is None:
                return found
            priority, due_at, event_id = following, _EARLIEST, 0

    def by_id(self, session: OwnSession, ids: Sequence[int], *, whole: bool = False) -> list[DueEvent]:
        """``whole`` reads long arguments too."""
        query = self._whole_by_id if whole else self._by_id
        return [
            each
            for some in chunks(ids, 512)
            for each in self._events(session, session.execute(query, {"ids": some}).all())
        ]

    def handed_over(self, session: OwnSession, hook: Hook) -> list[DueEvent]:
        """The hook's hand-overs, while it is over its rate. Their runs are among its last, as no others start."""
        query = """
            SELECT (SELECT retry_id FROM {run_details} WHERE run_id = r.id) FROM {runs} r {by_status}
            WHERE status = 'snoozed' AND hook = ? ORDER BY status DESC, hook DESC, id DESC LIMIT ?"""
        ids = self._sql.column(session, query, [hook.name, hook.concurrency + _SPARE_SNOOZES])
        return sorted(each for each in self.by_id(session, list(filter(None, ids))) if each.waits == "hand-over")

    # Lines

    def any_ahead(self, events: Sequence[DueEvent]) -> tuple[str, list[Any]]:
        """A query, and its values, for another event with one of their lock names that comes before the last of them.

        There seldom is one, and this costs much less than asking for the first of each line.
        """
        last = max(event[:3] for event in events)
        listed, (before, place) = placeholders(events), self._store.dialect.before_place(last)
        where = f"lock_name IN ({listed}) AND {before} AND id + 0 NOT IN ({listed})"
        values = [*(event.lock_name for event in events), *place, *(event.id for event in events)]
        return f"SELECT 1 FROM {{events}} {{by_line}} WHERE {where} LIMIT 1", values

    def first_in_lines(self, session: OwnSession, lines: Sequence[tuple[str, Scope]], now: int) -> list[int | None]:
        """For each lock name, the id of the event that starts next, whichever its hook."""
        firsts: list[int | None] = []
        for some in chunks(lines, _LINES_AT_ONCE):
            queries, values = [], list[Any]()
            for name, scope in some:
                query, more = self._line("e.id", _ONE_LINE, scope, now, 1)
                queries.append(f"({query})")
                values += name, *more
            firsts += self._sql.run(session, "SELECT " + ", ".join(queries), values).fetchall()[0]
        return firsts

    def first_hook(self, session: OwnSession, name: str, scope: Scope) -> str | None:
        """The hook of the event that starts next in a line."""
        query, more = self._line("e.hook", _ONE_LINE, scope, scope.due_by, 1)
        return next(map(as_text, self._sql.column(session, query, [name, *more])), None)

    def behind_others(self, session: OwnSession, scope: Scope, events: Sequence[DueEvent], now: int) -> set[DueEvent]:
        """Those of one hook's events that wait for another hook's."""
        if not (firsts := self._firsts_of_others(session, scope, events, now)):
            return set()
        # A corrupt event holds up nothing. Reading them all would double the cost, and the rest move up in time.
        for first in self.by_id(session, [place[2] for place in sorted(firsts.values())[:_BLOCKERS_TO_CHECK]]):
            if first.args is not None and readable(first) is None:
                firsts.pop(first.lock_name or "", None)
        return {event for event in events if event.lock_name in firsts and firsts[event.lock_name] < event[:3]}

    def holding_up(self, session: OwnSession, scope: Scope, events: Sequence[DueEvent], now: int) -> list[DueEvent]:
        """The events of other hooks that are first in the lines of these, which are the first of their own hook."""
        own = {event.lock_name: event[:3] for event in reversed(events)}
        firsts = self._firsts_of_others(session, scope, events, now)
        return sorted(self.by_id(session, [place[2] for name, place in firsts.items() if place < own[name]]))

    def _firsts_of_others(
        self, session: OwnSession, scope: Scope, events: Sequence[DueEvent], now: int
    ) -> dict[str, Place]:
        """The place of the first event of another hook in each of their lines, if it is before the last of them."""
        names, firsts = {event.lock_name for event in events} - {None}, dict[str, Place]()

        def ask(lines: str, each: Sequence[Collection[str | None]], limit: int) -> int:
            before, last = self._store.dialect.before_place(events[-1][:3])
            where = f"{lines} AND {before} AND e.hook <> ?"
            query, more = self._line("e.lock_name, e.priority, e.due_at, e.id", where, scope, now, limit)
            query = " UNION ALL ".join([f"SELECT * FROM ({query}) line"] * len(each)) if len(each) > 1 else query
            values = [value for some in each for value in (*some, *last, scope.hook, *more)]
            rows = self._sql.run(session, query, values).fetchall()
            firsts.update({as_text(row[0]): row[1:] for row in reversed(rows)})
            return len(rows)

        while names:
            limit = min(4 * len(names), _BLOCKERS_AT_ONCE)
            if ask(f"e.lock_name IN ({placeholders(names)})", [names], limit) < limit:
                break
            if 0 < len(names := names - firsts.keys()) <= _LINES_AT_ONCE:  # Long lines are not read to their end.
                ask(_ONE_LINE, [[name] for name in names], 1)
                break
        return firsts

    def _events(self, session: OwnSession, rows: Sequence[Any]) -> list[DueEvent]:
        events = [DueEvent(*row) for row in rows]
        if not (waiting := [event.id for event in events if event.retry_of and event.origin_id]):
            return events
        schedules = {}
        for row in session.execute(self._schedules, {"ids": waiting}):
            with suppress(InvalidInput):  # Health reports the corrupt event, and its attempt goes ahead alone.
                schedules[row.id] = Schedule(row.revision, timetable_of(row), bool(row.has_checkpoint))
        return [each._replace(schedule=schedules[each.id]) if each.id in schedules else each for each in events]

    @cached_property
    def _schedules(self) -> sa.Executable:
        events, waiting, checkpoints = self._table, self._table.alias("waiting"), self._store.tables.checkpoints
        has_checkpoint = sa.exists().where(checkpoints.c.run_id == waiting.c.retry_of).label("has_checkpoint")
        return (
            sa.select(waiting.c.id, *events.c["revision", "recurrence", "due_at", "earlier"], has_checkpoint)
            .join_from(waiting, events, events.c.id == waiting.c.origin_id + 0)
            .where(waiting.c.id.in_(sa.bindparam("ids", expanding=True)), events.c.recurrence.is_not(None))
        )

    def _line(self, columns: str, where: str, scope: Scope, now: int, limit: int) -> tuple[str, tuple[Any, ...]]:
        """A query for the first events of lines, and the values that follow those of ``where``."""
        # MariaDB sorts a whole line if the order names the lock name that is given.
        by_name = "" if where.startswith(_ONE_LINE) else "e.lock_name,"
        query = _LINE % (columns, where, ", ".join(map(str, scope.corrupt or [0])), by_name, limit)
        return query, (
            scope.due_by,
            scope.last_id,
            now,
            scope.hook,
            scope.due_by - self._store.late_after,
            scope.hook,
            now,
        )

    def _select(self, *, whole: bool = False) -> "sa.Select[*tuple[Any, ...]]":
        events = self._table
        texts = ("args", "kwargs", "carried")
        args, kwargs, carried = (sa.func.length(events.c[name]) for name in texts)
        short = args + kwargs + sa.func.coalesce(carried, 0) <= _READ_AHEAD_LENGTH
        arguments = {} if whole else {name: sa.case((short, events.c[name])) for name in texts}
        return sa.select(*(arguments.get(name, events.c[name]) for name in DueEvent._fields[:-1]))

    @cached_property
    def _by_id(self) -> sa.Executable:
        return self._select().where(self._table.c.id.in_(sa.bindparam("ids", expanding=True)))

    @cached_property
    def _whole_by_id(self) -> sa.Executable:
        return self._select(whole=True).where(self._table.c.id.in_(sa.bindparam("ids", expanding=True)))

    @cached_property
    def _next_priority(self) -> sa.Executable:
        events = self._table
        later = events.c.priority > sa.bindparam("priority", type_=sa.Integer)
        query = sa.select(events.c.priority).where(events.c.hook == sa.bindparam("hook"), later)
        return query.where(events.c.priority <= _LAST_PRIORITY).order_by(events.c.priority).limit(1)

    @cached_property
    def _page(self) -> "sa.Select[*tuple[Any, ...]]":
        tables, events = self._store.tables, self._table
        hook = sa.bindparam("hook", type_=events.c.hook.type)
        after = (sa.bindparam("due_at", type_=sa.BigInteger), sa.bindparam("id", type_=sa.BigInteger))
        return (
            self._select()
            .where(events.c.hook == hook, events.c.priority == sa.bindparam("priority"))
            .where(events.c.due_at <= sa.bindparam("due_by"))
            .where(events.c.id + 0 <= sa.bindparam("last_id"))  # + 0 keeps planners off the primary key
            .where(self._store.dialect.after((events.c.due_at, events.c.id), after), startable(tables, events))
            .order_by(events.c.due_at, events.c.id)
            .limit(sa.bindparam("size", type_=sa.Integer))
        )

    @cached_property
    def _page_without_names(self) -> sa.Executable:
        name, waits = self._table.c.lock_name, self._table.c.waits
        unnamed = name.is_(None) & ((sa.bindparam("with_unnamed", type_=sa.Integer) == 1) | (waits == "hand-over"))
        return self._page.where(unnamed | name.not_in(sa.bindparam("names", expanding=True)))
