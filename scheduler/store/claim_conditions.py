"""What a claim must wait for, besides its slot: its event's other runs, its names and its line, and its rate."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import sqlalchemy as sa

from scheduler.domain.policies import Rate
from scheduler.store.base import StoreBase
from scheduler.store.claim_statements import RunStart
from scheduler.store.conditions import is_held, not_cancelled
from scheduler.store.connection.session import OwnSession
from scheduler.store.due_events import DueEvent, DueEvents, Scope
from scheduler.store.held_names import HeldNames
from scheduler.store.rate_limits import Allowance, RateLimits
from scheduler.store.raw_sql import RawSQL, placeholders
from scheduler.store.runs import Runs
from scheduler.store.waiting_attempts import WORK, WaitingAttempts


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

    @property
    def is_plain(self) -> bool:
        """A first attempt at a one-off that waits for nothing but its slot."""
        return not self.names and self.origin is None and self.rate is None


class ClaimConditions:
    def __init__(
        self,
        store: StoreBase,
        sql: RawSQL,
        runs: Runs,
        due_events: DueEvents,
        names: HeldNames,
        rates: RateLimits,
        waiting: WaitingAttempts,
    ) -> None:
        self._store = store
        self._sql = sql
        self._runs = runs
        self._due_events = due_events
        self._names = names
        self._rates = rates
        self._waiting = waiting

    def admit(
        self, session: OwnSession, claims: Sequence[Claim], ending: set[int], freed: Mapping[str, str]
    ) -> tuple[Sequence[Claim], list[Allowance]]:
        """The claims that may start, and each rate's allowance. Call it in the transaction that starts them.

        That transaction also records the runs that are ``ending``. ``freed`` has the token of each name they give up.
        """
        claims = self._with_idle_origins(session, claims, ending)
        claims = self._with_free_names(session, claims, freed)
        return self._within_rates(session, claims)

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

    def _within_rates(self, session: OwnSession, claims: Sequence[Claim]) -> tuple[Sequence[Claim], list[Allowance]]:
        admitted, allowances = [claim for claim in claims if claim.rate is None], list[Allowance]()
        for hook, rate in {claim.start.hook: claim.rate for claim in claims if claim.rate is not None}.items():
            wanted = [claim for claim in claims if claim.rate is not None and claim.start.hook == hook]
            now = wanted[0].start.started_at
            for allowance in self._rates.lock(session, hook, rate, [claim.rate_name for claim in wanted], now):
                counted = (claim for claim in wanted if claim.rate_name == allowance.counted.name)
                admitted += [claim for claim, at in zip(counted, allowance.allowed_at, strict=False) if at <= now]
                allowances.append(allowance)
        return admitted, allowances
