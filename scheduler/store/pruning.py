"""Queries that delete old rows. Nothing here waits for a row that somebody else holds."""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import sqlalchemy as sa

from scheduler.domain.times import DAY, HOUR, LAST_INSTANT
from scheduler.store.backfill import Backfill
from scheduler.store.base import StoreBase
from scheduler.store.conditions import cancelled_retries
from scheduler.store.connection.session import Session
from scheduler.store.dialects.base import chunks
from scheduler.store.run_stats import WATERMARK, RunStats
from scheduler.store.runs import is_open
from scheduler.store.waiting_attempts import WaitingAttempts

_TURN = ("housekeeping", "turn")
BATCH = 1000
# Enough that a few open or corrupt runs at the front hide nothing behind them.
_SURVEYED_RUNS = 100
# Of two processes that have one hook, the longer keep_runs holds until it has not been asked for in this long.
_SHORTEN_AFTER = DAY


class Survey(NamedTuple):
    turn: int | None  # when a host last did the housekeeping
    watermark: int | None
    last_run: int | None
    deferred_run: int | None  # one that was still open when the counting passed it
    oldest: int | None  # when the oldest run that may be pruned ended
    shortest_keep: int | None  # of any hook's keep_runs
    cancellation: int | None
    undoable: int | None  # when the oldest event that can be put back was cancelled
    event_span: int | None  # of the ids, which is at least the number of events less one
    name_rate: int | None  # when the first lock name's starts no longer count against its rate
    checkpoint: int | None  # any run that has one
    ended_group: int | None  # the summary of any
    backfilled: int | None  # the id up to which no run lacks a verdict

    @property
    def has_uncounted_runs(self) -> bool:
        return self.deferred_run is not None or (self.last_run or 0) > (self.watermark or 0)

    @property
    def lacks_backfill(self) -> bool:
        return (self.backfilled or 0) < (self.watermark or 0)


class Pruning:
    def __init__(self, store: StoreBase) -> None:
        self._store = store
        self._tables = tables = store.tables
        self.run_stats = RunStats(store)
        self._is_turn = (tables.marks.c.kind == _TURN[0]) & (tables.marks.c.name == _TURN[1])
        self._turn = sa.select(tables.marks.c.value).where(self._is_turn)

    def survey(self, session: Session) -> Survey:
        """One statement, which is all that an idle pass pays."""
        tables, oldest = self._tables, self._oldest_finished(0, _SURVEYED_RUNS).subquery()
        first_event, last_event = (sa.select(end(tables.events.c.id)) for end in (sa.func.min, sa.func.max))
        queries = (
            self._turn,
            self.run_stats.watermark,
            sa.select(sa.func.max(tables.runs.c.id)),
            self.run_stats.deferred.limit(1),
            sa.select(sa.func.min(oldest.c.ended_at)),
            sa.select(sa.func.min(tables.hooks.c.keep_runs)),
            sa.select(sa.func.max(tables.cancellations.c.id)),
            sa.select(sa.func.min(tables.cancelled_events.c.cancelled_at)),
            sa.select(last_event.scalar_subquery() - first_event.scalar_subquery()),
            sa.select(sa.func.min(tables.name_rates.c.expires_at)),
            sa.select(sa.func.min(tables.checkpoints.c.run_id)),
            sa.select(sa.func.min(tables.groups.c.summary_id)),
            Backfill(self._store).progress.ceiling,
        )
        return Survey(*session.execute(sa.select(*(query.scalar_subquery() for query in queries))).one())

    def create_shared_values(self, session: Session) -> None:
        rows = [{"kind": kind, "name": name, "value": 0} for kind, name in (WATERMARK, _TURN)]
        session.execute(self._store.dialect.upsert(self._tables.marks, ("kind", "name")), rows)

    def move_turn(self, session: Session, old: int, new: int) -> bool:
        """Of the hosts that saw ``old``, one succeeds."""
        if session.execute(self._turn.with_for_update(skip_locked=True)).scalar() != old:
            return False
        session.execute(self._tables.marks.update().where(self._is_turn).values(value=new))
        return True

    def ask_to_keep(self, names: Collection[str], keep: int, now: int) -> None:
        """Notes how long the runs of this process's hooks are to be kept, for whichever process prunes."""
        hooks = self._tables.hooks
        age = sa.func.abs(now - hooks.c.keep_runs_at)
        outdated = sa.select(hooks.c.name).where(
            (sa.func.coalesce(hooks.c.keep_runs, 0) < keep)
            | ((hooks.c.keep_runs == keep) & (age > HOUR))
            | (age > _SHORTEN_AFTER)
        )

        def note(session: Session, some: Collection[str]) -> None:
            free = session.execute(outdated.where(hooks.c.name.in_(some)).with_for_update(skip_locked=True))
            these = hooks.c.name.in_(free.scalars().all())
            session.execute(hooks.update().where(these).values(keep_runs=keep, keep_runs_at=now))

        found = self._store.read(lambda session: session.execute(outdated).scalars().all())
        for some in chunks([name for name in found if name in names], 500):
            self._store.write(partial(note, some=some))

    def cutoffs(self, session: Session, own_keep: int, now: int) -> dict[str | None, int]:
        """The runs that ended before these times are to go: by hook, and under None those of any hook."""
        hooks, tallies = self._tables.hooks, self._tables.tallies
        # A program that serves a hook and has not said how long to keep its runs is left to prune them itself.
        unsaid = sa.case((hooks.c.seen_at > now - own_keep, LAST_INSTANT), else_=own_keep)
        query = sa.select(tallies.c.hook, sa.func.coalesce(hooks.c.keep_runs, unsaid)).distinct()
        keeps = dict(session.execute(query.outerjoin(hooks, hooks.c.name == tallies.c.hook)).all())
        longest = max(keeps.values(), default=own_keep)
        return {None: now - longest} | {name: now - keep for name, keep in keeps.items() if keep < longest}

    def prune_runs(self, session: Session, hook: str | None, before: int, after_id: int) -> int | None:
        """Deletes one batch of runs that ended ``before``. Returns the id to go on after, or None at the end."""
        runs = self._tables.runs
        counted = runs.c.id <= self.run_stats.watermark.scalar_subquery()
        first = self._oldest_finished(after_id, BATCH).where(counted, runs.c.id.not_in(self.run_stats.deferred))
        oldest = (first if hook is None else first.where(runs.c.hook == hook)).subquery()
        old = session.execute(sa.select(oldest.c.id).where(oldest.c.ended_at < before)).scalars().all()
        if self._delete(session, runs, old):
            for table in (self._tables.run_details, self._tables.failures):
                gone = sa.select(table.c.run_id).where(
                    table.c.run_id.in_(old), ~sa.exists().where(runs.c.id == table.c.run_id)
                )
                self._drop(session, gone)
        return max(old, default=None)

    def drop_cancelled_retries(self, session: Session) -> bool:
        """Those that were queued while their event was being cancelled. Returns whether to go on."""
        events, hidden = self._tables.events, session.execute(cancelled_retries(self._tables).limit(BATCH)).scalars()
        free = sa.select(events.c.id).where(events.c.id.in_(list(hidden))).with_for_update(skip_locked=True)
        return WaitingAttempts(self._store).remove(session, session.execute(free).scalars().all()) == BATCH

    def drop_cancellations(self, session: Session, before: int) -> bool:
        """Those that no retry, and no run that could queue one, still needs. Returns whether to go on."""
        events, runs, notes = self._tables.events, self._tables.runs, self._tables.cancellations
        spent = sa.select(notes.c.id).where(
            notes.c.cancelled_at < before,
            notes.c.origin_id.not_in(sa.select(runs.c.origin_id).where(is_open(runs))),
            notes.c.origin_id.not_in(sa.select(events.c.origin_id).where(events.c.origin_id.is_not(None))),
        )
        return self._drop(session, spent) == BATCH

    def drop_unused_checkpoints(self, session: Session) -> None:
        """A run's end deletes its own. These were kept for a retry that is gone, or a failure that is pruned."""
        events, runs, checkpoints = self._tables.events, self._tables.runs, self._tables.checkpoints
        unused = sa.select(checkpoints.c.run_id).where(
            ~sa.exists().where(events.c.id == checkpoints.c.retry_id),
            ~sa.exists().where(self._tables.cancelled_events.c.id == checkpoints.c.retry_id),  # It can be put back.
            ~sa.exists().where(runs.c.id == checkpoints.c.run_id, runs.c.verdict == "given_up"),
            checkpoints.c.run_id.not_in(sa.select(runs.c.id).where(is_open(runs))),
            checkpoints.c.run_id.not_in(sa.select(sa.func.coalesce(runs.c.retry_of, 0)).where(is_open(runs))),
        )
        self._drop(session, unused)

    def drop_groups(self, session: Session, before: int) -> None:
        """Those that ended ``before``, unless their summary may still ask for the counts."""
        events, runs, groups = self._tables.events, self._tables.runs, self._tables.groups
        old = sa.select(groups.c.id).where(
            groups.c.ended_at < before,
            ~sa.exists().where(events.c.id == groups.c.summary_id),
            ~sa.exists().where(events.c.origin_id == groups.c.summary_id),
            ~sa.exists().where(runs.c.origin_id == groups.c.summary_id, runs.c.status + "" != "succeeded"),
        )
        self._drop(session, old)

    def drop_undoable(self, session: Session, before: int) -> None:
        kept = self._tables.cancelled_events
        self._drop(session, sa.select(kept.c.id).where(kept.c.cancelled_at < before))

    def _oldest_finished(self, after_id: int, limit: int) -> "sa.Select[int, int]":
        """The first finished runs by id, which is about the order of age.

        Each hook's last success stays, and so do the runs that a group has yet to count.
        """
        runs, tallies = self._tables.runs, self._tables.tallies
        kept = sa.select(sa.func.max(tallies.c.last_id)).where(tallies.c.status == "succeeded").group_by(tallies.c.hook)
        ended_at = sa.func.coalesce(runs.c.finished_at, runs.c.started_at).label("ended_at")
        query = sa.select(runs.c.id, ended_at).where(runs.c.id > after_id, ~is_open(runs), runs.c.id.not_in(kept))
        groups = sa.select(self._tables.members.c.group_id).where(self._tables.members.c.event_id == runs.c.origin_id)
        return query.where(groups.limit(1).scalar_subquery().is_(None)).order_by(runs.c.id).limit(limit)

    def _drop(self, session: Session, ids: "sa.Select[int]") -> int:
        """One batch of the rows whose primary keys this selects."""
        return self._delete(session, ids.selected_columns[0].table, session.execute(ids.limit(BATCH)).scalars().all())

    def _delete(self, session: Session, table: sa.Table, ids: Collection[int]) -> int:
        if not ids:
            return 0
        [key] = table.primary_key
        free = sa.select(key).where(key.in_(ids)).with_for_update(skip_locked=True)
        held = session.execute(free).scalars().all()
        return session.execute(table.delete().where(key.in_(held))).rowcount
