"""MySQL and MariaDB."""

import struct
import time
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.dialects.mysql import insert

from scheduler.errors import ConfigurationError, StoreUnavailable
from scheduler.store.connection.session import OwnSession, Session
from scheduler.store.connection.url_options import NO_TLS
from scheduler.store.dialects.base import Column, Dialect, chunks, replacements
from scheduler.store.schema import Tables

_DEADLOCK = 1213
_LOCK_WAIT_TIMEOUT = 1205
_REFUSALS = {
    *(1044, 1142, 1143, 1227, 1370),  # rights
    *(1046, 1054, 1064, 1146, 1235, 1665),  # no such database, column or table; syntax; the binary log's format
    *(1048, 1062, 1153, 1264, 1364, 1366, 1406),  # a value that does not fit
    *(1451, 1452, 1644, 3819, 4025),  # a constraint or a trigger
}
# MariaDB's modes that change the grammar, or the meaning of a value.
_FOREIGN_MODES = {"ORACLE", "EMPTY_STRING_IS_NULL"}
_PARSING_ERRORS = (AssertionError, AttributeError, LookupError, TypeError, ValueError, struct.error)
_MULTI_STATEMENTS = 1 << 16
_CONNECT_OPTIONS = {"connect_timeout": 5, "read_timeout": 60, "write_timeout": 60, "charset": "utf8mb4"}
# With this setting of MariaDB's, to lock a row that is newer than the snapshot rolls the whole transaction back.
_CHECKS_SNAPSHOT = "SHOW VARIABLES WHERE Variable_name = 'innodb_snapshot_isolation' AND Value = 'ON'"
_CHECK_SNAPSHOT = "SET SESSION innodb_snapshot_isolation = {}"
_SWITCHED_ON = "SHOW VARIABLES WHERE Variable_name IN ('innodb_snapshot_isolation', 'wsrep_on') AND Value = 'ON'"
# Each transaction first waits for what the other nodes have committed. The session, not the server, repeats a lone
# statement that loses to one: the server would begin its answer to an interrupted SHOW or DESCRIBE a second time.
_ON_GALERA = "SET SESSION wsrep_sync_wait = 15, wsrep_retry_autocommit = 0"
_LAST_APPLIED = sa.text("SHOW STATUS LIKE 'wsrep_last_committed'")
_CATCH_UP_SECONDS = 30


class MySQL(Dialect):
    names = ("mysql", "mariadb")
    table_options: ClassVar[dict[str, Any]] = {
        f"{name}_{option}": value
        for name in ("mysql", "mariadb")
        for option, value in (("engine", "InnoDB"), ("charset", "utf8mb4"), ("row_format", "DYNAMIC"))
    }
    reads_from_snapshot = True
    begin = "BEGIN"
    # UNIX_TIMESTAMP(NOW(6)) is an hour off while the server's zone repeats an hour.
    now_sql = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))"
    database_name_sql = "SELECT DATABASE()"
    probe_seconds = 0.14
    by_key = "FORCE INDEX (PRIMARY)"
    by_index = "FORCE INDEX (`{}`)"
    delete_by_key = "DELETE %(table)s FROM %(table)s FORCE INDEX (PRIMARY)"
    keep_event = "ON DUPLICATE KEY UPDATE revision = revision + 1"
    keep_lease = "ON DUPLICATE KEY UPDATE slot = slot"
    skip_locked = "FOR UPDATE SKIP LOCKED"

    def engine_options(self, url: sa.URL) -> dict[str, Any]:
        return {"connect_args": {k: v for k, v in _CONNECT_OPTIONS.items() if k not in url.query}}

    def connect(self, driver: sa.Dialect, args: Any, options: Any) -> Any:
        if driver.driver != "pymysql":
            return _with_tls_if_asked(super().connect(driver, args, options), options.get("ssl_mode"))
        from scheduler.store.dialects.pymysql import Connection

        return Connection(*args, **options | {"client_flag": options.get("client_flag", 0) | _MULTI_STATEMENTS})

    def prepare(self, raw: Any) -> None:
        if raw.character_set_name() != "utf8mb4":  # Any other would refuse some text that an error can hold.
            raw.set_character_set("utf8mb4")
        with closing(raw.cursor()) as cursor:
            cursor.execute("SELECT @@sql_mode, VERSION(), @@version_comment")
            sql_mode, *version = cursor.fetchone()
            if "tidb" in f"{raw.get_server_info()} {version}".lower():
                raise ConfigurationError(
                    "the database is TiDB, which lacks the row locks that make an event run once: "
                    "keep the store in MySQL, MariaDB, PostgreSQL or SQLite"
                )
            if (modes := set((sql_mode or "").split(","))) & _FOREIGN_MODES:
                cursor.execute("SET SESSION sql_mode = %s", [",".join(modes - _FOREIGN_MODES) or 0])
            # The default level locks gaps, and so makes writers of unrelated events wait on each other.
            cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
            cursor.execute(f"SET SESSION wait_timeout = {self.wait_timeout}")
            cursor.execute(_SWITCHED_ON)
            switched_on = {row[0] for row in cursor.fetchall()}
            if "innodb_snapshot_isolation" in switched_on:
                cursor.execute(_CHECK_SNAPSHOT.format("OFF"))  # A single statement has a snapshot too.
            self.is_cluster = "wsrep_on" in switched_on
            if self.is_cluster:
                cursor.execute(_ON_GALERA)

    def dedicate(self, session: OwnSession) -> None:
        # The heartbeat shares this connection, so nothing may wait on it for long.
        session.run("SET SESSION innodb_lock_wait_timeout = 1, lock_wait_timeout = 1")
        if self.is_cluster:
            return  # Another node can end a transaction at any moment, and we must know before the next statement.
        with suppress(session.raw.Error):  # A user's engine, or a proxy, may allow only one statement a request.
            session.run("DO 0; DO 0").nextset()
            session.takes_several = True

    def descriptor(self, raw: Any) -> int | None:
        if not raw.open:
            return None
        if not hasattr(raw, "fileno"):
            from scheduler.store.dialects.pymysql import socket_descriptor

            return socket_descriptor(raw)
        # mysqlclient refuses to tell during a statement, which is when the watchdog and a forked child ask.
        with suppress(raw.ProgrammingError):
            raw._hookcron_descriptor = raw.fileno()
        return getattr(raw, "_hookcron_descriptor", None)

    def is_contention(self, error: BaseException | None) -> bool:
        return error is not None and error.args[:1] in ((_DEADLOCK,), (_LOCK_WAIT_TIMEOUT,))

    def is_deadlock(self, error: BaseException | None) -> bool:
        return error is not None and error.args[:1] == (_DEADLOCK,)

    def is_refusal(self, error: BaseException | None) -> bool:
        return error is not None and any(error.args[:1] == (code,) for code in _REFUSALS)

    def is_garbled(self, error: BaseException | None) -> bool:
        # PyMySQL checks little of what it reads, so nonsense fails somewhere in its parser, with any kind of error.
        return isinstance(error, _PARSING_ERRORS) and any(
            frame.f_globals.get("__name__") == "pymysql.protocol" or frame.f_code.co_qualname.startswith("MySQLResult.")
            for frame, _ in traceback.walk_tb(error.__traceback__)
        )

    def _upsert(self, table: sa.Table, unique: Sequence[str], replace: Sequence[str]) -> sa.Insert:
        statement = insert(table)
        changes = replacements(table, statement.inserted, replace)
        return statement.on_duplicate_key_update(changes or {unique[0]: table.c[unique[0]]})

    def try_lock(self, session: OwnSession, key: bytes) -> bool:
        return self.try_named_lock(session, _name(key))

    def unlock(self, session: OwnSession, key: bytes) -> None:
        self.unlock_named(session, _name(key))

    def try_named_lock(self, session: OwnSession, name: str) -> bool:
        if self.is_cluster:
            raise ConfigurationError(
                f'{session.database.label} is a Galera cluster, where each node grants its own locks: set lock="lease"'
            )
        # NULL is an error, not a grant.
        return bool(session.run("SELECT GET_LOCK(%s, 0)", [name]).fetchone()[0] == 1)

    def unlock_named(self, session: OwnSession, name: str) -> None:
        session.run("DO RELEASE_LOCK(%s)", [name])

    def ignores_lock_case(self, session: OwnSession) -> bool:
        return "MariaDB" not in session.raw.get_server_info()

    def delete_ids(self, table: str, key: str, count: int) -> str:
        # For IN, a small table is scanned in spite of the hint, and the scan waits for each row that it passes.
        ids = f"(SELECT ? AS id{' UNION ALL SELECT ?' * (count - 1)}) ids"
        return f"DELETE {table} FROM {ids} STRAIGHT_JOIN {table} {self.by_key} ON {table}.{key} = ids.id"

    def after(self, columns: tuple[Column, Column], values: tuple[Any, Any]) -> sa.ColumnElement[bool]:
        return sa.or_(columns[0] > values[0], sa.and_(columns[0] == values[0], columns[1] > values[1]))

    def before_place(self, place: tuple[int, int, int]) -> tuple[str, Sequence[int]]:
        priority, due_at, event_id = place
        before = "(priority < ? OR priority = ? AND (due_at < ? OR due_at = ? AND id < ?))"
        return before, (priority, priority, due_at, due_at, event_id)

    def join(self, session: Session, table: sa.Table) -> None:
        # A temporary table hides the real one even from a name that has its schema.
        quote = session.connection.dialect.identifier_preparer.quote
        name = ".".join(quote(part) for part in (session.schema, table.name) if part)
        if session.connection.exec_driver_sql(f"SHOW CREATE TABLE {name}", ()).one()[1].startswith("CREATE TEMPORARY"):
            raise ConfigurationError(f"on connection=, a temporary table hides the store's {table.name}: drop it")

    @contextmanager
    def past_snapshot(self, session: Session) -> Iterator[None]:
        connection = session.connection
        checks = getattr(connection.dialect, "is_mariadb", False) and session.execute(sa.text(_CHECKS_SNAPSHOT)).first()
        try:
            if checks:
                session.execute(sa.text(_CHECK_SNAPSHOT.format("OFF")))
            yield
        finally:
            if checks and not connection.invalidated:
                session.execute(sa.text(_CHECK_SNAPSHOT.format("ON")))

    def replicate_lock(self, session: Session, number: sa.Column[int], where: sa.ColumnElement[bool]) -> None:
        # Galera's nodes exchange only changed rows. Of two transactions that change one, the later fails to commit.
        for step in (1, -1) if self.is_cluster else ():
            session.execute(sa.update(number.table).where(where).values({number: number + step}))

    def hold_row(self, session: Session, table: sa.Table, where: sa.ColumnElement[bool]) -> bool:
        if not self.is_cluster:
            return super().hold_row(session, table, where)
        if session.lent:
            _catch_up(session)
        held = session.execute(sa.select(table.c.id).where(where).with_for_update()).first() is not None
        if held:
            self.replicate_lock(session, table.c.attempt, where)
        return held

    def earliest_due(self, session: Session, tables: Tables, known: Collection[str], now: int) -> Mapping[str, int]:
        # Here a correlated subquery reads all of a hook's events; only a constant name gets a seek.
        hooks = tables.hooks
        paused = set(session.execute(sa.select(hooks.c.name).where(hooks.c.paused != 0)).scalars())
        due = {}
        for names in chunks([name for name in known if name not in paused], 100):
            statement = _first_due_times(session.database.table_sql(tables.events), tuple(names))
            due.update({names[n]: at for n, at in session.execute(statement) if at is not None and at <= now})
        return due


def _catch_up(session: Session) -> None:
    """A caller's node may not have our rows yet, and wsrep_sync_wait has no effect inside a transaction."""

    def last_applied(on: Session) -> int:
        return int(on.execute(_LAST_APPLIED).one()[1])

    def ask_our_node() -> int:
        with session.database.session() as own:
            return last_applied(own)

    wanted, give_up_at = session.run_blocking(ask_our_node), time.monotonic() + _CATCH_UP_SECONDS
    while last_applied(session) < wanted:
        if time.monotonic() > give_up_at:
            raise StoreUnavailable(f"connection= leads to a node that is over {_CATCH_UP_SECONDS} s behind its cluster")
        session.run_blocking(lambda: time.sleep(0.005))


def _with_tls_if_asked(raw: Any, mode: str | None) -> Any:
    """mysqlclient, when built on MariaDB's library, goes on unencrypted."""
    if mode in (None, "DISABLED", "PREFERRED"):
        return raw
    with closing(raw.cursor()) as cursor:
        cursor.execute("SHOW SESSION STATUS LIKE 'Ssl_cipher'")
        if cursor.fetchone()[1]:
            return raw
    raw.close()
    raise ConfigurationError(NO_TLS)


@lru_cache(maxsize=256)
def _first_due_times(events: str, names: tuple[str, ...]) -> sa.TextClause:
    events = events.replace("%%", "%").replace(":", r"\:")  # text() does its own escaping.
    seeks = (
        f"SELECT {n}, MIN(due_at) FROM {events} WHERE hook = X'{name.encode().hex()}'" for n, name in enumerate(names)
    )
    return sa.text(" UNION ALL ".join(seeks))


def _name(key: bytes) -> str:
    return "hookcron_" + key.hex()[:48]
