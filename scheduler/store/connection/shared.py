"""One dedicated connection that the threads of a process take turns on."""

import os
import threading
import time
from contextlib import suppress
from types import TracebackType

from scheduler.errors import StoreUnavailable
from scheduler.store.connection.database import Database
from scheduler.store.connection.session import Contended, OwnSession


class SharedConnection:
    """``with`` gives its session, opened anew if it was lost. It stays open for as long as anybody ``keep``s it."""

    def __init__(self, database: Database, timeout: float) -> None:
        self.mutex = threading.RLock()
        self._database = database
        self._timeout = timeout
        self._pid = os.getpid()
        self._session: OwnSession | None = None
        self._in_use: list[tuple[OwnSession, float]] = []  # With when each use began.
        self._keepers = 0

    def __enter__(self) -> OwnSession:
        if os.getpid() != self._pid:
            raise StoreUnavailable("a forked child has no share in its parent's guard")
        self.mutex.acquire()
        try:
            if self._session is None or self._session.closed:
                self._session = self._database.dedicated(self._timeout)
            self._in_use.append((self._session.__enter__(), time.monotonic()))
        except BaseException:
            self.mutex.release()
            raise
        return self._session

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        session, began = self._in_use.pop()
        try:
            session.__exit__(kind, error, traceback)
        except Contended:
            session.held_up_at = max(session.held_up_at, began)
            raise
        finally:
            self._close_if_unused()
            self.mutex.release()

    def keep(self) -> None:
        with self.mutex:
            self._keepers += 1

    def let_go(self) -> None:
        with self.mutex:
            self._keepers -= 1
            self._close_if_unused()

    def drop_if_lost(self) -> None:
        """For a connection that has been idle, and that the server may have closed meanwhile."""
        if self._database.dialect.is_server and self._session is not None and not self._session.closed:
            with suppress(StoreUnavailable), self as session:
                session.run("SELECT 1").fetchall()

    def _close_if_unused(self) -> None:
        if not (self._keepers or self._in_use or self._session is None):
            self._session.close()
