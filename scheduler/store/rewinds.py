"""Signs that the store has lost commits, as when a lagging replica is promoted or a backup is restored."""

from collections.abc import Collection

import sqlalchemy as sa

from scheduler.store.base import StoreBase
from scheduler.store.connection.session import Session
from scheduler.store.run_stats import RunStats

ClaimedRun = tuple[int, str]  # A run's id and token. The id alone may be given out again.
_MARK = {"kind": "store", "name": "rewound"}


class Rewinds:
    def __init__(self, store: StoreBase) -> None:
        self._store = store
        runs = store.tables.runs
        self._tokens = sa.select(runs.c.id, runs.c.token).where(runs.c.id.in_(sa.bindparam("ids", expanding=True)))

    def lost(self, session: Session, claimed: Collection[ClaimedRun]) -> set[ClaimedRun]:
        """Those of these runs that the store has forgotten, other than by pruning."""
        tokens = {row.id: row.token for row in session.execute(self._tokens, {"ids": [run for run, _ in claimed]})}
        absent = {(run, token) for run, token in claimed if tokens.get(run) != token}
        if not absent:
            return absent
        pruned_up_to = session.execute(RunStats(self._store).watermark).scalar() or 0
        return {(run, token) for run, token in absent if run in tokens or run > pruned_up_to}

    def record(self, session: Session) -> None:
        upsert = self._store.dialect.upsert(self._store.tables.marks, ("kind", "name"), ("value",))
        session.execute(upsert, {**_MARK, "value": self._store.now(session)})

    def last_seen(self, session: Session) -> int | None:
        return session.execute(sa.select(self._store.tables.marks.c.value).filter_by(**_MARK)).scalar()
