"""The few old runs that a report must still read, as housekeeping last found them.

An index would do the same, but MySQL has no partial ones, so every run would pay for it.
"""

from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sa

from scheduler.store.base import StoreBase
from scheduler.store.connection.session import Session
from scheduler.store.dialects.base import chunks


class Listed(NamedTuple):
    """Of the runs up to ``ceiling``, only ``ids`` can matter."""

    ceiling: int
    ids: Collection[int]


class Shortlist:
    def __init__(self, store: StoreBase, kind: str) -> None:
        self._marks, self._kind = store.tables.marks, kind
        self._upsert = store.dialect.upsert
        self.ceiling = sa.select(self._marks.c.value).filter_by(kind=kind, name="ceiling")

    def read(self, session: Session) -> Listed:
        """In one statement, so that the ids go with their ceiling. Until it is first written, it covers no run."""
        marks = self._marks
        rows = session.execute(sa.select(marks.c.name, marks.c.value).where(marks.c.kind == self._kind))
        values = {name: value for name, value in rows if type(value) is int}
        return Listed(values.get("ceiling", 0), {value for name, value in values.items() if name.isdigit()})

    def write(self, session: Session, listed: Listed) -> None:
        marks, upsert = self._marks, self._upsert(self._marks, ("kind", "name"), ("value",))

        def put(values: dict[str, int]) -> None:
            session.execute(upsert, [{"kind": self._kind, "name": name, "value": n} for name, n in values.items()])

        put({"ceiling": listed.ceiling})  # First, so that a rival waits here.
        old, new = set(self.read(session).ids), set(listed.ids)
        for some in chunks(sorted(old - new), 1000):
            session.execute(marks.delete().where(marks.c.kind == self._kind, marks.c.name.in_(map(str, some))))
        if new - old:
            put({str(run_id): run_id for run_id in new - old})
