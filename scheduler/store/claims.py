"""The claim, which makes an occurrence run once, and the finish that shares its commit.

Every run pays for these statements, so they are built once and go straight to the driver.
"""

from collections import namedtuple
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import sqlalchemy as sa

from scheduler.model import Event, Status
from scheduler.store.base import StoreBase
from scheduler.store.connection.session import OwnSession
from scheduler.store.events import not_cancelled, readable
from scheduler.store.runs import Runs, is_open

_FINISH = """
UPDATE {runs} SET status = :status, finished_at = :finished_at, error = :error
WHERE id = {run_to_finish} AND finished_at IS NULL"""

# The claim's conditions: the event is as it was read, its hook is not paused, and the lease is ours and not
# under challenge. The lease's row stays share-locked, so a takeover sees this run or prevents it.
_START = """
INSERT INTO {runs} (hook, origin_id, event_key, args, kwargs, attempt, status, due_at, started_at, deadline_at,
                    missed, retry_delay, token, host, pid)
SELECT e.hook, COALESCE(e.origin_id, e.id), e.event_key, e.args, e.kwargs, e.attempt, 'running', :due_at,
       :started_at, :deadline_at, :missed, :retry_delay, :run_token, :host, :pid
FROM {events} e
WHERE e.id = :event AND e.revision = :revision
  AND NOT EXISTS (SELECT 1 FROM {hooks} WHERE name = :hook AND paused <> 0)
  AND EXISTS (SELECT 1 FROM {leases}
              WHERE name = :lock_name AND slot = :slot AND token = :token AND suspected_at IS NULL {for_share})
{skip_locked} {returning_id}"""

_REMOVE = "DELETE FROM {events} WHERE id = :event"
_MOVE = "UPDATE {events} SET due_at = :next_due, revision = revision + 1 WHERE id = :event"

# Longer arguments are read only when their event's turn comes: parsed, JSON can take 20 times its length.
_READ_AHEAD_LENGTH = 4096


class TooLarge:
    """Stands for an event whose arguments were not read ahead."""


class Pending(NamedTuple):
    """An event as it was read."""

    event: Event
    due_at: int
    revision: int
    origin_id: int | None


class Claim(NamedTuple):
    pending: Pending
    due_at: int
    next_due: int | None  # None removes the event
    missed: int
    started_at: int
    deadline_at: int | None
    retry_delay: int | None


class Finish(NamedTuple):
    run: int
    status: Status
    finished_at: int
    error: str | None
    retry: bool


class Holder(NamedTuple):
    lock_name: str
    slot: int
    token: str
    host: str
    pid: int


class Backlog(NamedTuple):
    """A hook's events that were due, and there, when a pass began."""

    hook: str
    due_by: int
    last_id: int


# A place in a backlog: the due time and the id of an event.
Place = tuple[int, int]
BEGINNING: Place = (-(2**62), 0)
# The columns that a claim needs, with attributes that read much faster than those of SQLAlchemy's rows.
_Row = namedtuple("_Row", "id hook due_at args kwargs recurrence event_key revision attempt origin_id")


class Claims:
    def __init__(self, store: StoreBase, runs: Runs) -> None:
        self._store = store
        self._runs = runs

    def last_event_id(self, session: OwnSession) -> int:
        return session.execute(sa.select(sa.func.max(self._store.tables.events.c.id))).scalar() or 0

    def read_ahead(
        self, session: OwnSession, backlog: Backlog, after: Place, limit: int
    ) -> list[tuple[Place, Pending | TooLarge | None]]:
        """Each event's place, and the event itself unless it is corrupt. It claims nothing."""
        values = {**backlog._asdict(), "after_due": after[0], "after_id": after[1], "most": limit}
        rows = map(_Row._make, session.execute(self._read_ahead, values).all())
        return [((row.due_at, row.id), TooLarge() if row.args is None else _pending(row)) for row in rows]

    def busy_until(self, session: OwnSession, hook: str, now: int) -> int:
        """When the hook's latest run ended: ``now`` if it has not, and 0 if there is none."""
        runs = self._store.tables.runs
        query = sa.select(runs.c.finished_at).where(runs.c.hook == hook, runs.c.status != "expired")
        row = session.execute(query.order_by(runs.c.id.desc()).limit(1)).first()
        return 0 if row is None else row.finished_at or now

    def read_one(self, session: OwnSession, event_id: int) -> Pending | None:
        events = self._store.tables.events
        row = session.execute(sa.select(events).where(events.c.id == event_id)).first()
        return None if row is None else _pending(row)

    def step(
        self, session: OwnSession, holder: Holder, finish: Finish | None, claim: Claim | None
    ) -> tuple[bool, int | None]:
        """One commit. Returns whether the finish was recorded, and the id of the run that the claim started."""
        ending = _NO_FINISH if finish is None else finish._asdict()
        if finish and finish.error:
            ending["error"] = self._store.storable(finish.error)
        if session.fuses and claim and _is_lone(claim) and not (finish and finish.retry):
            return self._store.dialect.run_fused(session, self._sql["fused"], ending | self._values(holder, claim))
        with session.transaction():
            finished = finish is not None and session.run(self._sql["finish"], ending).rowcount == 1
            if finish and finished and finish.retry:
                self._runs.queue_retry(session, finish.run)
            return finished, None if claim is None else self._claim(session, holder, claim)

    def was_recorded(self, session: OwnSession, finish: Finish) -> bool:
        """Whether a commit that went unanswered had landed after all."""
        runs = self._store.tables.runs
        query = sa.select(runs.c.status, runs.c.finished_at).where(runs.c.id == finish.run)
        return tuple(session.execute(query).first() or ()) == (finish.status, finish.finished_at)

    def _claim(self, session: OwnSession, holder: Holder, claim: Claim) -> int | None:
        if not _is_lone(claim) and not self._series_is_idle(session, claim.pending):
            return None
        run_id = self._store.dialect.inserted_id(session.run(self._sql["start"], self._values(holder, claim)))
        if run_id is not None:
            change = self._sql["remove" if claim.next_due is None else "move"]
            session.run(change, {"event": claim.pending.event.id, "next_due": claim.next_due})
        return run_id

    def _series_is_idle(self, session: OwnSession, pending: Pending) -> bool:
        """Whatever the concurrency, an event's occurrences and retries go one at a time, and none once cancelled."""
        tables, origin = self._store.tables, pending.origin_id or pending.event.id
        first = sa.select(tables.events.c.id).where(tables.events.c.id == origin)
        if session.execute(first.with_for_update(skip_locked=True)).first() is None and session.execute(first).first():
            return False
        running = sa.exists().where(
            is_open(tables.runs), tables.runs.c.hook == pending.event.hook, tables.runs.c.origin_id == origin
        )
        cancelled = sa.exists().where(tables.events.c.id == pending.event.id, ~not_cancelled(tables))
        return not any(session.execute(sa.select(running, cancelled)).one())

    def _values(self, holder: Holder, claim: Claim) -> dict[str, Any]:
        name, event = self._store.dialect.driver_name, claim.pending.event
        return {
            "event": event.id,
            "revision": claim.pending.revision,
            "hook": name(event.hook),
            "due_at": claim.due_at,
            "started_at": claim.started_at,
            "deadline_at": claim.deadline_at,
            "missed": claim.missed,
            "retry_delay": claim.retry_delay,
            "lock_name": name(holder.lock_name),
            "slot": holder.slot,
            "token": holder.token,
            "host": holder.host,
            "pid": holder.pid,
            "run_token": holder.token,  # PostgreSQL gives a parameter one type, and this one needs another.
        }

    @cached_property
    def _sql(self) -> Mapping[str, str]:
        dialect, tables = self._store.dialect, self._store.tables
        table_sql = self._store.database.table_sql
        parts = {name: table_sql(getattr(tables, name)) for name in ("runs", "events", "hooks", "leases")}
        parts["run_to_finish"] = dialect.run_to_finish.format(**parts)
        parts |= {name: getattr(dialect, name) for name in ("for_share", "skip_locked", "returning_id")}
        templates = {"finish": _FINISH, "start": _START, "remove": _REMOVE, "move": _MOVE}
        templates["fused"] = dialect.fused.format(**templates)
        return {name: dialect.driver_sql(sql.format(**parts).strip()) for name, sql in templates.items()}

    @cached_property
    def _read_ahead(self) -> sa.Executable:
        tables = self._store.tables
        events, hook = tables.events, sa.bindparam("hook", type_=tables.events.c.hook.type)
        after = (sa.bindparam("after_due", type_=sa.BigInteger), sa.bindparam("after_id", type_=sa.BigInteger))
        small = sa.func.length(events.c.args) + sa.func.length(events.c.kwargs) <= _READ_AHEAD_LENGTH
        arguments = {name: sa.case((small, events.c[name])) for name in ("args", "kwargs")}
        return (
            sa.select(*(arguments.get(name, events.c[name]) for name in _Row._fields))
            .where(events.c.hook == hook, events.c.due_at <= sa.bindparam("due_by"))
            .where(events.c.id + 0 <= sa.bindparam("last_id"))  # + 0 keeps planners off the primary key
            .where(self._store.dialect.after((events.c.due_at, events.c.id), after), not_cancelled(tables))
            .where(~sa.exists().where(tables.hooks.c.name == hook, tables.hooks.c.paused != 0))
            .order_by(events.c.due_at, events.c.id)
            .limit(sa.bindparam("most", type_=sa.Integer))
        )


_NO_FINISH = {"run": 0, "status": "", "finished_at": 0, "error": None}


def _pending(row: Any) -> Pending | None:
    event = readable(row)
    return None if event is None else Pending(event, row.due_at, row.revision, row.origin_id)


def _is_lone(claim: Claim) -> bool:
    """A first attempt at a one-off, of which no other run can exist."""
    return claim.pending.event.recurrence is None and claim.pending.origin_id is None
