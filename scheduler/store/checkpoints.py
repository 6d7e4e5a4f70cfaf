"""The value that a run's next attempt starts from.

A row belongs to the run that wrote or inherited it. Only that run's fenced transactions lock it, so whoever has locked
the run's row never waits here.
"""

from collections.abc import Mapping

import sqlalchemy as sa

from scheduler.store.base import StoreBase
from scheduler.store.connection.session import Session


class Checkpoints:
    def __init__(self, store: StoreBase) -> None:
        self._store = store
        self._table = store.tables.checkpoints
        self._upsert = store.dialect.upsert(self._table, ("run_id",), ("value",))

    def save(self, session: Session, run_id: int, value: str) -> None:
        """Call it after the fence."""
        self.save_many(session, {run_id: value})

    def save_many(self, session: Session, by_run: Mapping[int, str]) -> None:
        if by_run:
            session.execute(self._upsert, [{"run_id": run_id, "value": value} for run_id, value in by_run.items()])

    def latest(self, session: Session, run_id: int, token: str) -> str | None:
        """The run's own, or else the one that its earlier attempts left."""
        runs = self._store.tables.runs
        run = session.execute(sa.select(runs.c.retry_of).where(runs.c.id == run_id, runs.c.token == token)).first()
        if run is None:
            return None
        table, earlier = self._table, run.retry_of or 0
        query = sa.select(table.c.value).where(table.c.run_id.in_([run_id, earlier])).order_by(table.c.run_id.desc())
        return session.execute(query).scalar()

    def pass_on(self, session: Session, run_id: int, earlier: int, *, keep: bool, retry_id: int | None) -> None:
        """As a run ends: its latest checkpoint stays under its id if that is to ``keep``, and the rest go."""
        table = self._table
        query = sa.select(table.c.run_id).where(table.c.run_id.in_([run_id, earlier])).order_by(table.c.run_id)
        found = list(session.execute(query).scalars())
        if found and keep:
            session.execute(
                table.update().where(table.c.run_id == found.pop()).values(run_id=run_id, retry_id=retry_id)
            )
        for each in found:
            self.drop(session, each)

    def drop(self, session: Session, run_id: int) -> None:
        session.execute(self._table.delete().where(self._table.c.run_id == run_id))
