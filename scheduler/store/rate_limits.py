"""Counts a hook's starts against its rate, over all hosts.

Starts are numbered, and the last N are kept. With a rate of N, a start is allowed once the one N before it is a
whole span old. The hook's row is locked meanwhile, and says until when no start is allowed.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from scheduler.domain.policies import Rate
from scheduler.domain.times import SECOND
from scheduler.store.connection.session import Contended, OwnSession
from scheduler.store.raw_sql import RawSQL, as_text, placeholders

# Callbacks start a moment after their claims, and not always the same moment, so a span gets a margin.
WIDEST_MARGIN = SECOND // 20
_WHILE_LOCKED = SECOND // 50


class Allowance(NamedTuple):
    """What a rate allows in one transaction."""

    hook: str
    rate: Rate
    counted: int | None  # The hook's starts so far; None if another transaction has its row.
    allowed_at: list[int]  # When each of the next few starts is allowed.


class RateLimits:
    def __init__(self, sql: RawSQL) -> None:
        self._sql = sql

    def over_rate(self, session: OwnSession, rates: Mapping[str, Rate | None], now: int) -> dict[str, int]:
        """For those of these hooks that are over their rate, when the next start is allowed.

        What the hook's row says may stem from code with another rate, and is then put right.
        """
        waits, query = {}, "SELECT name, rate_starts, rate_until FROM {hooks} WHERE rate_until > ?"
        for name, counted, stored in self._sql.run(session, query, [now]).fetchall():
            if (hook := as_text(name)) not in rates:
                continue
            until = self._allowed_at(session, hook, rate, counted, 1)[0] if (rate := rates[hook]) else 0
            if stored <= until + WIDEST_MARGIN:
                until = stored
            else:
                with suppress(Contended), session:
                    update = "UPDATE {hooks} SET rate_until = ? WHERE name = ? AND rate_until = ?"
                    self._sql.run(session, update, [until, hook, stored])
            if until > now:
                waits[hook] = until
        return waits

    def lock(self, session: OwnSession, hook: str, rate: Rate, wanted: int, now: int) -> Allowance:
        """Looks one start further than is wanted, so that ``count`` can tell when the next is allowed."""
        counts = self._sql.column(session, "SELECT rate_starts FROM {hooks} WHERE name = ? {skip_locked}", [hook])
        if not counts:
            return Allowance(hook, rate, None, [now + _WHILE_LOCKED])
        return Allowance(hook, rate, counts[0], self._allowed_at(session, hook, rate, counts[0], wanted + 1))

    def _allowed_at(self, session: OwnSession, hook: str, rate: Rate, counted: int, starts: int) -> list[int]:
        first = counted + 1 - rate.starts
        numbers = range(first, first + min(starts, rate.starts))
        query = "SELECT number, started_at FROM {rate_starts} WHERE hook = ? AND number BETWEEN ? AND ?"
        earlier = dict(self._sql.run(session, query, [hook, first, numbers[-1]]).fetchall())
        return [earlier[number] + rate.span if number in earlier else 0 for number in numbers]

    def count(self, session: OwnSession, allowance: Allowance, starts: int, now: int) -> int:
        """Returns when the next start is allowed."""
        hook, rate, counted, allowed_at = allowance
        if counted is None:
            return allowed_at[0]
        if starts:
            numbers = range(counted + 1, counted + starts + 1)
            insert = (
                f"INSERT INTO {{rate_starts}} (hook, number, started_at) VALUES {placeholders(numbers, '(?, ?, ?)')}"
            )
            self._sql.run(session, insert, [value for number in numbers for value in (hook, number, now)])
            self._sql.delete(session, "rate_starts", "hook = ? AND number <= ?", [hook, numbers[-1] - rate.starts])
        update = "UPDATE {hooks} SET rate_starts = ?, rate_until = ? WHERE name = ?"
        until = allowed_at[starts] if starts < rate.starts else now + rate.span
        self._sql.run(session, update, [counted + starts, until, hook])
        return until
