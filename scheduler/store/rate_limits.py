"""Counts a hook's starts against its rate, over all hosts. The hook's row is locked meanwhile.

With a rate of N, a start is allowed once the one N before it is a whole span old. A hook's starts are numbered, the
last N are kept, and its row says until when no start is allowed. With ``rate_by``, one row holds all that for a name.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import sqlalchemy as sa

from scheduler.domain.policies import Rate
from scheduler.domain.times import SECOND
from scheduler.store.base import StoreBase
from scheduler.store.connection.session import Contended, OwnSession, Session
from scheduler.store.dialects.base import chunks
from scheduler.store.raw_sql import RawSQL, as_text, placeholders

_WIDEST_MARGIN = SECOND // 20
_WHILE_LOCKED = SECOND // 50
_TIMES_PER_NAME = 100
_BATCH = 500

Starts = list[tuple[int, int]]  # Oldest first: an instant, and how many starts count from it.


class Counted(NamedTuple):
    """Whose starts a rate counts: all of a hook's, or those of one lock name."""

    hook: str
    name: str | None


class Allowance(NamedTuple):
    """What a rate allows in one transaction."""

    counted: Counted
    rate: Rate
    so_far: int | Starts | None  # A hook's number of starts, or a name's starts. None if the hook's row is locked.
    allowed_at: list[int]  # When each of the next few starts is allowed.


def with_margin(rate: Rate) -> Rate:
    """Callbacks start a moment after their claims, and not always the same moment."""
    return Rate(rate.starts, rate.span + min(rate.span // 50, _WIDEST_MARGIN))


class RateLimits:
    def __init__(self, store: StoreBase, sql: RawSQL) -> None:
        self._store = store
        self._sql = sql
        self._names = store.tables.name_rates

    # Asking

    def over_rate(self, session: OwnSession, rates: Mapping[str, Rate | None], now: int) -> dict[str, int]:
        """For those of these hooks that are over their rate, when the next start is allowed.

        What the hook's row says may stem from code with another rate, and is then put right.
        """
        waits, query = {}, "SELECT name, rate_starts, rate_until FROM {hooks} WHERE rate_until > ?"
        for name, counted, stored in self._sql.run(session, query, [now]).fetchall():
            if (hook := as_text(name)) not in rates:
                continue
            until = self._allowed_at(session, hook, rate, counted, 1)[0] if (rate := rates[hook]) else 0
            if stored <= until + _WIDEST_MARGIN:
                until = stored
            else:
                with suppress(Contended), session:
                    update = "UPDATE {hooks} SET rate_until = ? WHERE name = ? AND rate_until = ?"
                    self._sql.run(session, update, [until, hook, stored])
            if until > now:
                waits[hook] = until
        return waits

    def names_over_rate(
        self, session: OwnSession, hook: str, rate: Rate, names: Collection[str], now: int
    ) -> dict[str, int]:
        """Likewise for a hook's lock names."""
        waits = {name: _next_starts(starts, rate, 1)[0] for name, starts in self._starts(session, hook, names).items()}
        return {name: until for name, until in waits.items() if until > now}

    def stored_waits(self, session: Session, hook: str, names: Collection[str]) -> dict[str, int]:
        """For a reader that does not know the rate: when it allows, or last began to allow, each name a start."""
        table = self._names
        query = sa.select(table.c.lock_name, table.c.rate_until).where(table.c.hook == hook)
        found = (session.execute(query.where(table.c.lock_name.in_(some))) for some in chunks(list(names), _BATCH))
        return {name: until for rows in found for name, until in rows}

    # In a claim

    def lock(
        self, session: OwnSession, hook: str, rate: Rate, names: Sequence[str | None], now: int
    ) -> list[Allowance]:
        """``names`` has an entry for each claim. It looks one start further, to tell when the next is allowed."""
        counts = self._sql.column(session, "SELECT rate_starts FROM {hooks} WHERE name = ? {skip_locked}", [hook])
        if not counts:
            return [Allowance(Counted(hook, None), rate, None, [now + _WHILE_LOCKED])]
        if None in names:
            allowed_at = self._allowed_at(session, hook, rate, counts[0], len(names) + 1)
            return [Allowance(Counted(hook, None), rate, counts[0], allowed_at)]
        hooks = self._store.tables.hooks  # A name's starts leave the hook's row as it is.
        self._store.dialect.replicate_lock(session, hooks.c.concurrency, hooks.c.name == hook)
        stored = self._starts(session, hook, wanted := {name or "" for name in names})
        return [
            Allowance(Counted(hook, name), rate, starts, _next_starts(starts, rate, names.count(name) + 1))
            for name in sorted(wanted)
            for starts in [stored.get(name, [])]
        ]

    def count(
        self, session: OwnSession, allowances: Sequence[Allowance], started: Sequence[Counted], now: int
    ) -> dict[Counted, int]:
        """Returns when each allows its next start."""
        waits, rows = {}, []
        for counted, rate, so_far, allowed_at in allowances:
            starts = started.count(counted)
            waits[counted] = until = allowed_at[starts] if starts < rate.starts else now + rate.span
            if isinstance(so_far, int):
                self._count_for_hook(session, counted.hook, rate, so_far, starts, until, now)
            elif so_far is not None and starts:
                kept = json.dumps(_still_counting([*so_far, (now, starts)], rate, now), separators=(",", ":"))
                values = *counted, kept, until, now + rate.span
                rows.append(dict(zip(self._names.c.keys(), values, strict=True)))
        if rows:
            columns = self._names.c.keys()
            session.execute(self._store.dialect.upsert(self._names, columns[:2], columns[2:]), rows)
        return waits

    def _count_for_hook(
        self, session: OwnSession, hook: str, rate: Rate, counted: int, starts: int, until: int, now: int
    ) -> None:
        if starts:
            numbers = range(counted + 1, counted + starts + 1)
            insert = (
                f"INSERT INTO {{rate_starts}} (hook, number, started_at) VALUES {placeholders(numbers, '(?, ?, ?)')}"
            )
            self._sql.run(session, insert, [value for number in numbers for value in (hook, number, now)])
            self._sql.delete(session, "rate_starts", "hook = ? AND number <= ?", [hook, numbers[-1] - rate.starts])
        update = "UPDATE {hooks} SET rate_starts = ?, rate_until = ? WHERE name = ?"
        self._sql.run(session, update, [counted + starts, until, hook])

    def _allowed_at(self, session: OwnSession, hook: str, rate: Rate, counted: int, starts: int) -> list[int]:
        first = counted + 1 - rate.starts
        numbers = range(first, first + min(starts, rate.starts))
        query = "SELECT number, started_at FROM {rate_starts} WHERE hook = ? AND number BETWEEN ? AND ?"
        earlier = dict(self._sql.run(session, query, [hook, first, numbers[-1]]).fetchall())
        return [earlier[number] + rate.span if number in earlier else 0 for number in numbers]

    def _starts(self, session: OwnSession, hook: str, names: Collection[str]) -> dict[str, Starts]:
        where = f"hook = ? AND lock_name IN ({placeholders(names)})"
        query = f"SELECT lock_name, starts FROM {{name_rates}} {{by_key}} WHERE {where}"
        return {
            as_text(name): json.loads(text) for name, text in self._sql.run(session, query, [hook, *names]).fetchall()
        }

    # Tidying

    def drop_expired_names(self, session: Session, now: int) -> bool:
        """One batch. Returns whether there may be more."""
        table = self._names
        query = sa.select(table.c.hook, table.c.lock_name).where(table.c.expires_at <= now).limit(_BATCH)
        rows = session.execute(query.with_for_update(skip_locked=True)).all()
        for hook in {row.hook for row in rows}:
            names = [row.lock_name for row in rows if row.hook == hook]
            session.execute(table.delete().where(table.c.hook == hook, table.c.lock_name.in_(names)))
        return len(rows) == _BATCH


def _next_starts(starts: Starts, rate: Rate, wanted: int) -> list[int]:
    """When each of a name's next few starts is allowed."""
    wanted = min(wanted, rate.starts)
    spare = rate.starts - sum(count for _, count in starts)  # Below 0 if the rate was lowered.
    allowed_at = [0] * min(spare, wanted)
    for instant, count in starts:
        if len(allowed_at) == wanted:
            break
        spare += count
        allowed_at += [instant + rate.span] * (min(spare, wanted) - len(allowed_at))
    return allowed_at


def _still_counting(starts: Starts, rate: Rate, now: int) -> Starts:
    """To keep a row short, the instant with the closest neighbours joins the next. No start comes sooner for that."""
    starts = [each for each in starts if each[0] + rate.span > now]
    if len(starts) > _TIMES_PER_NAME:
        at = min(range(2, len(starts)), key=lambda n: starts[n][0] - starts[n - 2][0])
        starts[at - 1 : at + 1] = [(starts[at][0], starts[at - 1][1] + starts[at][1])]
    return starts
