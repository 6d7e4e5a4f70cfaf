"""What a run has besides its row: progress, output, result, and a request to cancel it.

They are kept apart since a fence can hold the run's row for as long as it likes. Outside the transaction that ends
the run, each write here is one statement, so a writer that freezes leaves no row locked.
"""

from collections.abc import Collection, Mapping
from typing import Any

import sqlalchemy as sa

from scheduler.store.base import StoreBase
from scheduler.store.connection.session import Session

Details = Mapping[str, Any]  # Values by column. Progress and result are JSON.


class RunDetails:
    def __init__(self, store: StoreBase) -> None:
        self._store = store
        self._table = store.tables.run_details
        self._requested = sa.select(self._table.c.run_id).where(
            self._table.c.run_id.in_(sa.bindparam("runs", expanding=True)),
            self._table.c.cancel_requested_at.is_not(None),
        )

    def put(self, session: Session, run_id: int, details: Details) -> None:
        self.put_many(session, {run_id: details})

    def put_many(self, session: Session, by_run: Mapping[int, Details]) -> None:
        """Leaves the other columns as they are. Even with nothing to set, it locks the row."""
        alike: dict[tuple[str, ...], list[Details]] = {}
        for run_id, details in sorted(by_run.items()):
            alike.setdefault(tuple(details) or ("run_id",), []).append({"run_id": run_id, **details})
        for columns, rows in alike.items():
            session.execute(self._store.dialect.upsert(self._table, ("run_id",), columns), rows)

    def get(self, session: Session, run_id: int) -> Any:
        """The stored row, or None."""
        return session.execute(sa.select(self._table).where(self._table.c.run_id == run_id)).first()

    def cancel_requested(self, session: Session, run_ids: Collection[int]) -> set[int]:
        return set(session.execute(self._requested, {"runs": list(run_ids)}).scalars())

    def request_cancel(self, run_id: int) -> bool | None:
        """False if the run had ended, and None if there is no such run.

        An end that could queue a retry locks this row first. So either it sees the request, or we see that end.
        """
        runs = self._store.tables.runs
        query = sa.select(runs.c.status, runs.c.finished_at).where(runs.c.id == run_id)
        with self._store.session() as session:
            if (run := session.execute(query).first()) is None or run.finished_at is not None:
                return None if run is None else False
            self.put(session, run_id, {"cancel_requested_at": self._store.now(session)})
            run = session.execute(query).one()
            return bool(run.finished_at is None or run.status == "cancelled")
