"""Work that was given up, and that nobody has retried or dismissed. The table ``failures`` lists it.

A later success of the same work resolves it too. Readers work that out for themselves, and housekeeping writes it
down, so that a run which succeeds pays nothing.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from scheduler.domain.model import FAILURES
from scheduler.store.base import StoreBase
from scheduler.store.connection.session import Session
from scheduler.store.dialects.base import Rarely, chunks
from scheduler.store.run_stats import RunStats
from scheduler.store.schema import Tables
from scheduler.store.shortlists import Listed, Shortlist

Resolution = Literal["retried", "dismissed", "superseded"]
FAILURES_IN_A_ROW = 3
_BATCH = 1001
_REVIEWED = 1500  # of the newest that were given up: more than health counts
_SHORT_ARGUMENTS = 200
_RETURNED = ("succeeded", "timed_out")  # the statuses of a run that may have done its work


class FailingKey(NamedTuple):
    hook: str
    key: str
    in_a_row: int
    last_id: int


def is_unsuccessful(runs: sa.FromClause, *, by_index: bool = True) -> sa.ColumnElement[bool]:
    failed = Rarely(runs.c.status.in_(FAILURES)) if by_index else (runs.c.status + "").in_(FAILURES)
    return failed & runs.c.finished_at.is_not(None)


def has_failed(tables: Tables, runs: sa.FromClause) -> sa.ColumnElement[bool]:
    """Of the unsuccessful runs, it leaves out one that returned late, or that failed once it had been cancelled.

    One whose retry was cancelled afterwards counts, or a debounce would hide a hook that always fails.
    """
    details, verdict = tables.run_details, sa.func.coalesce(runs.c.verdict, "")
    retry = sa.select(details.c.retry_id).where(details.c.run_id == runs.c.id).correlate(runs).scalar_subquery()
    return (verdict != "succeeded") & ((verdict != "cancelled") | retry.is_not(None))


def has_succeeded(runs: sa.FromClause) -> sa.ColumnElement[bool]:
    """However late. A success of an earlier release has no verdict."""
    return sa.func.coalesce(runs.c.verdict, runs.c.status) == "succeeded"


class Failures:
    def __init__(self, store: StoreBase) -> None:
        self._store = store
        self._runs = store.tables.runs
        self._table = store.tables.failures
        self._failing = Shortlist(store, "failing key")

    def given_up(self, session: Session, *conditions: sa.ColumnElement[bool]) -> Iterator[Any]:
        """Newest first: each run's id, hook and key."""
        for rows in self.candidates(session, *conditions):
            superseded = self.later_successes(session, [row.id for row in rows])
            yield from (row for row in rows if row.id not in superseded)

    def later_successes(self, session: Session, run_ids: Collection[int]) -> dict[int, int]:
        """For each of these runs, a later success of its recurring event, or with its key and arguments.

        With ``catch_up`` each occurrence is work of its own, which no other makes good.
        """
        return {
            run_id: success
            for some in chunks(list(run_ids), _BATCH)
            for ids, success in (*self._by_event(session, some), *self._by_key(session, some))
            for run_id in ids
            if success is not None and success > run_id
        }

    def failing_keys(self, session: Session) -> list[FailingKey]:
        """Keys with enough failed first attempts since their last success or dismissal, latest first."""
        runs, listed = self._runs, self._failing.read(session)
        # A simple query first, since a tick would pay for compiling the others.
        any_new = sa.select(runs.c.id).where(is_unsuccessful(runs), runs.c.id > listed.ceiling).limit(1)
        if not listed.ids and session.execute(any_new).first() is None:
            return []
        keys = sa.select(runs.c.hook, runs.c.event_key, sa.func.max(runs.c.id).label("last_id"))
        keys = keys.where(runs.c.attempt == 1, sa.func.length(runs.c.event_key) > 0)
        keys = keys.group_by(runs.c.hook, runs.c.event_key)
        # Only a new failure can make a key a failing one.
        newer = keys.where(is_unsuccessful(runs), runs.c.id > listed.ceiling)
        queries = [newer if listed.ceiling else newer.having(sa.func.count() >= FAILURES_IN_A_ROW)]
        for some in chunks(list(listed.ids), _BATCH):
            queries.append(keys.where(is_unsuccessful(runs, by_index=False), runs.c.id.in_(some)))
        found = (key for query in queries for key in self._in_a_row(session, query.subquery()))
        last = {(key.hook, key.key): key for key in sorted(found, key=lambda key: key.last_id)}
        return sorted((key for key in last.values() if key.in_a_row >= FAILURES_IN_A_ROW), key=lambda key: -key.last_id)

    def _in_a_row(self, session: Session, keys: sa.Subquery) -> list[FailingKey]:
        other = self._runs.alias("other")
        clears = has_succeeded(other) | (other.c.resolution == "dismissed")
        cleared = sa.func.coalesce(_last_with_key(other, keys, clears), 0).label("cleared")
        since = sa.select(keys, cleared).subquery()
        failed = (other.c.status + "").in_(FAILURES) & (other.c.attempt == 1) & has_failed(self._store.tables, other)
        count = sa.select(sa.func.count()).where(_same_key(other, since), other.c.id > since.c.cleared, failed)
        query = sa.select(since.c.hook, since.c.event_key, count.scalar_subquery(), since.c.last_id)
        return [FailingKey(*row) for row in session.execute(query.where(since.c.last_id > since.c.cleared))]

    def resolve(self, session: Session, run_ids: Collection[int], resolution: Resolution) -> int:
        """Returns how many were unresolved failures."""
        runs, resolved = self._runs, 0
        failed = is_unsuccessful(runs, by_index=False) | (runs.c.verdict == "given_up")
        unresolved = failed & runs.c.resolution.is_(None)
        for some in chunks(sorted(run_ids), _BATCH):
            # Locked first, so that the update never waits for a row that it merely passes.
            query = sa.select(runs.c.id).where(runs.c.id.in_(some), unresolved).with_for_update(skip_locked=True)
            if held := session.execute(query).scalars().all():
                session.execute(runs.update().where(runs.c.id.in_(held)).values(resolution=resolution))
                session.execute(self._table.delete().where(self._table.c.run_id.in_(held)))
                resolved += len(held)
        return resolved

    def review(self) -> None:
        """For housekeeping. It reads outside a transaction, so as to hold up no writer."""
        with self._store.session() as session:
            # Read first: every other run up to the ceiling has ended by now, so the reads below judge it.
            ceiling, undecided = RunStats(self._store).progress(session)
            newest = [row.id for row in islice(chain.from_iterable(self.candidates(session)), _REVIEWED)]
            superseded = self.later_successes(session, newest)
            failing = {key.last_id for key in self.failing_keys(session)}

        def note(session: Session) -> None:
            self.resolve(session, superseded, "superseded")
            self._failing.write(session, Listed(ceiling, failing | undecided))

        self._store.write(note)

    def candidates(self, session: Session, *conditions: sa.ColumnElement[bool]) -> Iterator[Sequence[Any]]:
        """Batches of runs, newest first, each of which is still given up unless ``later_successes`` names it."""
        runs, listed = self._runs, self._table.c.run_id
        # The ids are read apart, so that no condition leads a planner through the runs by another index.
        page = ids = sa.select(listed).order_by(listed.desc()).limit(_BATCH)
        query = sa.select(*runs.c["id", "hook", "event_key", "started_at"]).order_by(runs.c.id.desc())
        while some := session.execute(page).scalars().all():
            if rows := session.execute(
                query.where(runs.c.id.in_(some), runs.c.resolution.is_(None), *conditions)
            ).all():
                yield rows
            if len(some) < _BATCH:
                return
            page = ids.where(listed < some[-1])

    def _by_event(self, session: Session, run_ids: Sequence[int]) -> Iterator[tuple[list[int], int | None]]:
        runs, events, other = self._runs, self._store.tables.events, self._runs.alias("other")
        recurring = sa.select(runs.c.id, runs.c.origin_id).join(events, events.c.id == runs.c.origin_id)
        groups = _grouped(
            session.execute(recurring.where(runs.c.id.in_(run_ids), events.c.recurrence.is_not(None), self._merges()))
        )
        success = sa.select(other.c.id).where(
            has_succeeded(other),
            other.c.hook == runs.c.hook,
            other.c.id > runs.c.id,
            other.c.origin_id == runs.c.origin_id,
        )
        # Each status by itself, so that its index serves.
        lasts = (success.where(other.c.status == each).order_by(other.c.id.desc()).limit(1) for each in _RETURNED)
        in_time, late = (sa.func.coalesce(last.scalar_subquery(), 0) for last in lasts)
        return self._look_up(session, groups, in_time, late)

    def _by_key(self, session: Session, run_ids: Sequence[int]) -> Iterator[tuple[list[int], int | None]]:
        runs, other = self._runs, self._runs.alias("other")
        arguments = runs.c.args + runs.c.kwargs
        # Long arguments stay in the database, and each of their runs is looked up by itself.
        alike = sa.case((sa.func.length(arguments) <= _SHORT_ARGUMENTS, arguments))
        keyed = sa.select(runs.c.id, runs.c.hook, runs.c.event_key, alike).where(runs.c.id.in_(run_ids))
        rows = session.execute(keyed.where(sa.func.length(runs.c.event_key) > 0, self._merges()))
        groups = _grouped((run_id, hook, key, text or run_id) for run_id, hook, key, text in rows)
        same = (other.c.args == runs.c.args) & (other.c.kwargs == runs.c.kwargs) & (other.c.id > runs.c.id)
        return self._look_up(session, groups, _last_with_key(other, runs, same & has_succeeded(other)))

    def _merges(self) -> sa.ColumnElement[bool]:
        hooks = self._store.tables.hooks
        return (self._runs.c.hook + "").not_in(sa.select(hooks.c.name).where(hooks.c.catch_up != 0))

    def _look_up(
        self, session: Session, groups: dict[int, list[int]], *successes: sa.ColumnElement[int]
    ) -> Iterator[tuple[list[int], int | None]]:
        if groups:
            query = sa.select(self._runs.c.id, *successes).where(self._runs.c.id.in_(groups))
            yield from ((groups[first], max(found)) for first, *found in session.execute(query).all())


def _grouped(rows: Any) -> dict[int, list[int]]:
    """The ids in the first column, grouped by the other columns, under the least id of each group."""
    groups: dict[tuple[Any, ...], list[int]] = {}
    for run_id, *rest in rows:
        groups.setdefault(tuple(rest), []).append(run_id)
    return {min(ids): ids for ids in groups.values()}


def _same_key(runs: sa.FromClause, of: sa.FromClause) -> sa.ColumnElement[bool]:
    return (runs.c.event_key == of.c.event_key) & (runs.c.hook + "" == of.c.hook)  # Only the key's index may serve.


def _last_with_key(runs: sa.FromClause, of: sa.FromClause, condition: sa.ColumnElement[bool]) -> sa.ColumnElement[int]:
    query = sa.select(runs.c.id).where(_same_key(runs, of), condition)
    return query.order_by(runs.c.event_key.desc(), runs.c.id.desc()).limit(1).scalar_subquery()
