"""The locks that the HTTP endpoint grants. They are no leases: nothing sweeps them, they just expire.

Each statement stands alone, so a server process that freezes leaves no row locked.
"""

import secrets
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import sqlalchemy as sa

from scheduler.errors import StoreUnavailable
from scheduler.store.base import StoreBase
from scheduler.store.connection.session import Contended, OwnSession

T = TypeVar("T")

_TRIES = 20
_CLEARED_AT_ONCE = 100


class Grant(NamedTuple):
    owner: str
    host: str
    expires_at: int


class EndpointLocks:
    """Each call returns whether it did what was asked, and the grant that it made or found in force."""

    def __init__(self, store: StoreBase) -> None:
        self._store = store
        self._table = store.tables.endpoint_locks
        self._now = sa.literal_column(store.dialect.now_sql, sa.BigInteger)
        self._expired = self._table.c.expires_at <= self._now

    def acquire(self, name: str, host: str, length: int) -> tuple[bool, Grant | None]:
        owner = secrets.token_hex(16)
        insert = self._store.dialect.upsert(self._table, ("name",))
        insert = insert.values(name=name, owner=owner, host=host[:255], expires_at=self._now + length)

        def attempt(session: OwnSession) -> tuple[bool, Grant | None] | None:
            grant = self._read(session, name, owner)
            if grant is None:
                self._clear_expired(session, name)
                session.execute(insert)  # The primary key picks the one winner.
                grant = self._read(session, name, owner)
            return None if grant is None else (grant.owner == owner, grant)

        return self._retry(attempt)

    def renew(self, name: str, owner: str, length: int) -> tuple[bool, Grant | None]:
        return self._change(name, owner, self._table.update().values(expires_at=self._now + length))

    def release(self, name: str, owner: str) -> tuple[bool, Grant | None]:
        return self._change(name, owner, self._table.delete())

    def _change(self, name: str, owner: str, change: sa.Update | sa.Delete) -> tuple[bool, Grant | None]:
        locks = self._table

        def attempt(session: OwnSession) -> tuple[bool, Grant | None] | None:
            # Compared here first: the caller's text may hold what a database refuses, or compares loosely.
            grant = self._read(session, name)
            if grant is None or not secrets.compare_digest(grant.owner.encode(), owner.encode()):
                return False, grant
            if not session.execute(change.where(locks.c.name == name, locks.c.owner == owner, ~self._expired)).rowcount:
                return None
            return True, self._read(session, name, owner) if isinstance(change, sa.Update) else None

        return self._retry(attempt)

    def _read(self, session: OwnSession, name: str, owner: str = "") -> Grant | None:
        """The grant in force or, however short it was, the one just made to ``owner``."""
        locks = self._table
        query = sa.select(locks.c.owner, locks.c.host, locks.c.expires_at)
        row = session.execute(query.where(locks.c.name == name, ~self._expired | (locks.c.owner == owner))).first()
        return None if row is None else Grant(*row)

    def _clear_expired(self, session: OwnSession, name: str) -> None:
        """Whoever adds a row clears a batch of dead ones, this name's first, so they cannot pile up."""
        locks = self._table
        query = sa.select(locks.c.name).where(self._expired).order_by((locks.c.name == name).desc())
        if names := session.execute(query.limit(_CLEARED_AT_ONCE)).scalars().all():
            session.execute(locks.delete().where(locks.c.name.in_(names), self._expired))

    def _retry(self, attempt: Callable[[OwnSession], T | None]) -> T:
        """An attempt gives None if the row changed between its statements."""
        for _ in range(_TRIES):
            try:
                with self._store.session() as session:
                    if (result := attempt(session)) is not None:
                        return result
            except Contended as error:
                if not self._store.dialect.is_deadlock(getattr(error.__cause__, "orig", None)):
                    raise
        raise StoreUnavailable(f"a lock changed hands {_TRIES} times during one request")
