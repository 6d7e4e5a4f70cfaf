"""A SQLite connection whose every write holds the writers' mutex, and which does its own waiting.

SQLite's busy timeout is not used. It would wait with the mutex held, block gevent, and sleep ever longer, so
that a busy writer starves the others.
"""

import os
import re
import sqlite3
import time
from collections.abc import Callable
from typing import Any, Self

from scheduler.store.dialects.sqlite_locks import SQLiteLocks
from scheduler.system.platforms import own_like, user_id

_BUSY_SECONDS = 30
_POLL_SECONDS = 0.001
_STARVING_SECONDS = 0.01  # After this long a wait, new writers are asked to hold back.
_NO_WRITE = re.compile(r"\s*(SELECT|PRAGMA|EXPLAIN|COMMIT|ROLLBACK)\b", re.IGNORECASE)
_NO_LOCKS = SQLiteLocks()


def is_busy(error: BaseException | None) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


class Cursor(sqlite3.Cursor):
    connection: "Connection"

    def execute(self, sql: str, parameters: Any = (), /) -> Self:
        connection = self.connection
        if connection.is_writing and sql != "COMMIT":  # Nothing can be in its way, and every run pays for it.
            try:
                return super().execute(sql, parameters)
            finally:
                if not connection.in_transaction:
                    connection.end_write()
        connection.perform(super().execute, sql, parameters)
        return self

    def executemany(self, sql: str, parameters: Any, /) -> Self:
        self.connection.perform(super().executemany, sql, parameters)
        return self


class Connection(sqlite3.Connection):
    _locks = _NO_LOCKS
    is_writing = False

    def __init__(self, database: str, *args: Any, **options: Any) -> None:
        self._path = database
        is_new = not os.path.exists(database)
        super().__init__(database, *args, **{**options, "timeout": 0})
        if is_new and user_id() == 0:  # As when root runs `hookcron migrate` before the site has started.
            own_like(database, os.path.dirname(database))

    def open_locks(self) -> None:
        """Once the file is in WAL mode."""
        self.execute("PRAGMA schema_version").fetchall()
        for suffix in ("-wal", "-shm"):  # SQLite gives them the store's permissions, but its group only as root.
            own_like(self._path + suffix, self._path)
        self._locks = SQLiteLocks()
        try:
            self._locks.open(self._path)
        except OSError as error:
            raise sqlite3.OperationalError(f"cannot lock its files: {error}") from error

    def cursor(self, factory: Any = Cursor) -> Any:
        return super().cursor(factory)

    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        return self.cursor().execute(sql, parameters)

    def commit(self) -> None:
        if self.in_transaction:
            self.execute("COMMIT")

    def rollback(self) -> None:
        if self.in_transaction:
            self.execute("ROLLBACK")

    def close(self) -> None:
        locks, self._locks = self._locks, _NO_LOCKS
        locks.before_close()
        try:
            super().close()
        finally:
            locks.after_close()

    def perform(self, call: Callable[[str, Any], object], sql: str, parameters: Any) -> None:
        """A write outside a transaction gets one of its own, so it cannot have a RETURNING clause."""
        try:
            if self.in_transaction or _NO_WRITE.match(sql):
                if not _succeeds(call, sql, parameters):
                    self._wait(lambda: _succeeds(call, sql, parameters))
            elif sql.startswith("BEGIN"):
                self._begin()
            else:
                try:
                    self._begin()
                    call(sql, parameters)
                    self.commit()
                finally:
                    self.rollback()
        finally:
            if not self.in_transaction:  # After a commit, its checkpoint is over too.
                self.end_write()

    def end_write(self) -> None:
        self.is_writing = False
        self._locks.end_write()

    def _begin(self) -> None:
        if self._locks.others_wait():
            time.sleep(2 * _POLL_SECONDS)  # No longer, since the one who waits may be frozen.
        if not self._try_begin():
            self._wait(self._try_begin)

    def _try_begin(self) -> bool:
        if not self._locks.try_mutex():
            return False
        # A deferred transaction that turns to writing would fail if another had written meanwhile.
        if _succeeds(sqlite3.Cursor(self).execute, "BEGIN IMMEDIATE", ()) and self._locks.try_keeping_write_lock():
            self.is_writing = True
            return True
        # A writer that knows nothing of the mutex is at work, such as a caller's own connection.
        super().rollback()
        self._locks.end_write()
        return False

    def _wait(self, attempt: Callable[[], bool]) -> None:
        """Polls, since a blocking lock has no time limit."""
        start = time.monotonic()
        try:
            while (waited := time.monotonic() - start) < _BUSY_SECONDS:
                if waited > _STARVING_SECONDS:
                    self._locks.set_waiting(True)
                time.sleep(_POLL_SECONDS if waited < 1 else 5 * _POLL_SECONDS)
                if attempt():
                    return
        finally:
            self._locks.set_waiting(False)
        error = sqlite3.OperationalError("database is locked")
        error.sqlite_errorcode = sqlite3.SQLITE_BUSY
        raise error


def _succeeds(call: Callable[[str, Any], object], sql: str, parameters: Any) -> bool:
    try:
        call(sql, parameters)
    except sqlite3.OperationalError as error:
        if not is_busy(error):
            raise
        return False
    return True
