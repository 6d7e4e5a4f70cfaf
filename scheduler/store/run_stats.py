"""Counts of finished runs that outlive the runs, and cost a run nothing.

Housekeeping adds runs to the stored totals in the order of their ids, up to an id called the watermark. A run
that is still open when the watermark passes it is deferred, and added later. So each finished run is in exactly one
place: in the totals, among the deferred, or past the watermark.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from scheduler.domain.times import LAST_INSTANT, SECOND
from scheduler.store.base import StoreBase
from scheduler.store.connection.session import Session
from scheduler.store.dialects.base import Rarely
from scheduler.store.runs import is_open

# The upper bounds of the buckets. A bucket is stored as its position, so these can never change.
BUCKET_SECONDS = (0.01, 0.05, 0.25, 1, 5, 15, 60, 300, 900, 3600)
# These names are stored.
WATERMARK = ("housekeeping", "tallied")
DEFERRED = "straggler"
_KEY = ("hook", "status", "bucket")
_SUMS = ("runs", "micros", "last_id")
_BATCH = 10_000


class RunStat(NamedTuple):
    hook: str
    status: str
    bucket: int
    runs: int
    micros: int
    last_id: int


class RunStats:
    def __init__(self, store: StoreBase) -> None:
        self._store = store
        self._table, self._runs, marks = store.tables.tallies, store.tables.runs, store.tables.marks
        self._is_watermark = (marks.c.kind == WATERMARK[0]) & (marks.c.name == WATERMARK[1])
        self.watermark = sa.select(marks.c.value).where(self._is_watermark)
        self.deferred = sa.select(marks.c.value).where(marks.c.kind == DEFERRED)

    def read(self, session: Session) -> list[RunStat]:
        """Every run that has ever finished."""
        runs = self._runs
        # One statement sees one moment, whatever housekeeping does meanwhile. The constant is for the planner.
        floor = session.execute(self.watermark).scalar() or 0
        recent = (runs.c.id > floor) & (runs.c.id > sa.func.coalesce(self.watermark.scalar_subquery(), 0))
        uncounted = self._count(recent, runs.c.id.in_(self.deferred))
        return _merged(session.execute(sa.union_all(sa.select(self._table), uncounted)).all())

    def progress(self, session: Session) -> tuple[int, set[int]]:
        """An id up to which every run has ended, and the exceptions."""
        return session.execute(self.watermark).scalar() or 0, set(session.execute(self.deferred).scalars())

    def open_now(self, session: Session) -> sa.ColumnElement[bool]:
        """Selects what ``is_open`` does, without reading each run that ever timed out."""
        runs, watermark = self._runs, session.execute(self.watermark).scalar() or 0
        unfinished = sa.select(runs.c.id).where(runs.c.finished_at.is_(None))
        running = unfinished.where(Rarely(runs.c.status == "running"))
        overdue = unfinished.where(Rarely(runs.c.status == "timed_out"), runs.c.id > watermark)
        ids = session.execute(sa.union_all(running, overdue, self.deferred)).scalars().all()
        return runs.c.id.in_(ids) & runs.c.finished_at.is_(None)

    def roll_up(self, session: Session, now: int) -> bool:
        """One batch, inside a transaction. Returns whether to go on."""
        runs, marks = self._runs, self._store.tables.marks
        watermark = session.execute(self.watermark.with_for_update(skip_locked=True)).scalar()
        if watermark is None:
            return False  # Another host is doing it.
        end, more = self._end_of_batch(session, watermark, now)
        noted = set(session.execute(self.deferred).scalars())
        # Read first, and then held to: a run that ends in between waits for the next time.
        still_open = set(session.execute(sa.select(runs.c.id).where(is_open(runs))).scalars())
        passed = {run_id for run_id in still_open if watermark < run_id <= end}
        ended = noted - still_open
        batch = runs.c.id.between(watermark + 1, end) & runs.c.id.not_in(passed)
        self._add(session, session.execute(self._count(batch, runs.c.id.in_(ended))).all())
        if passed:
            session.execute(marks.insert(), [{"kind": DEFERRED, "name": str(n), "value": n} for n in passed])
        if ended:
            session.execute(marks.delete().where(marks.c.kind == DEFERRED, marks.c.name.in_(map(str, ended))))
        if end != watermark:
            session.execute(marks.update().where(self._is_watermark).values(value=end))
        return more

    def rename(self, session: Session, old: str, new: str) -> None:
        """Adds one hook's totals to another's."""
        session.execute(self.watermark.with_for_update()).all()
        stats = session.execute(sa.select(self._table).where(self._table.c.hook == old)).all()
        self._add(session, [(new, *stat[1:]) for stat in stats])
        session.execute(self._table.delete().where(self._table.c.hook == old))

    def _end_of_batch(self, session: Session, watermark: int, now: int) -> tuple[int, bool]:
        runs, margin = self._runs, 2 * self._store.dialect.wait_timeout * SECOND
        batch = sa.select(runs.c.id, runs.c.started_at).where(runs.c.id > watermark).order_by(runs.c.id).limit(_BATCH)
        rows = batch.subquery()
        young = sa.case((rows.c.started_at.between(now - margin, now + margin), rows.c.id))
        count, last, first_young = session.execute(
            sa.select(sa.func.count(), sa.func.max(rows.c.id), sa.func.min(young))
        ).one()
        if first_young is None or last - watermark == count:
            return last or watermark, count == _BATCH
        # A missing id may be a claim on its way to a commit, until the server has timed its connection out.
        before = sa.select(sa.func.max(runs.c.id)).where(runs.c.id.between(watermark + 1, first_young - 1))
        return session.execute(before).scalar() or watermark, False

    def _count(self, *ranges: sa.ColumnElement[bool]) -> "sa.Select[*tuple[Any, ...]]":
        runs = self._runs
        sound = runs.c.started_at.between(0, runs.c.finished_at) & (runs.c.finished_at <= LAST_INSTANT)
        micros = sa.case((sound, runs.c.finished_at - runs.c.started_at), else_=0)
        finished = sa.select(runs.c.id, runs.c.hook, runs.c.status, micros.label("micros")).where(~is_open(runs))
        rows = sa.union_all(*(finished.where(each) for each in ranges)).subquery()
        bounds = [(rows.c.micros <= round(seconds * SECOND), n) for n, seconds in enumerate(BUCKET_SECONDS)]
        bucket = sa.case(*bounds, else_=len(bounds)).label("bucket")
        sums = sa.func.count(), sa.func.sum(rows.c.micros), sa.func.max(rows.c.id)
        return sa.select(rows.c.hook, rows.c.status, bucket, *sums).group_by(
            rows.c.hook, rows.c.status, sa.literal_column("bucket")
        )

    def _add(self, session: Session, counted: Sequence[Any]) -> None:
        if counted:
            table, keys = self._table, {tuple(row[:3]) for row in counted}
            stored = session.execute(sa.select(table).where(table.c.hook.in_({hook for hook, _, _ in keys})))
            changed = _merged([*counted, *(row for row in stored if tuple(row[:3]) in keys)])
            session.execute(self._store.dialect.upsert(table, _KEY, _SUMS), [stat._asdict() for stat in changed])


def _merged(rows: Sequence[Any]) -> list[RunStat]:
    merged: dict[tuple[str, str, int], tuple[int, int, int]] = {}
    for hook, status, bucket, runs, micros, last_id in rows:
        old = merged.get((hook, status, int(bucket)), (0, 0, 0))
        merged[hook, status, int(bucket)] = old[0] + int(runs), old[1] + int(micros), max(old[2], int(last_id))
    return [RunStat(*key, *sums) for key, sums in sorted(merged.items())]
