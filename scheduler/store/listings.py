"""The counts and the filtered history that the command line lists."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from scheduler.errors import InvalidInput
from scheduler.logs import logger
from scheduler.model import Run, Status
from scheduler.store.base import StoreBase
from scheduler.store.events import not_cancelled
from scheduler.store.runs import to_run

_PAGE = 500


@dataclass(frozen=True)
class RunFilter:
    hook: str | None = None
    statuses: Sequence[Status] = ()
    key: str | None = None
    host: str | None = None
    since: int | None = None
    until: int | None = None


class Listings:
    def __init__(self, store: StoreBase) -> None:
        self._store = store

    def count_events(self, due_by: int | None = None) -> dict[str, int]:
        """For each hook that has any."""
        events = self._store.tables.events
        query = sa.select(events.c.hook, sa.func.count()).where(not_cancelled(self._store.tables))
        if due_by is not None:
            query = query.where(events.c.due_at <= due_by)
        with self._store.session() as session:
            return {row[0]: row[1] for row in session.execute(query.group_by(events.c.hook))}

    def count_runs(self, wanted: RunFilter) -> int:
        query = sa.select(sa.func.count()).select_from(self._store.tables.runs).where(*self._conditions(wanted))
        return int(self._store.read(lambda session: session.execute(query).scalar_one()))

    def runs(self, wanted: RunFilter) -> Iterator[Run]:
        """Newest first, a page at a time, with no connection held in between."""
        runs = self._store.tables.runs
        page = query = sa.select(runs).where(*self._conditions(wanted)).order_by(runs.c.id.desc()).limit(_PAGE)
        while True:
            with self._store.session() as session:
                rows = session.execute(page).all()
            for row in rows:
                try:
                    yield to_run(row)
                except InvalidInput as error:
                    logger.error("run %s of hook %r is skipped: %s", row.id, row.hook, error)
            if len(rows) < _PAGE:
                return
            page = query.where(runs.c.id < rows[-1].id)

    def _conditions(self, wanted: RunFilter) -> Iterator[Any]:
        runs = self._store.tables.runs
        for column, value in ((runs.c.hook, wanted.hook), (runs.c.event_key, wanted.key), (runs.c.host, wanted.host)):
            if value is not None:
                yield column == value
        if wanted.statuses:
            yield runs.c.status.in_(wanted.statuses)
        if wanted.since is not None:
            yield runs.c.started_at >= wanted.since
        if wanted.until is not None:
            yield runs.c.started_at < wanted.until
