"""The record of runs: listing them, fencing on them, and what follows one that did not succeed."""

import logging
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from scheduler.arguments import digest, load_arguments
from scheduler.errors import InvalidInput
from scheduler.logs import QuietLog
from scheduler.model import Run, Status, parse_status
from scheduler.store.base import StoreBase
from scheduler.store.connection.session import Contended, OwnSession, Session
from scheduler.store.dialects.hints import Rarely
from scheduler.store.events import is_cancelled
from scheduler.store.raw_sql import RawSQL, placeholders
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
    def __init__(self, store: StoreBase, sql: RawSQL) -> None:
        self._store = store
        self._sql = sql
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

    def busy_until(self, session: Session, hook: str, now: int) -> int:
        """When the hook's latest run ended: ``now`` if it has not, and 0 if there is none."""
        runs = self._table
        query = sa.select(runs.c.finished_at).where(runs.c.hook == hook, runs.c.status != "expired")
        row = session.execute(query.order_by(runs.c.id.desc()).limit(1)).first()
        return 0 if row is None else row.finished_at or now

    def open_under(self, session: Session, tokens: Sequence[str]) -> dict[int, str]:
        """The open runs under these leases: the token for each id."""
        runs = self._table
        query = sa.select(runs.c.id, runs.c.token).where(is_open(runs), runs.c.token.in_(tokens))
        return {row.id: row.token for row in session.execute(query)}

    def open_origins(self, session: OwnSession, origins: Sequence[int], ending: Collection[int]) -> list[int]:
        """Those of these events that have an open run, besides the runs that are ``ending``."""
        rarely = "" if self._store.dialect.is_server else "unlikely"
        query = (
            f"SELECT origin_id FROM {{runs}} WHERE {rarely}(status IN ('running', 'timed_out')) "
            f"AND finished_at IS NULL AND origin_id IN ({placeholders(origins)}) "
            f"AND id + 0 NOT IN ({placeholders(ending) or 0})"
        )
        return self._sql.column(session, query, [*origins, *ending])

    def abandon(self, session: Session, tokens: Sequence[str], error: str) -> list[Abandoned]:
        """Ends the open runs under these leases. The caller has locked them, so no claim is under way."""
        runs, ended = self._table, []
        for run_id in self.open_under(session, tokens):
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

    def queue_retry(self, session: Session, run_id: int, *, snooze: int | None = None) -> None:
        """In the transaction that finished the run, so that it happens once. A retry never recurs.

        With ``snooze``, the same attempt is due again after that long.
        """
        runs, tables = self._table, self._store.tables
        row = session.execute(sa.select(runs).where(runs.c.id == run_id)).first()
        if row is None or (delay := row.retry_delay if snooze is None else snooze) is None:
            return
        try:
            of_digest = digest(row.hook, load_arguments(row.args, row.kwargs)[0])
        except InvalidInput:
            return  # A corrupt run must not keep its hook from being freed.
        if session.execute(sa.select(is_cancelled(tables, row.origin_id, of_digest))).scalar():
            return
        retry = tables.events.insert().values(
            hook=row.hook,
            due_at=min(row.finished_at + delay, LAST_INSTANT),
            args=row.args,
            kwargs=row.kwargs,
            digest=of_digest,
            event_key=row.event_key,
            attempt=row.attempt + (snooze is None),
            priority=row.priority,
            lock_name=row.lock_name,
            retry_of=run_id,
            origin_id=row.origin_id,
        )
        session.execute(retry)
