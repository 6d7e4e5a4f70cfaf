"""The lease: a row that keeps a slot for its holder even if its connection drops. Its times are the database's."""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from scheduler.store.base import StoreBase
from scheduler.store.connection.session import OwnSession, Session
from scheduler.store.held_names import HeldNames
from scheduler.store.raw_sql import RawSQL, placeholders
from scheduler.store.runs import Abandoned, Runs


class LeaseKey(NamedTuple):
    """A slot of a lock name, and the token of one holder of it."""

    name: str
    slot: int
    token: str


class Terms(NamedTuple):
    """A holder's settings, for whoever takes its lease over. An earlier release leaves them out."""

    lock_kind: str | None = None
    grace: int | None = None


_UNSTATED = Terms()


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
    lock_kind: str | None
    grace: int | None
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
    def __init__(self, store: StoreBase, sql: RawSQL, runs: Runs, names: HeldNames) -> None:
        self._store = store
        self._sql = sql
        self._runs = runs
        self._names = names
        self._table = leases = store.tables.leases
        self._now = sa.literal_column(store.dialect.now_sql, sa.BigInteger)
        self._select = sa.select(*(leases.c[name] for name in Lease._fields[:-1]), self._now)

    def read(self, session: Session, name: str | None = None) -> list[Lease]:
        query = self._select if name is None else self._select.where(self._table.c.name == name)
        return sorted(Lease(*row) for row in session.execute(query))

    # For the holder. To take or renew is one statement, so a process that freezes meanwhile leaves no row locked.

    def take(
        self, session: OwnSession, keys: Sequence[LeaseKey], host: str, pid: int, length: int, terms: Terms = _UNSTATED
    ) -> dict[str, bool]:
        """Returns as ``renew`` does. Only a free slot can be taken; an expired lease must be evicted first."""
        columns = "name, slot, token, host, pid, lock_kind, grace, acquired_at, heartbeat_at, expires_at"
        rows = placeholders(keys, "(?, ?, ?, ?, ?, ?, ?, {now}, {now}, {now} + ?)")
        values = [value for key in keys for value in (*key, host, pid, *terms, length)]
        self._sql.run(
            session, f"INSERT INTO {{leases}} ({columns}) VALUES {rows} {self._store.dialect.keep_lease}", values
        )
        return self._wanted(session, keys)

    def renew(self, session: OwnSession, keys: Sequence[LeaseKey], length: int) -> dict[str, bool]:
        """For the token of each lease that stands, whether somebody waits for it.

        It goes by token alone: an expired lease that nobody took is still its holder's.
        """
        where, values = _among(keys)
        update = "UPDATE {leases} SET heartbeat_at = {now}, expires_at = {now} + ?, suspected_at = NULL"
        self._sql.run(session, f"{update} WHERE {where}", [length, *values])
        return self._wanted(session, keys)

    def release(self, session: OwnSession, keys: Sequence[LeaseKey]) -> list[Abandoned]:
        with session.transaction():
            where = "name = ? AND slot = ? AND token = ?"
            tokens = [key.token for key in keys if self._sql.delete(session, "leases", where, key)]
            return self._clear(session, tokens, "The holder lost the store and could not record this run.")

    def note_stopping(self, session: OwnSession, lease: Lease, reason: str) -> None:
        """If the holder dies with runs open, ``evict`` records them with this reason."""
        session.execute(self._table.update().where(self._is(lease)).values(stopping=reason))

    def await_claims(self, session: Session, key: LeaseKey) -> None:
        """Returns once no claim under this lease is on its way to a commit: each holds the lease's row."""
        session.execute(sa.select(self._table.c.slot).where(self._is(key)).with_for_update()).all()
        if self._store.dialect.is_cluster:  # A claim that another node has yet to commit fails on this change.
            session.execute(self._table.update().where(self._is(key)).values(expires_at=self._table.c.expires_at + 1))

    def _wanted(self, session: OwnSession, keys: Sequence[LeaseKey]) -> dict[str, bool]:
        where, values = _among(keys)
        rows = self._sql.run(session, f"SELECT token, wanted FROM {{leases}} WHERE {where}", values).fetchall()
        return {token: bool(wanted) for token, wanted in rows}

    # For everybody else

    def suspect(self, session: OwnSession, lease: Lease) -> None:
        """The first step of a takeover."""
        with session.transaction():
            locked = self._lock(session, lease)
            if locked is not None and locked.expired and locked.suspected_at is None:
                session.execute(self._table.update().where(self._is(lease)).values(suspected_at=self._now))

    def evict(self, session: OwnSession, lease: Lease, grace: int, *, dead: bool = False) -> list[Abandoned] | None:
        """The second step, or the only one if the holder is ``dead``.

        None if the holder has renewed the lease since, or somebody else is at it.
        """
        with session.transaction():
            locked = self._lock(session, lease)
            if locked is None or not (dead or (locked.expired and not locked.grace_left(grace))):
                return None
            fate = "died" if dead else "fell silent and lost its lock"
            stopping = session.execute(sa.select(self._table.c.stopping).where(self._is(lease))).scalar()
            error = f"The holder {lease.holder} {fate}. {stopping or ''}".rstrip()
            abandoned = self._clear(session, [lease.token], error)
            session.execute(self._table.delete().where(self._is(lease)))
            return abandoned

    def want(self, session: OwnSession, lease: Lease) -> None:
        """Asks a holder that is draining a backlog to give way."""
        if self._wanted(session, [LeaseKey(*lease[:3])]).get(lease.token, True):
            return
        with session.transaction():
            if self._lock(session, lease) is not None:
                session.execute(self._table.update().where(self._is(lease)).values(wanted=1))

    def _clear(self, session: OwnSession, tokens: Sequence[str], error: str) -> list[Abandoned]:
        """Ends the runs and frees the names that were held under these leases."""
        if not tokens:
            return []
        self._names.remove_all_of(session, tokens)
        return self._runs.abandon(session, tokens, error)

    def _lock(self, session: Session, lease: Lease) -> Lease | None:
        # It never waits for the row, so the time that it reads is not stale.
        row = session.execute(self._select.where(self._is(lease)).with_for_update(skip_locked=True)).first()
        return None if row is None else Lease(*row)

    def _is(self, key: LeaseKey | Lease) -> sa.ColumnElement[bool]:
        leases = self._table
        return (leases.c.name == key.name) & (leases.c.slot == key.slot) & (leases.c.token == key.token)


def _among(keys: Sequence[LeaseKey]) -> tuple[str, list[str]]:
    """The condition for these leases, and its values. The names let the primary key serve."""
    names, tokens = sorted({key.name for key in keys}), [key.token for key in keys]
    return f"name IN ({placeholders(names)}) AND token IN ({placeholders(tokens)})", names + tokens
