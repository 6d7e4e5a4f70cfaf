"""The record of runs: listing them, fencing on them, and what follows one that did not succeed."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from scheduler.arguments import digest, load_arguments
from scheduler.errors import InvalidInput
from scheduler.logs import QuietLog
from scheduler.model import Run, Status, parse_status
from scheduler.store.base import StoreBase
from scheduler.store.connection.session import Contended, Session
from scheduler.store.dialects.hints import Rarely
from scheduler.store.events import is_cancelled
from scheduler.times import LAST_INSTANT, to_datetime

_quiet = QuietLog()


class Abandoned(NamedTuple):
    """A run whose end somebody else had to record."""

    id: int
    hook: str
    crashed: bool  # False if it stood recorded as timed out
    host: str
    pid: int


class RunFilter(NamedTuple):
    hook: str | None = None
    statuses: Sequence[Status] = ()
    key: str | None = None
    host: str | None = None
    since: int | None = None
    until: int | None = None

    def conditions(self, runs: sa.Table) -> Iterator[sa.ColumnElement[bool]]:
        for column, value in ((runs.c.hook, self.hook), (runs.c.event_key, self.key), (runs.c.host, self.host)):
            if value is not None:
                yield column == value
        if self.statuses:
            yield runs.c.status.in_(self.statuses)
        if self.since is not None:
            yield runs.c.started_at >= self.since
        if self.until is not None:
            yield runs.c.started_at < self.until


def is_open(runs: sa.FromClause) -> sa.ColumnElement[bool]:
    """The run's callback may still be alive. The statuses are named so that their index serves."""
    return Rarely(sa.or_(runs.c.status == "running", runs.c.status == "timed_out")) & runs.c.finished_at.is_(None)


def to_run(row: Any) -> Run:
    """Raises InvalidInput for a corrupt row."""
    args, kwargs = load_arguments(row.args, row.kwargs)
    try:
        due_at, started_at = to_datetime(row.due_at), to_datetime(row.started_at)
        finished_at = None if row.finished_at is None else to_datetime(row.finished_at)
    except (TypeError, OverflowError) as error:
        raise InvalidInput(f"its times cannot be read ({error})") from None
    return Run(
        row.id,
        row.hook,
        args,
        kwargs,
        row.event_key,
        parse_status(row.status),
        due_at,
        started_at,
        finished_at,
        row.attempt,
        row.missed,
        row.host,
        row.pid,
        row.error,
        row.priority,
        row.lock_name,
    )


class Runs:
    def __init__(self, store: StoreBase) -> None:
        self._store = store
        self._table = store.tables.runs

    def get(self, run_id: int) -> Run | None:
        query = sa.select(self._table).where(self._table.c.id == run_id)
        row = self._store.read(lambda session: session.execute(query).first())
        return None if row is None else to_run(row)

    def find(self, wanted: RunFilter, limit: int | None = None) -> Iterator[Run]:
        """Newest first. ``limit`` only keeps the pages small."""
        runs = self._table
        query = sa.select(runs).where(*wanted.conditions(runs)).order_by(runs.c.id.desc())
        for row in self._store.pages(query, lambda last: runs.c.id < last.id, size=limit):
            try:
                yield to_run(row)
            except InvalidInput as error:
                _quiet.log(row.hook, logging.ERROR, "run %s of hook %r is skipped: %s", row.id, row.hook, error)

    def count(self, wanted: RunFilter) -> int:
        query = sa.select(sa.func.count()).select_from(self._table).where(*wanted.conditions(self._table))
        return int(self._store.read(lambda session: session.execute(query).scalar_one()))

    def fence(self, session: Session, run_id: int) -> bool:
        """Whether the run is still its holder's; if so it stays so until the session's transaction ends."""
        runs, dialect = self._table, self._store.dialect
        with dialect.past_snapshot(session):
            return dialect.hold_row(session, runs, (runs.c.id == run_id) & runs.c.finished_at.is_(None))

    def still_open(self, run_id: int) -> bool:
        query = sa.select(self._table.c.id).where(self._table.c.id == run_id, self._table.c.finished_at.is_(None))
        return self._store.read(lambda session: session.execute(query).first()) is not None

    def mark_timed_out(self, run_id: int, error: str) -> bool:
        """False while the run's own fence holds its row, and once it is no longer running."""
        runs = self._table
        running = (runs.c.id == run_id) & (runs.c.status == "running")

        def mark(session: Session) -> bool:
            if session.execute(sa.select(runs.c.id).where(running).with_for_update(skip_locked=True)).first() is None:
                return False
            session.execute(runs.update().where(running).values(status="timed_out", error=error))
            return True

        return self._store.write(mark)

    def open_ids(self, session: Session, token: str) -> list[int]:
        runs = self._table
        return list(session.execute(sa.select(runs.c.id).where(is_open(runs), runs.c.token == token)).scalars())

    def abandon(self, session: Session, token: str, error: str) -> list[Abandoned]:
        """Ends a holder's open runs. The caller has locked the lease, so no claim is under way."""
        runs, ended = self._table, []
        for run_id in self.open_ids(session, token):
            this = runs.c.id == run_id
            row = session.execute(sa.select(runs).where(this).with_for_update(skip_locked=True)).first()
            if row is None:
                raise Contended(f"run {run_id} is inside a fenced transaction")
            if row.finished_at is not None:
                continue
            now, crashed = self._store.now(session), row.status == "running"
            outcome = {"status": "crashed", "error": error} if crashed else {}
            session.execute(runs.update().where(this).values(finished_at=now, **outcome))
            self.queue_retry(session, run_id)
            ended.append(Abandoned(run_id, row.hook, crashed, row.host, row.pid))
        return ended

    def queue_retry(self, session: Session, run_id: int) -> None:
        """In the transaction that finished the run, so that it happens once. A retry never recurs."""
        runs, tables = self._table, self._store.tables
        row = session.execute(sa.select(runs).where(runs.c.id == run_id, runs.c.retry_delay.is_not(None))).first()
        if row is None:
            return
        try:
            of_digest = digest(row.hook, load_arguments(row.args, row.kwargs)[0])
        except InvalidInput:
            return  # A corrupt run must not keep its hook from being freed.
        if session.execute(sa.select(is_cancelled(tables, row.origin_id, of_digest))).scalar():
            return
        retry = tables.events.insert().values(
            hook=row.hook,
            due_at=min(row.finished_at + row.retry_delay, LAST_INSTANT),
            args=row.args,
            kwargs=row.kwargs,
            digest=of_digest,
            event_key=row.event_key,
            attempt=row.attempt + 1,
            retry_of=run_id,
            origin_id=row.origin_id,
        )
        session.execute(retry)
