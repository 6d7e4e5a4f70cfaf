"""SQLite: one writer at a time, so a transaction needs no row locks."""

import sqlite3
import time
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.sqlite import insert

from scheduler.store.connection.session import OwnSession, Session
from scheduler.store.dialects.base import Dialect, replacements
from scheduler.store.dialects.sqlite_connection import Connection, is_busy

_REFUSALS = (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_TOOBIG, sqlite3.SQLITE_NOTADB)


def _now() -> int:
    return time.time_ns() // 1000


class SQLite(Dialect):
    is_server = False
    names = ("sqlite",)
    begin = "BEGIN IMMEDIATE"
    probe_seconds = 0.05
    placeholder = "?"
    now_sql = "hookcron_now()"
    database_name_sql = "SELECT file FROM pragma_database_list WHERE name = 'main'"

    def engine_options(self, url: sa.URL) -> dict[str, Any]:
        return {"connect_args": {"factory": Connection, "check_same_thread": False}}

    def prepare(self, raw: Any) -> None:
        raw.create_function("hookcron_now", 0, _now)
        raw.execute("PRAGMA synchronous = FULL")
        # A run changes about ten pages, and its commit writes each of them whole. This applies only to a new file.
        raw.execute("PRAGMA page_size = 1024")
        raw.execute("PRAGMA journal_mode = WAL").fetchall()
        raw.open_locks()

    def dedicate(self, session: OwnSession) -> None:
        pass

    def descriptor(self, raw: Any) -> None:
        return None

    def is_contention(self, error: BaseException | None) -> bool:
        return is_busy(error)

    def is_deadlock(self, error: BaseException | None) -> bool:
        return False

    def is_refusal(self, error: BaseException | None) -> bool:
        return isinstance(error, sqlite3.IntegrityError) or getattr(error, "sqlite_errorcode", 0) in _REFUSALS

    def _upsert(self, table: sa.Table, unique: Sequence[str], replace: Sequence[str]) -> sa.Insert:
        statement = insert(table)
        partial = next((index.dialect_options["sqlite"]["where"] for index in table.indexes if index.unique), None)
        if not replace:
            return statement.on_conflict_do_nothing(unique, partial)
        return statement.on_conflict_do_update(unique, partial, replacements(table, statement.excluded, replace))

    def now(self, session: Session) -> int:
        return _now()

    def join(self, session: Session, table: sa.Table) -> None:
        # There are no row locks, and only a write takes the file's lock, even one that changes nothing.
        session.execute(table.delete().where(sa.false()))

    def hold_row(self, session: Session, table: sa.Table, where: sa.ColumnElement[bool]) -> bool:
        return session.execute(table.update().where(where).values(pid=table.c.pid)).rowcount == 1
