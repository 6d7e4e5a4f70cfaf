"""PostgreSQL, reached directly or through a pooler."""

import json
from collections.abc import Sequence
from contextlib import closing
from functools import lru_cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, insert

from scheduler.errors import ConfigurationError
from scheduler.store.connection.session import OwnSession, Session
from scheduler.store.dialects.base import Column, Dialect, EqualByIndex, replacements

_DEADLOCKS = ("40P01", "40001")
_LOCK_NOT_AVAILABLE = "55P03"
# Classes of SQLSTATE: bad data, a constraint, syntax or rights, a built-in limit, an error raised by a trigger.
_REFUSALS = ("22", "23", "42", "54", "P0")
_PREPARED_TWICE = "42P05"  # Caused by a pooler, so the next connection may work.
_SCHEMA_OF = """
SELECT COALESCE((SELECT nspname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
                 WHERE pg_class.oid = to_regclass(quote_ident(:name))), current_schema())"""
# Only a table's owner may analyze it. One that was never analyzed has -1 rows, and the planner goes by its size.
_HAS_FILLED_UP = """
SELECT reltuples BETWEEN 0 AND 200 AND pg_has_role(relowner, 'USAGE') AND EXISTS (SELECT FROM {table} OFFSET 1000)
FROM pg_class WHERE oid = to_regclass(%s)"""
_CONNECT_OPTIONS = {"connect_timeout": 5, "tcp_user_timeout": 15_000, "keepalives_idle": 10}
_GUARD_SETTINGS = {
    # A vanished host loses its lock in seconds; a frozen one, whose kernel still answers, keeps it.
    "tcp_keepalives_idle": 4,
    "tcp_keepalives_interval": 2,
    "tcp_keepalives_count": 3,
    "tcp_user_timeout": 10_000,
    "idle_session_timeout": 0,
    "default_transaction_isolation": "read committed",
    # The claim is planned once, perhaps while the tables are nearly empty.
    **dict.fromkeys(["enable_seqscan", "enable_bitmapscan", "enable_hashjoin", "enable_mergejoin", "jit"], "off"),
    "lock_timeout": "250ms",  # The heartbeat shares this connection.
}


class PostgreSQL(Dialect):
    names = ("postgresql",)
    # now() would be the transaction's start.
    now_sql = "CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000000 AS BIGINT)"
    database_name_sql = "SELECT current_database()"
    probe_seconds = 0.065
    keep_event = "ON CONFLICT DO NOTHING RETURNING id"
    skip_locked = "FOR UPDATE SKIP LOCKED"

    def __init__(self, wait_timeout: float) -> None:
        super().__init__(wait_timeout)
        self._returning_id = lru_cache(lambda insert: insert.returning(insert.table.c.id))
        self.begin = (
            "BEGIN ISOLATION LEVEL READ COMMITTED; "
            f"SET LOCAL idle_in_transaction_session_timeout = '{self.wait_timeout}s'"
        )

    def engine_options(self, url: sa.URL) -> dict[str, Any]:
        return {"connect_args": {k: v for k, v in _CONNECT_OPTIONS.items() if k not in url.query}}

    def connect(self, driver: sa.Dialect, args: Any, options: Any) -> Any:
        raw = super().connect(driver, args, options)
        _set_client_encoding(raw)  # Before SQLAlchemy's first query, which needs text and would get bytes.
        return raw

    def prepare(self, raw: Any) -> None:
        self.encoding.learn(*_set_client_encoding(raw))
        with closing(raw.cursor()) as cursor:
            cursor.execute("SELECT pg_backend_pid()")
            # A pooler gives its clients a made-up pid when they connect.
            self.pooled = cursor.fetchone()[0] != raw.info.backend_pid and not _is_direct_to_neon(raw.info)
        if self.pooled and hasattr(raw, "prepare_threshold"):
            raw.prepare_threshold = None
        elif getattr(raw, "prepare_threshold", None) == 0:
            raw.prepare_threshold = 1  # psycopg must see a request once to know that it has several statements.

    def dedicate(self, session: OwnSession) -> None:
        if not self.pooled:  # Through a pooler, settings would leak to its other clients.
            settings = (f"SET {name} = '{value}'" for name, value in _GUARD_SETTINGS.items())
            session.run("; ".join(settings))

    def descriptor(self, raw: Any) -> int | None:
        return None if raw.closed else int(raw.fileno())

    def is_contention(self, error: BaseException | None) -> bool:
        return _state(error) in (*_DEADLOCKS, _LOCK_NOT_AVAILABLE)

    def is_deadlock(self, error: BaseException | None) -> bool:
        return _state(error) in _DEADLOCKS

    def is_refusal(self, error: BaseException | None) -> bool:
        state = _state(error) or ""
        return state.startswith(_REFUSALS) and state != _PREPARED_TWICE

    def _upsert(self, table: sa.Table, unique: Sequence[str], replace: Sequence[str]) -> sa.Insert:
        statement = insert(table)
        if not replace:
            return statement.on_conflict_do_nothing(index_elements=unique)
        changes = replacements(table, statement.excluded, replace)
        return statement.on_conflict_do_update(index_elements=unique, set_=changes)

    def insert_event(self, session: Session, events: sa.Table, unique: Sequence[str], row: Any) -> int | None:
        return session.execute(self._returning_id(self.upsert(events, unique)), row).scalar()

    def pairs(self, pairs: Sequence[tuple[str, str]]) -> tuple[str, Sequence[str]]:
        # psycopg parses a statement with many values anew each time.
        return "SELECT p ->> 0, p ->> 1 FROM json_array_elements(?::json) p", [json.dumps(pairs, ensure_ascii=False)]

    def update_statistics(self, session: OwnSession, table: sa.Table) -> None:
        # Autovacuum would take up to a minute, and until then every lookup may read the whole table.
        escaped = session.database.table_sql(table)
        name = escaped % ()  # Any % is doubled, which suits only the text of a statement with parameters.
        if session.run(_HAS_FILLED_UP.format(table=escaped), [name]).fetchone() == (True,):
            with session.transaction():
                session.run("SET LOCAL lock_timeout = '20ms'")
                session.run(f"ANALYZE {name}")

    def with_keys(self, query: "sa.Select[int]", events: sa.Table, keys: Sequence[str]) -> "sa.Select[int]":
        # Until a burst is analyzed, any index that begins with the hook looks as good, and reads all of its events.
        # So each key is looked up by itself, in an order that only the index of keys has.
        names = sa.cast([self.encoding.check_name(key) for key in keys], ARRAY(sa.Text))
        each = sa.func.unnest(names).table_valued("name").render_derived()
        found = query.where(events.c.event_key == each.c.name).order_by(events.c.retry_of).lateral()
        return sa.select(*found.c).select_from(each.join(found, sa.true()))

    def first_due(self, events: sa.Table, hook: Column) -> Column:
        # Where one hook has most of the events, MIN would look for another's by time, through all of them.
        due_times = sa.select(events.c.due_at).where(EqualByIndex(events.c.hook, hook))
        return due_times.order_by(events.c.hook, events.c.due_at).limit(1).scalar_subquery()

    def schema_of(self, session: OwnSession, table: str) -> str:
        # Not the first schema of the search path, which may differ between two users of one store.
        return session.schema or session.execute(sa.text(_SCHEMA_OF), {"name": table}).scalar() or "public"

    def place(self, session: OwnSession, table: str) -> tuple[str, ...]:
        # Advisory locks span a database. Every release leaves the schema public out of their names.
        name, schema = session.database.name(session), self.schema_of(session, table)
        return (name,) if schema == "public" else (name, schema)

    def try_lock(self, session: OwnSession, key: bytes) -> bool:
        if self.pooled:
            raise ConfigurationError(
                f"{session.database.label} is behind a proxy. A pooler such as PgBouncer can give one advisory "
                'lock to two clients: set lock="lease", which works through any proxy'
            )
        return session.run(f"SELECT pg_try_advisory_lock({_number(key)})").fetchone()[0] is True

    def unlock(self, session: OwnSession, key: bytes) -> None:
        session.run(f"SELECT pg_advisory_unlock({_number(key)})")


def _is_direct_to_neon(info: Any) -> bool:
    """Neon's proxy makes pids up too, yet shares sessions only for an endpoint whose name ends in -pooler."""
    return bool(info.host.lower().endswith(".neon.tech")) and "-pooler" not in f"{info.host} {info.options}".lower()


def _set_client_encoding(raw: Any) -> tuple[str, str]:
    """Returns the server's encoding and the client's. One that works is kept, since it wrote what is stored."""
    libpq = getattr(raw, "pgconn", None)  # psycopg's own methods fail in an encoding that Python lacks.
    server, client = (
        libpq.parameter_status(name.encode()).decode() if libpq else raw.info.parameter_status(name)
        for name in ("server_encoding", "client_encoding")
    )
    verbatim = server in (client, "SQL_ASCII", "MULE_INTERNAL")
    if verbatim and client not in ("SQL_ASCII", "EUC_TW", "MULE_INTERNAL"):
        return server, client
    wanted = "LATIN1" if server == "MULE_INTERNAL" else "UTF8"  # That one has no conversion to UTF-8.
    if client != wanted and libpq:
        libpq.exec_(f"SET client_encoding = '{wanted}'".encode())
    elif client != wanted:
        raw.set_client_encoding(wanted)
    return server, wanted


def _number(key: bytes) -> int:
    return int.from_bytes(key[:8], signed=True)


def _state(error: BaseException | None) -> str | None:
    return getattr(getattr(error, "diag", None), "sqlstate", None)
