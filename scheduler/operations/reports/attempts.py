"""How a run is related to others: the attempts before and after it, and the other runs of its event."""

import re
from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from scheduler.store.base import StoreBase
from scheduler.store.conditions import not_cancelled
from scheduler.store.connection.session import Session
from scheduler.store.dialects.base import chunks

# The key that ``cron.retry`` gives is all that ties its event to the run.
_RETRY_KEY = "retry of run "


class Attempts:
    def __init__(self, store: StoreBase, session: Session) -> None:
        self._tables = store.tables
        self._runs = runs = store.tables.runs
        self._session = session
        self._brief = sa.select(*runs.c["id", "status", "started_at", "attempt"]).limit(1)

    def queued(self, run_ids: Collection[int]) -> dict[int, Any]:
        """The pending retry of each of these runs that has one."""
        events, runs, found = self._tables.events, self._runs, {}
        pending = sa.select(*events.c["id", "due_at", "revision", "recurrence", "retry_of", "event_key"])
        is_retry = events.c.retry_of != sa.literal_column("0")  # Lets SQLite use its partial index.
        for some in chunks(list(run_ids), 50):
            rows = self._session.execute(sa.select(*runs.c["id", "hook", "event_key"]).where(runs.c.id.in_(some))).all()
            wanted = [
                (events.c.hook == run.hook) & condition
                for run in rows
                for condition in (
                    (events.c.event_key == run.event_key) & (events.c.retry_of == run.id) & is_retry,
                    events.c.event_key == f"{_RETRY_KEY}{run.id}",
                )
            ]
            for event in self._session.execute(pending.where(sa.or_(sa.false(), *wanted), not_cancelled(self._tables))):
                found[event.retry_of or _retried_by_key(event.event_key) or 0] = event
        return found

    def before(self, run: Any) -> Any:
        """The attempt that this run is a retry of."""
        runs = self._runs
        if type(run.attempt) is not int or run.attempt == 1:
            return None
        earlier = self._of_event(run, later=False, attempt=run.attempt - 1)
        if earlier is None and (retried := _retried_by_key(run.event_key)) is not None:
            return self._session.execute(self._brief.where(runs.c.id == retried)).first()
        return earlier

    def after(self, run: Any) -> Any:
        """The retry of this run, once it has started."""
        runs = self._runs
        if type(run.attempt) is not int or (run.retry_delay is None and run.resolution != "retried"):
            return None
        by_key = self._brief.where(runs.c.event_key == f"{_RETRY_KEY}{run.id}").order_by(runs.c.id)
        return self._session.execute(by_key).first() or self._of_event(run, later=True, attempt=run.attempt + 1)

    def made_good(self, failures: Collection[Any]) -> set[int]:
        """Those whose event had a later success, or whose ``cron.retry`` succeeded."""
        runs, other = self._runs, self._runs.alias("other")
        succeeded = other.c.status + "" == "succeeded"
        retried = [run.id for run in failures if run.retry_delay is not None or run.resolution == "retried"]
        if not retried:
            return set()
        later = sa.select(other.c.id).where(other.c.origin_id == runs.c.origin_id, other.c.id > runs.c.id, succeeded)
        query = sa.select(runs.c.id).where(runs.c.id.in_(retried), later.limit(1).scalar_subquery().is_not(None))
        keys = sa.select(other.c.event_key).where(
            other.c.event_key.in_([f"{_RETRY_KEY}{n}" for n in retried]), succeeded
        )
        by_key = (_retried_by_key(key) or 0 for key in self._session.execute(keys).scalars())
        return {*by_key, *self._session.execute(query).scalars()}

    def neighbours(self, run: Any) -> tuple[Any, Any]:
        """The runs of the same event just before and just after this one."""
        return self._of_event(run, later=False), self._of_event(run, later=True)

    def _of_event(self, run: Any, *, later: bool, attempt: int | None = None) -> Any:
        runs = self._runs
        query = self._brief.where(
            runs.c.origin_id == run.origin_id, runs.c.id > run.id if later else runs.c.id < run.id
        )
        if attempt is not None:
            query = query.where(runs.c.attempt == attempt)
        return self._session.execute(query.order_by(runs.c.id if later else runs.c.id.desc())).first()


def _retried_by_key(key: str | None) -> int | None:
    found = re.fullmatch(f"{_RETRY_KEY}([0-9]{{1,18}})", key or "")
    return int(found[1]) if found else None
