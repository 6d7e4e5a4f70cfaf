"""The record of runs: listing them, fencing on them, and ending those whose holder cannot."""

import json
import logging
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from scheduler.domain.arguments import load_arguments
from scheduler.domain.model import Progress, Run, Status, parse_status
from scheduler.domain.times import to_datetime
from scheduler.errors import InvalidInput
from scheduler.store.base import StoreBase
from scheduler.store.conditions import not_cancelled
from scheduler.store.connection.session import Contended, OwnSession, Session
from scheduler.store.dialects.base import Rarely
from scheduler.store.raw_sql import RawSQL, placeholders
from scheduler.store.run_details import RunDetails
from scheduler.store.verdicts import Stopped, Verdicts
from scheduler.system.logs import QuietLog

LARGEST_ID = 2**63 - 1
_quiet = QuietLog()


class Abandoned(NamedTuple):
    """A run whose end somebody else had to record."""

    id: int
    hook: str
    status: Status  # crashed, cancelled, or timed_out if it stood recorded so
    host: str
    pid: int


class RunFilter(NamedTuple):
    hook: str | None = None
    statuses: Sequence[Status] = ()
    key: str | None = None
    host: str | None = None
    since: int | None = None
    until: int | None = None
    event: int | None = None

    def conditions(self, runs: sa.Table) -> Iterator[sa.ColumnElement[bool]]:
        for column, value in ((runs.c.hook, self.hook), (runs.c.event_key, self.key), (runs.c.host, self.host)):
            if value is not None:
                yield column == value
        if self.event is not None:
            yield runs.c.origin_id == self.event
        if self.statuses:
            yield runs.c.status.in_(self.statuses)
        if self.since is not None:
            yield runs.c.started_at >= self.since
        if self.until is not None:
            yield runs.c.started_at < self.until


def is_open(runs: sa.FromClause) -> sa.ColumnElement[bool]:
    """The run's callback may still be alive. The statuses are named so that their index serves."""
    return Rarely(sa.or_(runs.c.status == "running", runs.c.status == "timed_out")) & runs.c.finished_at.is_(None)


def of_occurrence(runs: sa.FromClause, occurrence_id: int) -> sa.ColumnElement[bool]:
    return (runs.c.id == occurrence_id) | (runs.c.occurrence_id == occurrence_id)


def to_run(row: Any) -> Run:
    """Raises InvalidInput for a corrupt row."""
    args, kwargs = load_arguments(row.args, row.kwargs)
    try:
        due_at, started_at = to_datetime(row.due_at), to_datetime(row.started_at)
        scheduled_for = due_at if row.scheduled_for is None else to_datetime(row.scheduled_for)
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
        scheduled_for,
        row.occurrence_id or row.id,
        row.verdict or ("succeeded" if row.status == "succeeded" else None),
        row.priority,
        row.lock_name,
        row.origin_id,
        *(_details(row) if hasattr(row, "progress") else ()),
    )


def _details(row: Any) -> tuple[Any, Progress | None, str | None, int | None]:
    try:
        result = None if row.result is None else json.loads(row.result)
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidInput(f"its result is not JSON ({error})") from None
    return result, load_progress(row.progress), row.output, row.exit_code


def load_progress(stored: str | None) -> Progress | None:
    try:
        return None if stored is None else Progress(*json.loads(stored))
    except (ValueError, TypeError, RecursionError):
        return None  # A corrupt bar is no reason to hide its run.


class Runs:
    def __init__(self, store: StoreBase, sql: RawSQL, details: RunDetails, verdicts: Verdicts) -> None:
        self._details = details
        self._verdicts = verdicts
        self._store = store
        self._sql = sql
        self._table = runs = store.tables.runs
        more = store.tables.run_details
        self._whole = sa.select(runs, *more.c["result", "progress", "output", "exit_code"]).outerjoin_from(
            runs, more, more.c.run_id == runs.c.id
        )

    def get(self, run_id: int) -> Run | None:
        if type(run_id) is not int:
            raise InvalidInput(f"run_id must be a whole number, not {run_id!r}")
        if not 0 < run_id <= LARGEST_ID:
            return None
        query = self._whole.where(self._table.c.id == run_id)
        row = self._store.read(lambda session: session.execute(query).first())
        return None if row is None else to_run(row)

    def find(self, wanted: RunFilter, limit: int | None = None) -> Iterator[Run]:
        """Newest first. ``limit`` only keeps the pages small."""
        runs = self._table
        query = self._whole.where(*wanted.conditions(runs)).order_by(runs.c.id.desc())
        for row in self._store.pages(query, lambda last: runs.c.id < last.id, size=limit):
            try:
                yield to_run(row)
            except InvalidInput as error:
                _quiet.log(row.hook, logging.ERROR, "run %s of hook %r is skipped: %s", row.id, row.hook, error)

    def count(self, wanted: RunFilter) -> int:
        query = sa.select(sa.func.count()).select_from(self._table).where(*wanted.conditions(self._table))
        return int(self._store.read(lambda session: session.execute(query).scalar_one()))

    def fence(self, session: Session, run_id: int, token: str) -> bool:
        """Whether the run is still its holder's; if so it stays so until the session's transaction ends."""
        dialect = self._store.dialect
        with dialect.past_snapshot(session):
            return dialect.hold_row(session, self._table, self._is_ours(run_id, token))

    def still_open(self, session: Session, run_id: int, token: str) -> bool:
        return session.execute(sa.select(self._table.c.id).where(self._is_ours(run_id, token))).first() is not None

    def _is_ours(self, run_id: int, token: str) -> sa.ColumnElement[bool]:
        """The id alone would not do: a store that has lost commits gives it out again."""
        runs = self._table
        return (runs.c.id == run_id) & (runs.c.token == token) & runs.c.finished_at.is_(None)

    def mark_timed_out(self, run_id: int, token: str, error: str) -> bool:
        """False while the run's own fence holds its row, and once it is no longer running."""
        runs = self._table
        running = self._is_ours(run_id, token) & (runs.c.status == "running")

        def mark(session: Session) -> bool:
            if session.execute(sa.select(runs.c.id).where(running).with_for_update(skip_locked=True)).first() is None:
                return False
            session.execute(runs.update().where(running).values(status="timed_out", error=error))
            self._verdicts.alert_of_timeout(session, run_id)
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
        """Those of these events that have an open run, besides the runs that are ``ending``.

        An event's runs go one at a time, so only its last can be open. The range keeps every planner on the index.
        """
        last = (
            "(SELECT CASE WHEN origin_id = ? AND finished_at IS NULL THEN id END FROM {runs} {by_event} "
            "WHERE origin_id <= ? ORDER BY origin_id DESC, id DESC LIMIT 1)"
        )
        values = [value for origin in origins for value in (origin, origin)]
        [found] = self._sql.run(session, f"SELECT {placeholders(origins, last)}", values).fetchall()
        return [origin for origin, run in zip(origins, found, strict=True) if run is not None and run not in ending]

    def first_event_id(self, session: Session, event_id: int) -> int:
        """``schedule`` and ``retry`` may return a waiting attempt, so its id must lead to the event's runs too."""
        runs, details = self._table, self._store.tables.run_details
        query = sa.select(runs.c.origin_id).where(details.c.retry_id == event_id, runs.c.id == details.c.run_id)
        return session.execute(query).scalar() or event_id

    def outcome(self, session: Session, event_id: int) -> tuple[bool, int | None]:
        """Whether no attempt remains, and if so the id of the last run, unless there is none on record."""
        events, runs = self._store.tables.events, self._table
        query = sa.select(events.c.recurrence).where(events.c.id == event_id, not_cancelled(self._store.tables))
        if (pending := session.execute(query).first()) is not None:
            if pending.recurrence is not None:
                raise InvalidInput(f"event {event_id} recurs, so it has no last run: use runs(event={event_id})")
            return False, None
        origin = self.first_event_id(session, event_id)
        newest = sa.select(runs.c.id, runs.c.finished_at).where(runs.c.origin_id == origin)
        newest = newest.order_by(runs.c.id.desc()).limit(1)
        if (last := session.execute(newest).first()) is None:
            return True, None
        if last.finished_at is None or self.has_retry(session, origin) or session.execute(newest).scalar() != last.id:
            return False, None
        return True, last.id

    def has_retry(self, session: Session, event_id: int) -> bool:
        events = self._store.tables.events
        query = sa.select(events.c.id).where(events.c.origin_id == event_id, not_cancelled(self._store.tables))
        return session.execute(query.limit(1)).first() is not None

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
            self._details.put(session, run_id, {})
            judged = self._verdicts.settle(session, [Stopped(run_id, "failed", now)])[run_id]
            status: Status = "cancelled" if judged.on_request else "crashed" if crashed else "timed_out"
            outcome = {"status": status, "verdict": judged.verdict, "error": error if crashed else row.error}
            session.execute(runs.update().where(this).values(finished_at=now, **outcome))
            ended.append(Abandoned(run_id, row.hook, status, row.host, row.pid))
        return ended
