"""The claim, which makes an occurrence run once. One commit records the runs that ended and claims the next."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import sqlalchemy as sa

from scheduler.domain.lifecycle import Stop
from scheduler.domain.policies import Rate
from scheduler.store.base import StoreBase
from scheduler.store.checkpoints import Checkpoints
from scheduler.store.claim_statements import STATEMENTS, RunEnd, RunStart
from scheduler.store.conditions import is_held, not_cancelled
from scheduler.store.connection.session import Contended, OwnSession
from scheduler.store.due_events import DueEvent, DueEvents, Scope
from scheduler.store.held_names import HeldNames
from scheduler.store.rate_limits import Allowance, Counted, RateLimits
from scheduler.store.raw_sql import RawSQL, placeholders
from scheduler.store.run_details import Details, RunDetails
from scheduler.store.runs import Runs
from scheduler.store.verdicts import Stopped, Verdicts
from scheduler.store.waiting_attempts import WORK, WaitingAttempts

_SHORT_DETAILS = 4096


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


class Checkpoint(NamedTuple):
    run: int
    token: str
    value: str


class Move(NamedTuple):
    """A recurring event, as it was read, and when it is next due. None removes it."""

    event: int
    revision: int
    next_due: int | None


class Claim(NamedTuple):
    start: RunStart
    names: tuple[str, ...] = ()  # that the run must hold
    origin: int | None = None  # For a recurring event or a retry: the event whose runs go one at a time.
    line: tuple[DueEvent, Scope] | None = None  # If it must be the first in the line for its lock name.
    rate: Rate | None = None
    move: Move | None = None  # If it takes occurrences of a recurring event.
    rate_name: str | None = None  # If the rate counts for each lock name. Events that have none share "".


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
        runs: Runs,
        due_events: DueEvents,
        names: HeldNames,
        details: RunDetails,
        verdicts: Verdicts,
        waiting: WaitingAttempts,
        checkpoints: Checkpoints,
    ) -> None:
        self._checkpoints = checkpoints
        self._details = details
        self._verdicts = verdicts
        self._waiting = waiting
        self._store = store
        self._sql = sql
        self._runs = runs
        self._due_events = due_events
        self._names = names
        self._rates = RateLimits(store, sql)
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
        if (
            not (is_cluster or checkpoints)
            and all(map(_is_plain_finish, finishes))
            and all(map(_is_plain_claim, claims))
        ):
            ends, starts = [finish.end for finish in finishes], [claim.start for claim in claims]
            return Committed(*self._statements.write_and_commit(session, ends, starts))
        with session.transaction():
            ours = self._lock_runs(session, finishes, checkpoints)
            saved = [each for each in checkpoints if each[:2] in ours]
            self._checkpoints.save_many(session, {each.run: each.value for each in saved})
            ends, cancelled = self._settle(session, finishes, ours)
            freed = {name: finish.end.token for finish in finishes for name in finish.names}
            claims = self._with_idle_origins(session, claims, {end.run for end in ends})
            claims = self._with_free_names(session, claims, freed)
            claims, allowances = self._within_rates(session, claims)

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
            self._sql.delete(session, "checkpoints", f"run_id IN ({placeholders(done_with)})", done_with)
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

    def _with_idle_origins(self, session: OwnSession, claims: Sequence[Claim], ending: set[int]) -> Sequence[Claim]:
        """Whatever the concurrency, an event's runs go one at a time, and none overtakes an attempt that waits."""
        origins = list({claim.origin for claim in claims if claim.origin is not None})
        if not origins:
            return claims
        # Whoever claims one of them locks the first event, if that is still there.
        query = f"SELECT id, revision FROM {{events}} {{by_key}} WHERE id IN ({placeholders(origins)})"
        locked = dict(self._sql.run(session, query + " {skip_locked}", origins).fetchall())
        busy = set() if len(locked) == len(origins) else set(self._sql.column(session, query, origins)) - set(locked)
        # In this order: a run that ends between the two reads is seen as open, or else by the attempt that it queued.
        busy.update(self._runs.open_origins(session, origins, ending))
        ids = [claim.start.event for claim in claims if claim.origin is not None]
        barred = set(session.execute(self._barred, {"ids": ids}).scalars())
        later = [claim.start for claim in claims if claim.origin in locked and claim.origin != claim.start.event]
        barred.update(self._outdated(session, later))
        admitted = []
        for claim in claims:
            as_read = claim.move is None or locked.get(claim.move.event) == claim.move.revision
            if as_read and claim.origin not in busy and claim.start.event not in barred:
                admitted.append(claim)
                if claim.origin is not None:
                    busy.add(claim.origin)
        return admitted

    @cached_property
    def _barred(self) -> sa.Executable:
        tables = self._store.tables
        return sa.select(tables.events.c.id).where(
            tables.events.c.id.in_(sa.bindparam("ids", expanding=True)), ~not_cancelled(tables) | is_held(tables)
        )

    def _outdated(self, session: OwnSession, starts: Sequence[RunStart]) -> list[int]:
        """Attempts that were queued while their event was being edited. They get the edit now, and start later."""
        events, outdated = self._store.tables.events, []
        ids = [start.event for start in starts]
        query = sa.select(events).where(events.c.id.in_(ids), events.c.by_hand == 0, events.c.retry_of + 0 != 0)
        for row in session.execute(query).all() if ids else ():
            event = session.execute(sa.select(events).where(events.c.id == row.origin_id)).one()
            differs = event.recurrence is not None and any(getattr(row, name) != getattr(event, name) for name in WORK)
            if differs and not self._waiting.has_checkpoint(session, row.retry_of):
                self._waiting.follow(session, event, [row], starts[0].started_at)
                outdated.append(row.id)
        return outdated

    def _with_free_names(
        self, session: OwnSession, claims: Sequence[Claim], freed: Mapping[str, str]
    ) -> Sequence[Claim]:
        """``freed`` has the token of each name that a run gives up in this commit."""
        names = [name for claim in claims for name in claim.names]
        if not names:
            return claims
        lines = [claim.line for claim in claims if claim.line is not None]
        firsts: set[int | None] = {event.id for event, _ in lines}
        ahead = self._due_events.any_ahead([event for event, _ in lines]) if lines else None
        holders, any_ahead = self._names.holders_and(session, names, ahead)
        held = {name for name, token in holders.items() if freed.get(name) != token}
        if any_ahead:
            asked = [(event.lock_name or "", scope) for event, scope in lines]
            firsts = set(self._due_events.first_in_lines(session, asked, claims[0].start.started_at))
        admitted = []
        for claim in claims:
            if held.isdisjoint(claim.names) and (claim.line is None or claim.start.event in firsts):
                admitted.append(claim)
                held.update(claim.names)
        return admitted

    def _pass_names_on(self, session: OwnSession, freed: Mapping[str, str], taken: Mapping[str, str]) -> None:
        """A name that stays with its slot keeps its row. Beside an old snapshot, PostgreSQL keeps each dead one."""
        if gone := sorted(freed.items() - taken.items()):
            self._names.remove(session, gone)
        if new := sorted(taken.items() - freed.items()):
            self._names.add(session, new)

    def _within_rates(self, session: OwnSession, claims: Sequence[Claim]) -> tuple[Sequence[Claim], list[Allowance]]:
        """Also returns each rate's allowance."""
        admitted, allowances = [claim for claim in claims if claim.rate is None], list[Allowance]()
        for hook, rate in {claim.start.hook: claim.rate for claim in claims if claim.rate is not None}.items():
            wanted = [claim for claim in claims if claim.rate is not None and claim.start.hook == hook]
            now = wanted[0].start.started_at
            for allowance in self._rates.lock(session, hook, rate, [claim.rate_name for claim in wanted], now):
                counted = (claim for claim in wanted if claim.rate_name == allowance.counted.name)
                admitted += [claim for claim, at in zip(counted, allowance.allowed_at, strict=False) if at <= now]
                allowances.append(allowance)
        return admitted, allowances

    def _count_starts(
        self, session: OwnSession, claims: Sequence[Claim], allowances: Sequence[Allowance], clock: Callable[[], int]
    ) -> dict[Counted, int]:
        """At the latest moment, since this transaction may have had to wait."""
        started = [Counted(claim.start.hook, claim.rate_name) for claim in claims if claim.rate is not None]
        return self._rates.count(session, allowances, started, clock()) if allowances else {}

    def _move_recurring(self, session: OwnSession, claims: Sequence[Claim]) -> None:
        moves = [claim.move for claim in claims if claim.move is not None]
        if ended := [move.event for move in moves if move.next_due is None]:
            self._sql.delete(session, "events", f"id IN ({placeholders(ended)})", ended)
        if values := [value for move in moves if move.next_due is not None for value in (move.event, move.next_due)]:
            ids = values[::2]
            due_at = f"CASE id{' WHEN ? THEN ?' * len(ids)} ELSE due_at END"
            # A run ahead of time moves nothing, and leaves a time that the user chose as theirs.
            planned_at = "CASE WHEN due_at <= ? THEN ? ELSE planned_at END"
            update = f"UPDATE {{events}} {{by_key}} SET planned_at = {planned_at}, due_at = {due_at}"
            now = claims[0].start.started_at
            where = f"revision = revision + 1 WHERE id IN ({placeholders(ids)})"
            self._sql.run(session, f"{update}, {where}", [now, now, *values, *ids])


def _is_plain_finish(finish: Finish) -> bool:
    return not (finish.names or finish.details or finish.has_sequel)


def _is_plain_claim(claim: Claim) -> bool:
    """A first attempt at a one-off that waits for nothing but its slot."""
    return not claim.names and claim.origin is None and claim.rate is None
