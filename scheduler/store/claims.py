"""The claim, which makes an occurrence run once. One commit records the runs that ended and claims the next."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import sqlalchemy as sa

from scheduler.domain.lifecycle import Stop
from scheduler.store.base import StoreBase
from scheduler.store.checkpoints import Checkpoints
from scheduler.store.claim_conditions import Claim, ClaimConditions
from scheduler.store.claim_statements import STATEMENTS, RunEnd
from scheduler.store.connection.session import Contended, OwnSession
from scheduler.store.held_names import HeldNames
from scheduler.store.rate_limits import Allowance, Counted, RateLimits
from scheduler.store.raw_sql import RawSQL, placeholders
from scheduler.store.run_details import Details, RunDetails
from scheduler.store.verdicts import Stopped, Verdicts

_SHORT_DETAILS = 4096

_is_plain = attrgetter("is_plain")


class Finish(NamedTuple):
    end: RunEnd
    names: tuple[str, ...] = ()  # that the run held
    stop: Stop = "returned"
    snooze: int = 0
    may_be_fenced: bool = False  # A transaction of the run's own may still hold its row. A checkpoint is a fence.
    details: Details | None = None
    has_waited: bool = False  # So it may have inherited a checkpoint.

    @classmethod
    def of(cls, end: RunEnd, details: Details | None, **facts: Any) -> "Finish":
        """A short result and progress go in the statement that ends the run."""
        if details and details.keys() <= {"progress", "result"} and sum(map(len, details.values())) <= _SHORT_DETAILS:
            return cls(RunEnd(*end[:-2], details.get("progress"), details.get("result")), **facts)
        return cls(end, details=details, **facts)

    @property
    def has_sequel(self) -> bool:
        """Whether more may follow from it than "succeeded": see verdicts.py."""
        return self.stop != "returned" or self.may_be_fenced or self.has_waited

    @property
    def is_plain(self) -> bool:
        return not (self.names or self.details or self.has_sequel)


class Checkpoint(NamedTuple):
    run: int
    token: str
    value: str


class Committed(NamedTuple):
    finished: int  # If it is short, ``Claims.recorded`` tells which finishes came too late.
    started: dict[str, int]  # The ids of the new runs, by their leases' tokens.
    rate_until: Mapping[Counted, int] = {}  # When each rate that was asked allows its next start.
    cancelled: Sequence[int] = ()  # The runs that were recorded as cancelled, in place of their own status.
    saved: Sequence[Checkpoint] = ()


class Claims:
    def __init__(
        self,
        store: StoreBase,
        sql: RawSQL,
        conditions: ClaimConditions,
        names: HeldNames,
        rates: RateLimits,
        details: RunDetails,
        verdicts: Verdicts,
        checkpoints: Checkpoints,
    ) -> None:
        self._store = store
        self._sql = sql
        self._conditions = conditions
        self._names = names
        self._rates = rates
        self._details = details
        self._verdicts = verdicts
        self._checkpoints = checkpoints
        self._statements = STATEMENTS[store.dialect.names[0]](sql)

    def finish_and_claim(
        self,
        session: OwnSession,
        finishes: Sequence[Finish],
        claims: Sequence[Claim],
        clock: Callable[[], int],
        checkpoints: Sequence[Checkpoint] = (),
    ) -> Committed:
        """The one place where events are claimed. A claim or checkpoint whose conditions do not hold is left out."""
        if len(claims) > 1:  # One statement would not see that it has just claimed the same event.
            claims = list({claim.start.event: claim for claim in claims}.values())
        is_cluster = self._store.dialect.is_cluster
        if not (is_cluster or checkpoints) and all(map(_is_plain, finishes)) and all(map(_is_plain, claims)):
            ends, starts = [finish.end for finish in finishes], [claim.start for claim in claims]
            return Committed(*self._statements.write_and_commit(session, ends, starts))
        with session.transaction():
            ours = self._lock_runs(session, finishes, checkpoints)
            saved = [each for each in checkpoints if each[:2] in ours]
            self._checkpoints.save_many(session, {each.run: each.value for each in saved})
            ends, cancelled = self._settle(session, finishes, ours)
            freed = {name: finish.end.token for finish in finishes for name in finish.names}
            claims, allowances = self._conditions.admit(session, claims, {end.run for end in ends}, freed)

            finished, started = self._statements.write(session, ends, [claim.start for claim in claims])

            claims = [claim for claim in claims if claim.start.token in started]
            if is_cluster:
                self._replicate_locks(session, claims)
            self._pass_names_on(session, freed, {name: each.start.token for each in claims for name in each.names})
            self._move_recurring(session, claims)
            rate_until = self._count_starts(session, claims, allowances, clock)
            return Committed(finished, started, rate_until, cancelled, saved)

    def note_contention(self) -> None:
        self._statements.note_contention()

    def withdraw(self, session: OwnSession, claims: Sequence[Claim]) -> None:
        """For claims that got no answer. One that landed after the search for it would be a run that nobody calls."""
        self._statements.withdraw(session, [claim.start for claim in claims])

    def recorded(self, session: OwnSession, ends: Sequence[RunEnd]) -> set[int]:
        """The runs that stand recorded with these very ends, as after a commit that got no answer."""
        runs = self._store.tables.runs
        query = sa.select(runs.c.id, runs.c.status, runs.c.finished_at).where(runs.c.id.in_([end.run for end in ends]))
        stored = set(map(tuple, session.execute(query)))
        return {end.run for end in ends if end[:3] in stored or (end.run, "cancelled", end.finished_at) in stored}

    def _replicate_locks(self, session: OwnSession, claims: Sequence[Claim]) -> None:
        """The lease's, against a takeover on another node, and that of the event which a retry came from."""
        leases, events, replicate = (
            self._store.tables.leases,
            self._store.tables.events,
            self._store.dialect.replicate_lock,
        )
        if keys := [(leases.c.name == claim.start.lease) & (leases.c.slot == claim.start.slot) for claim in claims]:
            replicate(session, leases.c.pid, sa.or_(*keys))
        if origins := {claim.origin for claim in claims if claim.origin not in (None, claim.start.event)}:
            replicate(session, events.c.attempt, events.c.id.in_(origins))

    def _settle(
        self, session: OwnSession, finishes: Sequence[Finish], ours: Mapping[tuple[int, str], int | None]
    ) -> tuple[list[RunEnd], list[int]]:
        """Returns the ends with their verdicts, and the runs that turned out to be cancelled."""
        stops, details, done_with = [], {}, list[int]()
        for each in finishes:
            if (run := (each.end.run, each.end.token)) not in ours:
                continue
            if each.details or each.stop != "returned":
                details[each.end.run] = each.details or {}
            if each.stop != "returned":
                stops.append(Stopped(each.end.run, each.stop, each.end.finished_at, each.snooze))
            elif each.has_sequel:  # It has succeeded, and all that follows is that its checkpoints go.
                done_with += filter(None, (each.end.run, ours[run]))
        self._details.put_many(session, details)
        if done_with:
            self._sql.delete_ids(session, "checkpoints", "run_id", done_with)
        judged, ends, cancelled = self._verdicts.settle(session, stops), [], []
        for finish in finishes:
            end = finish.end
            if end.run in judged:
                end = end._replace(verdict=judged[end.run].verdict)
                if judged[end.run].on_request and end.status != "cancelled":
                    end = end._replace(status="cancelled")
                    cancelled.append(end.run)
            ends.append(end)
        return ends, cancelled

    def _lock_runs(
        self, session: OwnSession, finishes: Sequence[Finish], checkpoints: Sequence[Checkpoint]
    ) -> dict[tuple[int, str], int | None]:
        """Of the runs that need to know, those that are still open: by id and token, the run that each retries.

        It never waits for a fence.
        """
        ending = {(each.end.run, each.end.token) for each in finishes if each.has_sequel or each.details}
        if not (ids := list({run for run, *_ in (*ending, *checkpoints)})):
            return {}
        where = f"id IN ({placeholders(ids)}) AND finished_at IS NULL"

        def find(locking: str) -> dict[tuple[int, str], int | None]:
            query = f"SELECT id, token, retry_of FROM {{runs}} {{by_key}} WHERE {where} {locking}"
            return {(run, token): retry_of for run, token, retry_of in self._sql.run(session, query, ids).fetchall()}

        locked = find("{skip_locked}")
        if (missing := ending - locked.keys()) and (fenced := missing & find("").keys()):
            raise Contended(f"run {min(fenced)[0]} is inside a fenced transaction")
        return locked

    def _pass_names_on(self, session: OwnSession, freed: Mapping[str, str], taken: Mapping[str, str]) -> None:
        """A name that stays with its slot keeps its row. Beside an old snapshot, PostgreSQL keeps each dead one."""
        if gone := sorted(freed.items() - taken.items()):
            self._names.remove(session, gone)
        if new := sorted(taken.items() - freed.items()):
            self._names.add(session, new)

    def _count_starts(
        self, session: OwnSession, claims: Sequence[Claim], allowances: Sequence[Allowance], clock: Callable[[], int]
    ) -> dict[Counted, int]:
        """At the latest moment, since this transaction may have had to wait."""
        started = [Counted(claim.start.hook, claim.rate_name) for claim in claims if claim.rate is not None]
        return self._rates.count(session, allowances, started, clock()) if allowances else {}

    def _move_recurring(self, session: OwnSession, claims: Sequence[Claim]) -> None:
        moves = [claim.move for claim in claims if claim.move is not None]
        if ended := [move.event for move in moves if move.next_due is None]:
            self._sql.delete_ids(session, "events", "id", ended)
        if values := [value for move in moves if move.next_due is not None for value in (move.event, move.next_due)]:
            ids = values[::2]
            due_at = f"CASE id{' WHEN ? THEN ?' * len(ids)} ELSE due_at END"
            # A run ahead of time moves nothing, and leaves a time that the user chose as theirs.
            planned_at = "CASE WHEN due_at <= ? THEN ? ELSE planned_at END"
            update = f"UPDATE {{events}} {{by_key}} SET planned_at = {planned_at}, due_at = {due_at}"
            now = claims[0].start.started_at
            where = f"revision = revision + 1 WHERE id IN ({placeholders(ids)})"
            self._sql.run(session, f"{update}, {where}", [now, now, *values, *ids])
