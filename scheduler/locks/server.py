"""A database server's own lock (GET_LOCK, or an advisory lock), which lasts as long as its connection.

A process holds all of its locks on one connection.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from scheduler.domain.names import check_plain_lock_name
from scheduler.errors import InvalidInput, LockUnavailable, StoreUnavailable
from scheduler.locks.base import HeldLock, Lock, answer_in_time
from scheduler.store.connection.database import Database
from scheduler.store.connection.session import OwnSession
from scheduler.store.connection.shared import SharedConnection
from scheduler.store.dialects.base import lock_key
from scheduler.system.forks import PerProcess


class ServerLock(Lock):
    def __init__(self, database: Database, scope: str, of_store: bool, timeout: float) -> None:
        """``scope`` is the table prefix of a store in this database if ``of_store``, and otherwise a namespace."""
        self.database = database
        self._scope = scope
        self.of_store = of_store
        self._timeout = timeout
        self._place: tuple[str, ...] | None = None
        self._connections = PerProcess(lambda: SharedConnection(database, timeout))

    def connection(self) -> SharedConnection:
        return self._connections.get()

    def on_another_connection(self) -> "ServerLock":
        return type(self)(self.database, self._scope, self.of_store, self._timeout)

    def acquire(self, name: str, ttl: float) -> HeldLock | None:
        if self.of_store:
            return self._take(name)

        def give_back(held: HeldLock | None) -> None:
            if held is not None:
                held.release()

        return answer_in_time(self.database.label, lambda: self._take_elsewhere(name), give_back).result()

    def _take_elsewhere(self, name: str) -> HeldLock | None:
        try:
            self.connection().drop_if_lost()
            return self._take(name)
        except StoreUnavailable as error:
            raise LockUnavailable(f"the lock's database failed: {error}") from error

    def _take(self, name: str) -> HeldLock | None:
        connection = self.connection()
        with connection as session:
            key = self._key(session, name)
            # The server would grant a lock again to the connection that has it.
            if key in session.locks or (unlock := self._try_lock(session, name, key)) is None:
                return None
            session.locks.add(key)
            connection.keep()
            return HeldOnServer(connection, session, key, unlock)

    def _try_lock(self, session: OwnSession, name: str, key: bytes) -> Callable[[], None] | None:
        """Returns what frees the lock, if the server granted it."""
        dialect = self.database.dialect
        return partial(dialect.unlock, session, key) if dialect.try_lock(session, key) else None

    def _key(self, session: OwnSession, name: str) -> bytes:
        if self._place is None:
            if self.of_store:
                self._place = self.database.dialect.place(session, f"{self._scope}schema")
            else:
                self._place = (self.database.name(session),)
        return lock_key(*self._place, self._scope, name)


class HeldOnServer(HeldLock):
    def __init__(
        self, connection: SharedConnection, session: OwnSession, key: bytes, unlock: Callable[[], None]
    ) -> None:
        self.session = session
        self._unlock = unlock
        self._connection = connection
        self._key = key
        self._released = False

    def renew(self) -> bool:
        # The lock is ours for exactly as long as the connection answers.
        with suppress(StoreUnavailable), self._connection.mutex, self.session:
            self.session.run("SELECT 1").fetchall()
        return not (self.session.closed or self._released)

    def release(self) -> None:
        with self._connection.mutex:
            if self._released:
                return
            self._released = True
            try:
                with self.session:
                    self._unlock()
            except StoreUnavailable:
                self.session.close(broken=True)  # Or the lock would last for as long as other locks keep it open.
            self.session.locks.discard(self._key)
            self._connection.let_go()


class PlainServerLock(ServerLock):
    """``lock_names="plain"``: GET_LOCK under the bare name, which a program in any language can take too."""

    _ignores_case: bool | None = None

    def is_needed_for(self, name: str, held: str) -> bool:
        """Whether a run that has the lock ``held`` must take this one for its event's lock name."""
        try:
            check_plain_lock_name(name)
        except InvalidInput:
            return False  # Stored by an import or under the other setting. Only the store keeps its runs apart.
        return self._folded(name) != self._folded(held)

    def _key(self, session: OwnSession, name: str) -> bytes:
        if self._ignores_case is None:
            self._ignores_case = self.database.dialect.ignores_lock_case(session)
        # Names that are one lock to the server must be one in this process's own list too.
        return self._folded(name).encode()

    def _try_lock(self, session: OwnSession, name: str, key: bytes) -> Callable[[], None] | None:
        dialect = self.database.dialect
        return partial(dialect.unlock_named, session, name) if dialect.try_named_lock(session, name) else None

    def _folded(self, name: str) -> str:
        return name.lower() if self._ignores_case else name
