"""The statements that every batch needs: end some runs, start others, and remove their one-off events.

The claim's condition is written once, below. The databases differ in how a batch of rows is sent cheaply.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from scheduler.errors import StoreUnavailable
from scheduler.model import Status
from scheduler.store.connection.session import OwnSession
from scheduler.store.raw_sql import RawSQL, placeholders


class RunEnd(NamedTuple):
    run: int
    status: Status
    finished_at: int
    error: str | None


class RunStart(NamedTuple):
    event: int
    revision: int
    hook: str
    due_at: int
    next_due: int | None  # None removes the event
    started_at: int
    deadline_at: int | None
    missed: int
    retry_delay: int | None
    lease: str
    slot: int
    token: str
    host: str
    pid: int


_END = "SET status = :status, finished_at = :finished_at, error = :error"

# The event is as it was read, its hook is not paused, and the lease is ours and not under challenge. The lease's
# row stays share-locked, so a takeover either sees this run or prevents it.
_START = """
INSERT INTO {runs} (hook, origin_id, event_key, args, kwargs, attempt, priority, lock_name, status, due_at,
                    started_at, deadline_at, missed, retry_delay, token, host, pid)
SELECT e.hook, COALESCE(e.origin_id, e.id), e.event_key, e.args, e.kwargs, e.attempt, e.priority, e.lock_name,
       'running', :due_at, :started_at, :deadline_at, :missed, :retry_delay, :token, :host, :pid
FROM %s AND e.revision = :revision
  AND COALESCE((SELECT paused FROM {hooks} WHERE name = :hook), 0) = 0
  AND (SELECT 1 FROM {leases} WHERE name = :lease AND slot = :slot AND token = :token AND suspected_at IS NULL %s) = 1
"""
_FIELD = re.compile(r":(\w+)")

Written = tuple[int, dict[str, int]]  # How many runs ended, and the ids of those that started, by token.


class ClaimStatements(ABC):
    def __init__(self, sql: RawSQL) -> None:
        self._sql = sql

    @abstractmethod
    def write(self, session: OwnSession, ends: Sequence[RunEnd], starts: Sequence[RunStart]) -> Written:
        """Inside a transaction."""

    def write_and_commit(self, session: OwnSession, ends: Sequence[RunEnd], starts: Sequence[RunStart]) -> Written:
        """As a transaction of its own."""
        with session.transaction():
            return self.write(session, ends, starts)


class SQLiteStatements(ClaimStatements):
    """Row by row, since a statement costs no round trip."""

    def write(self, session: OwnSession, ends: Sequence[RunEnd], starts: Sequence[RunStart]) -> Written:
        end_sql, start_sql, remove_sql = self._texts
        ended, started = 0, {}
        for end in ends:
            ended += session.run(end_sql, end).rowcount
        for start in starts:
            cursor = session.run(start_sql, start)
            if cursor.rowcount == 1:
                started[start.token] = cursor.lastrowid
                if start.next_due is None:
                    session.run(remove_sql, start[:1])
        return ended, started

    @cached_property
    def _texts(self) -> tuple[str, str, str]:
        def numbered(template: str, fields: Sequence[str]) -> str:
            return self._sql.text(_FIELD.sub(lambda found: f"?{fields.index(found[1]) + 1}", template))

        return (
            numbered(f"UPDATE {{runs}} {_END} WHERE id = :run AND finished_at IS NULL", RunEnd._fields),
            numbered(_START % ("{events} e WHERE e.id = :event", ""), RunStart._fields),
            self._sql.text("DELETE FROM {events} WHERE id = ?"),
        )


class PostgreSQLStatements(ClaimStatements):
    """One statement, whose rows arrive as JSON. LATERAL keeps each lookup on the primary key, whatever the plan."""

    def write(self, session: OwnSession, ends: Sequence[RunEnd], starts: Sequence[RunStart]) -> Written:
        [(ended, tokens, ids)] = session.run(self._text, [_as_json(ends), _as_json(starts)]).fetchall()
        return ended, dict(zip(tokens.split(), map(int, ids.split()), strict=True)) if tokens else {}

    write_and_commit = write

    @cached_property
    def _text(self) -> str:
        events = "claims c, LATERAL (SELECT * FROM {events} WHERE id = c.event FOR UPDATE SKIP LOCKED) e WHERE TRUE"
        return self._sql.text(f"""
            WITH ended AS (
                UPDATE {{runs}} r {_FIELD.sub(_column, _END)}
                FROM {_records(RunEnd)},
                     LATERAL (SELECT id FROM {{runs}} WHERE id = c.run AND finished_at IS NULL FOR UPDATE NOWAIT) free
                WHERE r.id = free.id RETURNING 1
            ), claims AS (
                SELECT * FROM {_records(RunStart)}
            ), started AS (
                {_FIELD.sub(_column, _START % (events, "FOR SHARE NOWAIT"))} RETURNING token, id
            ), removed AS (
                DELETE FROM {{events}} WHERE id = ANY(ARRAY(
                    SELECT event FROM claims WHERE next_due IS NULL AND token IN (SELECT token FROM started)))
            )
            SELECT (SELECT COUNT(*) FROM ended), string_agg(token, ' '), string_agg(id::text, ' ') FROM started""")


def _column(found: re.Match[str]) -> str:
    return f"c.{found[1]}"


def _records(kind: type[RunEnd] | type[RunStart]) -> str:
    numbers = (int, int | None)
    columns = (f"{name} {'bigint' if hint in numbers else 'text'}" for name, hint in kind.__annotations__.items())
    return f"json_to_recordset(?::json) AS c({', '.join(columns)})"


_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


def _as_json(rows: Sequence[RunEnd | RunStart]) -> str:
    return _encode([dict(zip(row._fields, row, strict=True)) for row in rows])


class MySQLStatements(ClaimStatements):
    """One statement for each kind of change, sent as one request where the connection allows it.

    Lookups are forced onto the primary key: a scan would wait for every locked row that it passes.
    """

    def __init__(self, sql: RawSQL) -> None:
        super().__init__(sql)
        self._end = _FIELD.split(f"UPDATE {{runs}} {{by_key}} {_END} WHERE id IN (:run) AND finished_at IS NULL")
        start = _START % ("{events} e {by_key} WHERE e.id IN (:event)", "LOCK IN SHARE MODE")
        self._start = _FIELD.split(start + "FOR UPDATE SKIP LOCKED")

    def write(self, session: OwnSession, ends: Sequence[RunEnd], starts: Sequence[RunStart]) -> Written:
        return self._send(session, [], ends, starts)

    def write_and_commit(self, session: OwnSession, ends: Sequence[RunEnd], starts: Sequence[RunStart]) -> Written:
        # COMMIT must stay out of the request. A server whose client is gone goes on with it, but with ROW_COUNT()
        # at -1, and would commit the runs with their events still pending.
        with session.transaction(begin=False):
            return self._send(session, [("BEGIN", [])], ends, starts)

    def _send(
        self,
        session: OwnSession,
        statements: list[tuple[str, list[Any]]],
        ends: Sequence[RunEnd],
        starts: Sequence[RunStart],
    ) -> Written:
        first = len(statements)
        if ends:
            statements.append(_for_all(self._end, "id", ends))
        one_offs = [start.event for start in starts if start.next_due is None]
        if starts:
            statements.append(_for_all(self._start, "e.id", starts))
        if one_offs:
            # Usually every claim succeeds. If one did not, this removes nothing, and we do it below.
            where = f"id IN ({placeholders(one_offs)}) AND ROW_COUNT() = {len(starts)}"
            statements.append((self._sql.deletion("events", where), one_offs))
        results = session.run_together([(self._sql.text(text), values) for text, values in statements])[first:]
        ended = results.pop(0)[0] if ends else 0
        started = self._run_ids(session, starts, *results[0]) if starts else {}
        one_offs = [start.event for start in starts if start.next_due is None and start.token in started]
        if one_offs and not results[1][0]:
            where = f"id IN ({placeholders(one_offs)})"
            if self._sql.delete(session, "events", where, one_offs) != len(one_offs):
                raise StoreUnavailable(f"{session.database.label} carried out half of a claim, which is undone")
        return ended, started

    def _run_ids(self, session: OwnSession, starts: Sequence[RunStart], count: int, first_id: int) -> dict[str, int]:
        if len(starts) == 1 or not count:
            return {starts[0].token: first_id} if count else {}
        tokens = [start.token for start in starts]
        query = f"SELECT token, id FROM {{runs}} {{by_key}} WHERE id >= ? AND token IN ({placeholders(tokens)})"
        return dict(self._sql.run(session, query, [first_id, *tokens]).fetchall())


def _for_all(pieces: Sequence[str], key: str, rows: Sequence[RunEnd] | Sequence[RunStart]) -> tuple[str, list[Any]]:
    """A statement for many rows. ``pieces`` alternate between SQL and field names; the first field is the id."""
    fields = rows[0]._fields
    columns = dict(zip(fields, zip(*rows, strict=True), strict=True))
    ids, text, values = columns[fields[0]], list(pieces), list[Any]()
    for position in range(1, len(pieces), 2):
        column = columns[pieces[position]]
        if column is ids:
            text[position] = placeholders(ids)
            values += ids
        elif column.count(column[0]) == len(column):
            text[position] = "?"
            values.append(column[0])
        else:
            text[position] = f"CASE {key}{' WHEN ? THEN ?' * len(ids)} END"
            values += [value for pair in zip(ids, column, strict=True) for value in pair]
    return "".join(text), values


STATEMENTS: dict[str, Callable[[RawSQL], ClaimStatements]] = {
    "sqlite": SQLiteStatements,
    "postgresql": PostgreSQLStatements,
    "mysql": MySQLStatements,
}
