"""A database server's own lock (GET_LOCK, or an advisory lock), which lasts as long as its connection."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from scheduler.errors import LockUnavailable, StoreUnavailable
from scheduler.locks.base import HeldLock, Lock
from scheduler.locks.call_timeout import PATIENCE_SECONDS, answer_in_time
from scheduler.store.connection.database import Database
from scheduler.store.connection.session import OwnSession
from scheduler.store.dialects.base import lock_key


class ServerLock(Lock):
    def __init__(self, database: Database, scope: str, of_store: bool) -> None:
        """``scope`` is the table prefix of a store in this database if ``of_store``, and otherwise a namespace."""
        self.database = database
        self._scope = scope
        self._of_store = of_store
        self._place: tuple[str, ...] | None = None

    def key(self, session: OwnSession, name: str) -> bytes:
        if self._place is None:
            if self._of_store:
                self._place = self.database.dialect.place(session, f"{self._scope}schema")
            else:
                self._place = (self.database.name(session),)
        return lock_key(*self._place, self._scope, name)

    def acquire(self, name: str, ttl: float) -> HeldLock | None:
        """On a connection of the lock's own."""

        def give_back(held: HeldLock | None) -> None:
            if held is not None:
                held.release()

        return answer_in_time(self.database.label, lambda: self._connect_and_take(name), give_back).result()

    def _connect_and_take(self, name: str) -> HeldLock | None:
        with _as_lock_failure():
            session, held = self.database.dedicated(PATIENCE_SECONDS), None
            try:
                held = self._take(session, name, owns_session=True)
            finally:
                if held is None:
                    session.close()
        return held

    def acquire_on(self, session: OwnSession, name: str) -> HeldLock | None:
        """On the connection that also carries the claims, so that a committed claim proves the lock."""
        return self._take(session, name, owns_session=False)

    def _take(self, session: OwnSession, name: str, *, owns_session: bool) -> HeldLock | None:
        with session.use():
            key = self.key(session, name)
            return _HeldOnServer(session, key, owns_session) if self.database.dialect.try_lock(session, key) else None


class _HeldOnServer(HeldLock):
    def __init__(self, session: OwnSession, key: bytes, owns_session: bool) -> None:
        self._session = session
        self._key = key
        self._owns_session = owns_session

    def renew(self) -> bool:
        # The lock is ours for exactly as long as the connection answers.
        with suppress(StoreUnavailable), self._session.use():
            self._session.run("SELECT 1").fetchall()
        return not self._session.closed

    def release(self) -> None:
        # Closing alone would free it a moment too late for a pass that follows at once.
        with suppress(StoreUnavailable), self._session.use():
            self._session.database.dialect.unlock(self._session, self._key)
        if self._owns_session:
            self._session.close()


@contextmanager
def _as_lock_failure() -> Iterator[None]:
    try:
        yield
    except StoreUnavailable as error:
        raise LockUnavailable(f"the lock's database failed: {error}") from error
