"""The statements that every batch needs: end some runs, start others, and remove their one-off events.

The claim's condition is written once, below. The databases differ in how a batch of rows is sent cheaply.
"""

import json
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import NamedTuple, cast

from scheduler.domain.lifecycle import Verdict
from scheduler.domain.model import Status
from scheduler.errors import StoreUnavailable
from scheduler.store.connection.session import Contended, OwnSession
from scheduler.store.raw_sql import RawSQL, placeholders


class RunEnd(NamedTuple):
    run: int
    status: Status
    finished_at: int
    error: str | None
    token: str  # After a failover that lost commits, the id may be another run's.
    verdict: Verdict = "succeeded"
    progress: str | None = None  # These two go to run_details, and are short.
    result: str | None = None

    @property
    def has_details(self) -> bool:
        return self.progress is not None or self.result is not None


class RunStart(NamedTuple):
    event: int
    revision: int
    hook: str
    due_at: int
    recurs: bool  # Otherwise the claim removes the event.
    started_at: int
    deadline_at: int | None
    missed: int
    retry_delay: int | None
    lease: str
    slot: int
    token: str
    host: str
    pid: int
    on_failure: str | None = None
    scheduled_for: int = 0


_END = "SET status = :status, finished_at = :finished_at, error = :error, verdict = :verdict"
_IS_OURS = "token = :token AND finished_at IS NULL"
_DETAILS = "INSERT INTO {run_details} (run_id, progress, result)"
_OR_UPDATE_DETAILS = """ON CONFLICT (run_id) DO UPDATE SET
    progress = COALESCE(excluded.progress, {run_details}.progress), result = excluded.result"""

# The event is as it was read, it is not paused, and the lease is ours and not under challenge. The lease's
# row stays share-locked, so a takeover either sees this run or prevents it.
_START = """
INSERT INTO {runs} (hook, origin_id, event_key, args, kwargs, attempt, priority, lock_name, status, due_at,
                    started_at, deadline_at, missed, retry_delay, token, host, pid, retry_of, on_failure,
                    scheduled_for, occurrence_id, by_hand, carried)
SELECT e.hook, COALESCE(e.origin_id, e.id), e.event_key, e.args, e.kwargs, e.attempt, e.priority, e.lock_name,
       'running', :due_at, :started_at, :deadline_at, :missed, :retry_delay, :token, :host, :pid, e.retry_of,
       :on_failure, :scheduled_for, e.occurrence_id, e.by_hand, e.carried
FROM %s AND e.revision = :revision AND {unpaused}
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

    def note_contention(self) -> None:  # noqa: B027
        """Another transaction was in the way of a claim."""

    def withdraw(self, session: OwnSession, starts: Sequence[RunStart]) -> None:  # noqa: B027
        """Makes these claims fail if they reach the server late. Needed only where a claim commits itself."""


class SQLiteStatements(ClaimStatements):
    """Row by row, since a statement costs no round trip."""

    def write(self, session: OwnSession, ends: Sequence[RunEnd], starts: Sequence[RunStart]) -> Written:
        end_sql, details_sql, start_sql, remove_sql = self._texts
        ended, started = 0, {}
        for end in ends:
            if session.run(end_sql, end[:-2]).rowcount:
                ended += 1
                if end.has_details:
                    session.run(details_sql, (end.run, end.progress, end.result))
        for start in starts:
            cursor = session.run(start_sql, start)
            if cursor.rowcount == 1:
                started[start.token] = cursor.lastrowid
                if not start.recurs:
                    session.run(remove_sql, start[:1])
        return ended, started

    @cached_property
    def _texts(self) -> tuple[str, str, str, str]:
        def numbered(template: str, fields: Sequence[str]) -> str:
            return self._sql.text(_FIELD.sub(lambda found: f"?{fields.index(found[1]) + 1}", template))

        return (
            numbered(f"UPDATE {{runs}} {_END} WHERE id = :run AND {_IS_OURS}", RunEnd._fields),
            self._sql.text(f"{_DETAILS} VALUES (?, ?, ?) {_OR_UPDATE_DETAILS}"),
            numbered(_START % ("{events} e WHERE e.id = :event", ""), RunStart._fields),
            self._sql.text("DELETE FROM {events} WHERE id = ?"),
        )


class PostgreSQLStatements(ClaimStatements):
    """One statement, whose rows arrive as JSON.

    LATERAL and ANY keep each lookup on an index. A plain join, planned while a table was small, would read all of it.
    """

    def write(self, session: OwnSession, ends: Sequence[RunEnd], starts: Sequence[RunStart]) -> Written:
        # A finish must not fail with whatever refuses a claim, such as a missing right.
        text = self._sql.text(_in_one_statement(any(end.has_details for end in ends), bool(starts)))
        values = [_as_json(ends), _as_json(starts)] if starts else [_as_json(ends)]
        [(ended, tokens, ids)] = session.run(text, values).fetchall()
        return ended, dict(zip(tokens.split(), map(int, ids.split()), strict=True)) if tokens else {}

    write_and_commit = write

    def withdraw(self, session: OwnSession, starts: Sequence[RunStart]) -> None:
        where = f"(id, revision) IN ({placeholders(starts, '(?, ?)')})"
        values = [value for start in starts for value in (start.event, start.revision)]
        self._sql.run(session, f"UPDATE {{events}} SET revision = revision + 1 WHERE {where}", values)


@cache
def _in_one_statement(has_details: bool, has_starts: bool) -> str:
    ended = f"""
        WITH ends AS (
            SELECT * FROM {_records(RunEnd)}
        ), ended AS (
            UPDATE {{runs}} r SET (status, finished_at, error, verdict) = (
                SELECT status, finished_at, error, verdict FROM ends WHERE run = r.id AND token = r.token LIMIT 1)
            WHERE id = ANY(ARRAY(
                SELECT free.id FROM ends c, LATERAL (
                    SELECT id FROM {{runs}} WHERE id = c.run AND {_FIELD.sub(_column, _IS_OURS)} FOR UPDATE NOWAIT
                ) free))
            RETURNING id, token
        )"""
    if has_details:
        ended += f""", details AS (
            {_DETAILS} SELECT run, progress, result FROM ends
            WHERE COALESCE(progress, result) IS NOT NULL AND (run, token) IN (SELECT * FROM ended) {_OR_UPDATE_DETAILS}
        )"""
    if not has_starts:
        return f"{ended} SELECT COUNT(*), NULL, NULL FROM ended"
    events = "claims c, LATERAL (SELECT * FROM {events} WHERE id = c.event FOR UPDATE SKIP LOCKED) e WHERE TRUE"
    return f"""{ended}, claims AS (
            SELECT * FROM {_records(RunStart)}
        ), started AS (
            {_FIELD.sub(_column, _START % (events, "FOR SHARE NOWAIT"))} RETURNING token, id
        ), removed AS (
            DELETE FROM {{events}} WHERE id = ANY(ARRAY(
                SELECT event FROM claims WHERE NOT recurs AND token IN (SELECT token FROM started)))
        )
        SELECT (SELECT COUNT(*) FROM ended), string_agg(token, ' '), string_agg(id::text, ' ') FROM started"""


def _column(found: re.Match[str]) -> str:
    return f"c.{found[1]}"


def _records(kind: type[RunEnd] | type[RunStart]) -> str:
    types: dict[object, str] = {int: "bigint", int | None: "bigint", bool: "boolean"}
    columns = (f"{name} {types.get(hint, 'text')}" for name, hint in kind.__annotations__.items())
    return f"json_to_recordset(?::json) AS c({', '.join(columns)})"


_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


def _as_json(rows: Sequence[RunEnd | RunStart]) -> str:
    return _encode([dict(zip(row._fields, row, strict=True)) for row in rows])


# A transaction that schedules a key which was just used also locks the next entry of the keys' index. To remove that
# entry's event we would wait, and with us every hook. So such an event is skipped, like one whose row is locked.
_ENTRY = """(
    SELECT k.id FROM {events} k {by_event_key}
    WHERE k.hook = e.hook AND k.event_key <=> e.event_key AND k.retry_of = e.retry_of LIMIT 1 FOR UPDATE SKIP LOCKED
) <= e.id"""
_KEY_IS_FREE = f"AND (e.event_key IS NULL OR {_ENTRY})"
# For an event with no key the check adds a third to a claim's cost. So a long backlog makes it only for a while
# after a claim was held up. A backlog is this many events with no pause between them.
_ENTRY_IS_FREE = f"AND {_ENTRY}"
_LONG_BACKLOG = 100
_PAUSE_SECONDS = 0.25
_WARY_SECONDS = 10
# Only MariaDB reads this. MySQL waits for at least a second.
_WITHOUT_WAITING = "/*M! SET STATEMENT innodb_lock_wait_timeout = 0 FOR */ "


class MySQLStatements(ClaimStatements):
    """One statement for each kind of change, sent as one request where the connection allows it.

    Lookups are forced onto the primary key: a scan would wait for every locked row that it passes.
    """

    _wary_until = _claimed_at = 0.0
    _in_a_row = 0

    def write(self, session: OwnSession, ends: Sequence[RunEnd], starts: Sequence[RunStart]) -> Written:
        return self._send(session, [], ends, starts, _KEY_IS_FREE) if ends or starts else (0, {})

    def write_and_commit(self, session: OwnSession, ends: Sequence[RunEnd], starts: Sequence[RunStart]) -> Written:
        # COMMIT must stay out of the request. A server whose client is gone goes on with it, but with ROW_COUNT()
        # at -1, and would commit the runs with their events still pending.
        with session.transaction(begin=False):
            return self._send(session, ["BEGIN"], ends, starts, "")

    def note_contention(self) -> None:
        self._wary_until = time.monotonic() + _WARY_SECONDS

    def _is_wary(self, events: int) -> bool:
        last, self._claimed_at = self._claimed_at, time.monotonic()
        self._in_a_row = events + (self._in_a_row if self._claimed_at - last < _PAUSE_SECONDS else 0)
        return self._in_a_row < _LONG_BACKLOG or self._claimed_at < self._wary_until

    def _send(
        self, session: OwnSession, statements: list[str], ends: Sequence[RunEnd], starts: Sequence[RunStart], check: str
    ) -> Written:
        (end_sql, details_sql, start_sql, remove_sql), first = self._texts, len(statements)
        if ends:
            statements.append(end_sql.format(*_columns("id", ends)))
        if detailed := [end for end in ends if end.has_details]:
            statements.append(details_sql.format(*_columns("id", detailed)))
        if starts:
            check = _ENTRY_IS_FREE if self._is_wary(len(starts)) else check
            statements.append(start_sql[check].format(*_columns("e.id", starts)))
        if one_offs := [str(start.event) for start in starts if not start.recurs]:
            # Usually every claim succeeds. If one did not, this removes nothing, and we do it below.
            statements.append(f"{remove_sql} ({','.join(one_offs)}) AND ROW_COUNT() = {len(starts)}")
        results = session.run_together(statements)[first:]
        ended = results.pop(0)[0] if ends else 0
        del results[: bool(detailed)]
        started = self._run_ids(session, starts, *results[0]) if starts else {}
        if one_offs and not results[1][0]:
            one_offs = [str(start.event) for start in starts if not start.recurs and start.token in started]
            if one_offs and session.run(f"{remove_sql} ({','.join(one_offs)})").rowcount != len(one_offs):
                # On a cluster, another node has claimed the event meanwhile.
                failure = Contended if session.database.dialect.is_cluster else StoreUnavailable
                raise failure(f"{session.database.label} carried out half of a claim, which is undone")
        return ended, started

    @cached_property
    def _texts(self) -> tuple[str, str, dict[str, str], str]:
        def numbered(template: str, fields: Sequence[str]) -> str:
            # The fields are marked first, since a table's name may hold anything.
            text = self._sql.text(" ".join(_FIELD.sub("\0\\1\0", template).split())) % ()
            return re.sub("\0(\\w+)\0|[{}]", lambda m: f"{{{fields.index(m[1])}}}" if m[1] else 2 * m[0], text)

        start = _START % ("{events} e {by_key} WHERE e.id IN (:event)", "LOCK IN SHARE MODE")
        details = f"""
            {_DETAILS} SELECT id, :progress, :result FROM {{runs}} {{by_key}}
            WHERE id IN (:run) AND token = :token AND finished_at = :finished_at
            ON DUPLICATE KEY UPDATE progress = COALESCE(VALUES(progress), progress), result = VALUES(result)"""
        return (
            numbered(f"UPDATE {{runs}} {{by_key}} {_END} WHERE id IN (:run) AND {_IS_OURS}", RunEnd._fields),
            numbered(details, RunEnd._fields),
            {
                check: numbered(f"{start} {check} FOR UPDATE SKIP LOCKED", RunStart._fields)
                for check in ("", _KEY_IS_FREE, _ENTRY_IS_FREE)
            },
            self._sql.text(_WITHOUT_WAITING + self._sql.deletion("events", "id IN")) % (),
        )

    def _run_ids(self, session: OwnSession, starts: Sequence[RunStart], count: int, first_id: int) -> dict[str, int]:
        if len(starts) == 1 or not count:
            return {starts[0].token: first_id} if count else {}
        tokens = [start.token for start in starts]
        query = f"SELECT token, id FROM {{runs}} {{by_key}} WHERE id >= ? AND token IN ({placeholders(tokens)})"
        return dict(self._sql.run(session, query, [first_id, *tokens]).fetchall())


def _columns(key: str, rows: Sequence[RunEnd] | Sequence[RunStart]) -> list[object]:
    """An expression for each field, with each row's value. The first field is the id, and becomes a list."""
    if len(rows) == 1:
        return [value if type(value) is int else _literal(value) for value in rows[0]]
    ids, *columns = zip(*rows, strict=True)
    expressions: list[object] = [",".join(map(str, ids))]
    for column in columns:
        if column.count(column[0]) == len(column):
            expressions.append(_literal(column[0]))
        else:
            cases = " ".join([f"WHEN {each} THEN {_literal(value)}" for each, value in zip(ids, column, strict=True)])
            expressions.append(f"CASE {key} {cases} END")
    return expressions


def _literal(value: object) -> str:
    """Text goes as hex, which needs no escaping in any SQL mode. The driver's own way costs a tenth of a run."""
    if isinstance(value, str):
        return f"_utf8mb4 X'{value.encode().hex()}'"
    return "NULL" if value is None else str(int(cast(int, value)))


STATEMENTS: dict[str, Callable[[RawSQL], ClaimStatements]] = {
    "sqlite": SQLiteStatements,
    "postgresql": PostgreSQLStatements,
    "mysql": MySQLStatements,
}
