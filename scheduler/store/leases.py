"""The lease: the witness that outlasts a dropped connection. Its times are always the database's."""

from typing import NamedTuple

import sqlalchemy as sa

from scheduler.store.base import StoreBase
from scheduler.store.connection.session import OwnSession, Session
from scheduler.store.runs import Abandoned, Runs


class Lease(NamedTuple):
    name: str
    slot: int
    token: str
    host: str
    pid: int
    acquired_at: int
    heartbeat_at: int
    expires_at: int
    suspected_at: int | None
    read_at: int

    @property
    def expired(self) -> bool:
        return self.expires_at <= self.read_at

    @property
    def holder(self) -> str:
        return f"{self.host} (pid {self.pid})"

    def grace_left(self, grace: int) -> int:
        return grace if self.suspected_at is None else max(0, self.suspected_at + grace - self.read_at)


class Leases:
    def __init__(self, store: StoreBase, runs: Runs) -> None:
        self._store = store
        self._runs = runs
        self._table = leases = store.tables.leases
        self._now = sa.literal_column(store.dialect.now_sql, sa.BigInteger)
        self._select = sa.select(*(leases.c[name] for name in Lease._fields[:-1]), self._now)

    def read(self, session: Session, name: str | None = None) -> list[Lease]:
        query = self._select if name is None else self._select.where(self._table.c.name == name)
        return sorted(Lease(*row) for row in session.execute(query))

    def take(self, session: Session, name: str, slot: int, token: str, host: str, pid: int, length: int) -> bool:
        """Only a free slot can be taken; an expired lease must be evicted first."""
        row = {"name": name, "slot": slot, "token": token, "host": host, "pid": pid}
        times = {"acquired_at": self._now, "heartbeat_at": self._now, "expires_at": self._now + length}
        session.execute(self._store.dialect.upsert(self._table, ("name", "slot")).values(**row, **times))
        query = sa.select(self._table.c.slot).where(self._owned(name, slot, token))
        return session.execute(query).first() is not None

    def renew(self, session: Session, name: str, slot: int, token: str, length: int) -> bool:
        """By token alone: an expired lease that nobody took is still its holder's."""
        renewal = {"heartbeat_at": self._now, "expires_at": self._now + length, "suspected_at": None}
        return session.execute(self._table.update().where(self._owned(name, slot, token)).values(renewal)).rowcount == 1

    def release(self, session: OwnSession, name: str, slot: int, token: str) -> list[Abandoned]:
        with session.transaction():
            if session.execute(self._table.delete().where(self._owned(name, slot, token))).rowcount == 0:
                return []
            return self._runs.abandon(session, token, "The holder lost the store and could not record this run.")

    def await_claims(self, session: Session, name: str, slot: int, token: str) -> None:
        """Returns once no claim under this lease is on its way to a commit: each holds the lease's row."""
        session.execute(sa.select(self._table.c.slot).where(self._owned(name, slot, token)).with_for_update()).all()

    def suspect(self, session: OwnSession, lease: Lease) -> None:
        """The first step of a takeover."""
        with session.transaction():
            locked = self._lock(session, lease)
            if locked is not None and locked.expired and locked.suspected_at is None:
                session.execute(self._table.update().where(self._owned(*lease[:3])).values(suspected_at=self._now))

    def evict(self, session: OwnSession, lease: Lease, grace: int) -> list[Abandoned] | None:
        """The second step. None if the holder has spoken since, or somebody else is at it."""
        with session.transaction():
            locked = self._lock(session, lease)
            if locked is None or not locked.expired or locked.grace_left(grace):
                return None
            error = f"The holder {lease.holder} fell silent and lost its lock."
            abandoned = self._runs.abandon(session, lease.token, error)
            session.execute(self._table.delete().where(self._owned(*lease[:3])))
            return abandoned

    def want(self, session: OwnSession, lease: Lease) -> None:
        """Asks a holder that is draining a backlog to give way."""
        if self.is_wanted(session, *lease[:3]):
            return
        with session.transaction():
            if self._lock(session, lease) is not None:
                session.execute(self._table.update().where(self._owned(*lease[:3])).values(wanted=1))

    def is_wanted(self, session: Session, name: str, slot: int, token: str) -> bool:
        return bool(session.execute(sa.select(self._table.c.wanted).where(self._owned(name, slot, token))).scalar())

    def _lock(self, session: Session, lease: Lease) -> Lease | None:
        # It never waits for the row, so the time that it reads is not stale.
        row = session.execute(self._select.where(self._owned(*lease[:3])).with_for_update(skip_locked=True)).first()
        return None if row is None else Lease(*row)

    def _owned(self, name: str, slot: int, token: str) -> sa.ColumnElement[bool]:
        leases = self._table
        return (leases.c.name == name) & (leases.c.slot == slot) & (leases.c.token == token)
