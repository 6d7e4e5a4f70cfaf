"""Single numbers that all hosts share, such as when a ``once_per`` function may next run."""

import sqlalchemy as sa

from scheduler.store.base import StoreBase
from scheduler.store.connection.session import Session

# The kind under which the hooks of lines that have left their crontab are noted, each with the time.
REMOVED_HOOKS = "removed_hook"
# Likewise each kind of lock that a trigger uses, with the time of its last pass.
LOCK_KINDS = "lock_kind"
# Likewise each hook whose failures have all been dismissed, with the id of its last run at that time.
ALL_DISMISSED = "all dismissed"
# Under the name "last", when somebody last started a pass by hand.
MANUAL_PASS = "manual pass"


class SharedValues:
    def __init__(self, store: StoreBase) -> None:
        self._store = store
        self._table = store.tables.marks

    def read(self, session: Session, kind: str) -> dict[str, int]:
        table = self._table
        return {row.name: row.value for row in session.execute(sa.select(table).where(table.c.kind == kind))}

    def remove(self, session: Session, kind: str, name: str) -> None:
        table = self._table
        session.execute(table.delete().where(table.c.kind == kind, table.c.name == name))

    def lock(self, session: Session, kind: str, name: str) -> int:
        """The value, 0 at first, held until the transaction ends."""
        table = self._table
        session.execute(self._store.dialect.upsert(table, ("kind", "name")), {"kind": kind, "name": name, "value": 0})
        this = (table.c.kind == kind) & (table.c.name == name)
        self._store.dialect.replicate_lock(session, table.c.value, this)
        return int(session.execute(sa.select(table.c.value).where(this).with_for_update()).scalar_one())

    def set(self, session: Session, kind: str, name: str, value: int) -> None:
        upsert = self._store.dialect.upsert(self._table, ("kind", "name"), ("value",))
        session.execute(upsert, {"kind": kind, "name": name, "value": value})

    def set_unless_held(self, session: Session, kind: str, name: str, value: int) -> None:
        """It never waits for a process that is setting the value too."""
        table = self._table
        this = sa.select(table.c.value).where(table.c.kind == kind, table.c.name == name)
        if session.execute(this.with_for_update(skip_locked=True)).first() or not session.execute(this).first():
            self.set(session, kind, name, value)

    def forget(self, session: Session, kind: str, below: int, *, names_below: str | None = None) -> None:
        """``names_below`` spares it reading all of a large kind."""
        table = self._table
        old = sa.select(table.c.name).where(table.c.kind == kind, table.c.value < below)
        old = old if names_below is None else old.where(table.c.name < names_below)
        if names := session.execute(old.limit(100).with_for_update(skip_locked=True)).scalars().all():
            session.execute(table.delete().where(table.c.kind == kind, table.c.name.in_(names)))
