"""What health asks of the store beyond the overview. Each read is bounded, or served by an index."""

import secrets
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from scheduler.domain.arguments import load_arguments
from scheduler.domain.model import FAILURES
from scheduler.domain.recurrence import Recurrence
from scheduler.errors import InvalidInput
from scheduler.operations.reports.occurrences import Occurrences
from scheduler.operations.reports.overview import Count, RunSummary, is_instant, readable_recurrence
from scheduler.operations.reports.suspect_events import SuspectEvents, is_misshapen, may_have_a_twin
from scheduler.store import Store
from scheduler.store.conditions import not_cancelled, startable
from scheduler.store.connection.session import OwnSession
from scheduler.store.dialects.base import chunks
from scheduler.store.events import as_added
from scheduler.store.failures import has_failed, has_succeeded
from scheduler.store.run_stats import RunStats
from scheduler.store.runs import load_progress, to_run
from scheduler.store.shared_values import ALL_DISMISSED, MANUAL_PASS

_SAMPLE = 1000
_FEW = 100
# Larger arguments are left out of a sample, which could otherwise come to a gigabyte.
_SAMPLED_LENGTH = 20_000


class Corrupt(NamedTuple):
    what: Literal["event", "run"]
    id: int
    hook: str
    reason: str


class Sampled(NamedTuple):
    id: int
    hook: str
    args: list[Any]
    kwargs: dict[str, Any]


class _Undo(Exception):
    pass


class Inspection:
    def __init__(self, store: Store, session: OwnSession, *, brief: bool = False) -> None:
        """In a large store, where any sample is a small part, a ``brief`` one reads fewer rows."""
        self._brief = brief
        self._store = store
        self._tables = store.tables
        self._session = session

    @cached_property
    def _ranges(self) -> list[sa.ColumnElement[bool]] | None:
        return SuspectEvents(self._store).ranges(self._session, brief=self._brief)

    @property
    def reads_less(self) -> bool:
        """Whether it may miss what one that is not brief would find."""
        return self._brief and self._ranges is not None

    @cached_property
    def _parsed(self) -> int:
        """How many rows a sample has."""
        return _FEW if self.reads_less else _SAMPLE

    @cached_property
    def _is_open(self) -> sa.ColumnElement[bool]:
        return RunStats(self._store).open_now(self._session)

    def _among_suspects(self, query: Any) -> list[Any]:
        queries = [query.where(each) for each in self._ranges] if self._ranges else [query]
        return [row for each in queries for row in self._session.execute(each.limit(_SAMPLE))]

    def created_at(self) -> int:
        return int(self._session.execute(sa.select(self._tables.schema.c.created_at)).scalar() or 0)

    def last_manual_pass(self) -> int | None:
        return self._store.shared_values.read(self._session, MANUAL_PASS).get("last")

    def try_writing(self) -> None:
        """Writes a row and rolls it back. A replica or a read-only account refuses it."""
        with suppress(_Undo), self._session.transaction():
            self._session.execute(self._tables.marks.insert().values(kind="probe", name=secrets.token_hex(16), value=0))
            raise _Undo

    def corrupt_events(self) -> list[Corrupt]:
        """Those of an odd shape are parsed, and the earliest: one that cannot run works its way to the front."""
        events = self._tables.events
        misshapen = is_misshapen(events)
        suspects = sa.select(events.c.id, sa.case((misshapen, 1), else_=0).label("misshapen"))
        suspects = suspects.where(misshapen | events.c.recurrence.is_not(None)).order_by(sa.desc("misshapen"))
        rows = self._among_suspects(suspects)
        earliest = sa.select(events.c.id).order_by(events.c.due_at, events.c.id).limit(self._parsed)
        sample = {*(row.id for row in rows), *self._session.execute(earliest).scalars()}
        wanted = _is_small(events) | events.c.id.in_([row.id for row in rows if row.misshapen][:_FEW])
        query = sa.select(events).where(events.c.id.in_(sample), wanted)
        return list(_unreadable("event", self._session.execute(query).all()))

    def corrupt_runs(self) -> list[Corrupt]:
        """Among the newest."""
        runs = self._tables.runs
        columns = [sa.null().label("error") if column.name == "error" else column for column in runs.c]
        newest = sa.select(*columns).where(_is_small(runs)).order_by(runs.c.id.desc()).limit(self._parsed)
        return list(_unreadable("run", self._session.execute(newest).all()))

    def alike_events(self) -> list[Any]:
        """Events without a key that share their hook and positional arguments with another."""
        events = self._tables.events
        shared = sa.select(events.c.digest + 0).where(may_have_a_twin(events)).distinct()
        digests = {row[0] for row in self._among_suspects(shared)}
        if not digests:
            return []
        query = sa.select(events.c.id, events.c.hook, events.c.digest, events.c.kwargs, events.c.recurrence)
        query = query.add_columns(events.c.due_at).limit(_SAMPLE)
        query = query.where(events.c.digest.in_(digests), events.c.event_key.is_(None), events.c.retry_of + 0 == 0)
        query = query.where(_is_small(events), is_instant(sa.func.coalesce(events.c.due_at, 0)))
        # Apart, so that a flood of one-offs cannot hide a doubled schedule.
        kinds = events.c.recurrence.is_(None), events.c.recurrence.is_not(None)
        return [row for kind in kinds for row in self._session.execute(query.where(kind))]

    def events_due_before(self, hook: str, instant: int) -> list[Any]:
        """The due times and lock names of the oldest and the newest, so that one long line hides few others."""
        events = self._tables.events
        query = sa.select(events.c.due_at, events.c.lock_name).limit(_SAMPLE)
        query = query.where(events.c.hook == hook, events.c.due_at.between(0, instant - 1), startable(self._tables))
        rows = list(self._session.execute(query.order_by(events.c.due_at, events.c.id)))
        if len(rows) == _SAMPLE:
            rows += self._session.execute(query.order_by(events.c.due_at.desc(), events.c.id.desc()))
        return rows

    def due_under(self, lock_name: str, now: int) -> Count:
        """The due events that have this lock name."""
        events = self._tables.events
        return self._count(sa.select(events.c.id).where(events.c.lock_name == lock_name, events.c.due_at <= now))

    def starts_since(self, hook: str, instant: int) -> Count:
        runs = self._tables.runs
        newest = sa.select(runs.c.started_at).where(runs.c.hook == hook).order_by(runs.c.id.desc()).limit(_SAMPLE + 1)
        started_at = newest.subquery().c.started_at
        return self._count(sa.select(started_at).where(started_at >= instant))

    def _count(self, rows: Any) -> Count:
        counted = sa.select(sa.func.count()).select_from(rows.limit(_SAMPLE + 1).subquery())
        number = self._session.execute(counted).scalar_one()
        return Count(min(number, _SAMPLE), more=number > _SAMPLE)

    def sample_events(self, hooks: Collection[str]) -> Iterator[Sampled]:
        """Of each hook, those that are due first and last. The more hooks, the fewer of each."""
        events, share = self._tables.events, max(self._parsed // max(len(hooks), 1), 10)
        query = sa.select(*events.c["id", "args", "kwargs"]).where(events.c.hook == sa.bindparam("name"))
        query = query.where(not_cancelled(self._tables), _is_small(events)).limit(share)
        first = query.order_by(events.c.due_at, events.c.id)
        last = query.order_by(events.c.due_at.desc(), events.c.id.desc())
        for hook in hooks:
            rows = list(self._session.execute(first, {"name": hook}))
            if len(rows) == share:
                rows += self._session.execute(last, {"name": hook})
            for event_id, args, kwargs in rows:
                with suppress(InvalidInput):  # It is reported as corrupt.
                    yield Sampled(event_id, hook, *load_arguments(args, kwargs))

    def lock_names_released_since(self, instant: int) -> set[str]:
        """Among the newest runs."""
        runs = self._tables.runs
        newest = sa.select(runs.c.lock_name, runs.c.finished_at).order_by(runs.c.id.desc()).limit(_SAMPLE).subquery()
        query = sa.select(newest.c.lock_name).where(newest.c.lock_name.is_not(None), newest.c.finished_at >= instant)
        return set(self._session.execute(query).scalars())

    def failures_since(self, last_successes: Mapping[str, int]) -> dict[str, int]:
        """For each hook, how many runs have failed since the given one, or since a later one that returned late."""
        runs = self._tables.runs
        late = self._by_hook(sa.func.max(runs.c.id), last_successes, runs.c.status == "timed_out", has_succeeded(runs))
        failed = runs.c.status.in_(FAILURES), has_failed(self._tables, runs)
        return self._by_hook(sa.func.count(), {**last_successes, **late}, *failed)

    def _by_hook(self, value: Any, after: Mapping[str, int], *conditions: sa.ColumnElement[bool]) -> dict[str, int]:
        """An aggregate of each hook's runs after the given one."""
        runs, values = self._tables.runs, {}
        for some in chunks(list(after.items()), _FEW):
            since = sa.or_(*((runs.c.hook == hook) & (runs.c.id > run_id) for hook, run_id in some))
            query = sa.select(runs.c.hook, value).where(*conditions, since).group_by(runs.c.hook)
            values.update({row[0]: row[1] for row in self._session.execute(query)})
        return values

    def planned_ahead(self, hook: str, now: int) -> list[Any]:
        return self._store.events.planned_ahead(self._session, hook, now)

    def awaiting_retry(self, runs: Collection[RunSummary]) -> set[int]:
        return set(Occurrences(self._store, self._session).waiting_attempts(runs)) if runs else set()

    @cached_property
    def dismissed_up_to(self) -> dict[str, int]:
        """For each hook whose failures have all been dismissed, its last run at that time."""
        return self._store.shared_values.read(self._session, ALL_DISMISSED)

    def leaseless_runs(self) -> set[int]:
        """A lease ends in the same commit as its runs, so these follow only from a change made by hand."""
        runs, leases = self._tables.runs, self._tables.leases
        query = sa.select(runs.c.id).where(self._is_open, ~sa.exists().where(leases.c.token == runs.c.token))
        return set(self._session.execute(query).scalars())

    def leftovers(self) -> dict[int, str]:
        """For each open run whose program has exited, its own words on the processes that it still waits for."""
        runs, details = self._tables.runs, self._tables.run_details
        exited = (details.c.run_id == runs.c.id) & details.c.exit_code.is_not(None)
        said = sa.select(details.c.progress).where(exited).scalar_subquery()
        rows = self._session.execute(sa.select(runs.c.id, said).where(self._is_open))
        return {run_id: each.message for run_id, stored in rows if (each := load_progress(stored)) and each.message}

    def detail_times(self, column: Literal["cancel_requested_at", "reported_at"]) -> dict[int, int]:
        """When each open run was asked to stop, or last reported progress, if it has."""
        runs, details = self._tables.runs, self._tables.run_details
        time = sa.select(details.c[column]).where(details.c.run_id == runs.c.id).scalar_subquery()
        rows = self._session.execute(sa.select(runs.c.id, time).where(self._is_open))
        return {run_id: at for run_id, at in rows if isinstance(at, int)}

    def recurrences(self, event_ids: Collection[int]) -> dict[int, Recurrence | None]:
        events = self._tables.events
        query = sa.select(events.c.id, events.c.recurrence)
        return {
            row.id: readable_recurrence(row.recurrence)
            for some in chunks(list(event_ids), _SAMPLE)
            for row in self._session.execute(query.where(events.c.id.in_(some)))
        }


def _is_small(table: sa.Table) -> sa.ColumnElement[bool]:
    return sa.func.length(table.c.args) + sa.func.length(table.c.kwargs) <= _SAMPLED_LENGTH


def _unreadable(what: Literal["event", "run"], rows: Collection[Any]) -> Iterator[Corrupt]:
    for row in rows:
        try:
            as_added(row.id, row) if what == "event" else to_run(row)
        except InvalidInput as error:
            yield Corrupt(what, row.id, row.hook, str(error))
