"""Counts a hook's starts against its rate, over all hosts.

Starts are numbered, and the last N are kept. With a rate of N, a start is allowed once the one N before it is a
whole span old. The hook's row is locked meanwhile, and says until when no start is allowed.
"""

from typing import NamedTuple

from scheduler.domain.policies import Rate
from scheduler.domain.times import SECOND
from scheduler.store.connection.session import OwnSession
from scheduler.store.raw_sql import RawSQL, placeholders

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

    def lock(self, session: OwnSession, hook: str, rate: Rate, wanted: int, now: int) -> Allowance:
        """Looks one start further than is wanted, so that ``count`` can tell when the next is allowed."""
        counts = self._sql.column(session, "SELECT rate_starts FROM {hooks} WHERE name = ? {skip_locked}", [hook])
        if not counts:
            return Allowance(hook, rate, None, [now + _WHILE_LOCKED])
        first = counts[0] + 1 - rate.starts
        query = "SELECT number, started_at FROM {rate_starts} WHERE hook = ? AND number BETWEEN ? AND ?"
        earlier = dict(self._sql.run(session, query, [hook, first, first + wanted]).fetchall())
        allowed_at = [
            earlier[number] + rate.span if number in earlier else 0 for number in range(first, first + wanted + 1)
        ]
        return Allowance(hook, rate, counts[0], allowed_at[: rate.starts])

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
