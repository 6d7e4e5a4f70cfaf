"""Groups: one-offs that are followed by one summary event, once all of them have ended.

A member's state is read from its event and its last run. So a run pays nothing for its group, no counter can be
lost in a crash, and no commit waits for a shared row. A pass looks only at the one member that a group ``waits_for``.
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import sqlalchemy as sa

from scheduler.domain.model import FAILURES, Group, IfExists
from scheduler.errors import ConfigurationError
from scheduler.store.base import StoreBase, inserted_id
from scheduler.store.conditions import not_cancelled
from scheduler.store.connection.session import Session
from scheduler.store.dialects.base import EqualByIndex, chunks
from scheduler.store.events import NewEvent
from scheduler.store.saves import Saves

_BULK = 1000
_ENDINGS = ("succeeded", "failed", "cancelled", "expired")


class Groups:
    def __init__(self, store: StoreBase, saves: Saves) -> None:
        self._store = store
        self._saves = saves
        self._table, self._members = store.tables.groups, store.tables.members

    def add(self, session: Session, hook: str, events: Sequence[NewEvent], if_exists: IfExists, then: NewEvent) -> int:
        """Returns as ``Saves.add_many`` does. A pending one-off that keeps its key is a member too."""
        table = self._store.tables.events
        group_id = self.create(session, hook, then)
        floor = session.execute(sa.select(sa.func.max(table.c.id))).scalar() or 0
        stored = self._saves.add_many(session, hook, [new._replace(group_id=group_id) for new in events], if_exists)
        query = sa.select(table.c.id).where(table.c.id > floor, table.c.group_id == group_id)
        ids = list(session.execute(query.where(table.c.event_key.is_(None))).scalars())
        keys = [new.event_key for new in events if new.event_key is not None]
        if len(ids) + len(keys) < len(events):
            raise ConfigurationError("then= needs a transaction: connection= is in autocommit mode, and a member ran")
        for some in chunks(keys, _BULK):
            ids += self._holders(session, hook, some, group_id)
        self.enrol(session, group_id, ids)
        return stored

    def create(self, session: Session, hook: str, then: NewEvent) -> int:
        """No pass looks at it before ``enrol``."""
        row = {"hook": hook, "summary": json.dumps(then.row()), "created_at": self._store.now(session)}
        return inserted_id(session, self._table.insert(), row)

    def enrol(
        self, session: Session, group_id: int, event_ids: Sequence[int], ended: Mapping[str, int] | None = None
    ) -> None:
        """``ended`` counts the members that had ended in the store which the group is imported from."""
        for some in chunks(event_ids, _BULK):
            session.execute(self._members.insert(), [{"group_id": group_id, "event_id": each} for each in some])
        total = len(event_ids) + sum((ended or {}).values())
        self._change(session, group_id, total=total, waits_for=max(event_ids, default=0), **ended or {})
        if not event_ids:
            self._finish(group_id, session)

    def finish_ready(self) -> None:
        """Schedules the summary of each group whose members have all ended. With none, it costs one read."""
        store, members = self._store, self._members
        with store.session() as session:
            # The simple query first, since a tick would pay for compiling the other.
            any_open = session.execute(sa.select(self._table.c.id).filter_by(summary_id=None).limit(1)).first()
            moved_on = session.execute(self._moved_on).scalars().all() if any_open else []
        for group_id in moved_on:
            query = sa.select(members.c.event_id).filter_by(group_id=group_id).where(self._is_open(members.c.event_id))
            with store.session() as session:
                member = session.execute(query.order_by(members.c.event_id.desc()).limit(1)).scalar()
            if member is None:
                store.write(partial(self._finish, group_id))
            else:
                store.write(partial(self._change, group_id=group_id, waits_for=member))

    def find(self, session: Session, *conditions: sa.ColumnElement[bool], limit: int | None = None) -> Iterator[Group]:
        """Newest first. Counting a group that has not ended reads each of its members."""
        query = sa.select(self._table).where(self._table.c.waits_for.is_not(None), *conditions)
        for row in session.execute(query.order_by(self._table.c.id.desc()).limit(limit)).all():
            yield self._count(session, row)

    def estimate_pending(self, session: Session, group_id: int, *, one_in: int) -> int:
        """From an even sample of the members."""
        member = self._members.c.event_id
        is_open = sa.case((member % one_in == 0, sa.case((self._is_open(member), 1))))
        query = sa.select(sa.func.count(is_open)).select_from(self._members).where(self._members.c.group_id == group_id)
        return one_in * int(session.execute(query).scalar_one())

    def of_summary(self, session: Session, run_id: int) -> Group | None:
        runs = self._store.tables.runs
        event_id = sa.select(runs.c.origin_id).where(runs.c.id == run_id).scalar_subquery()
        return next(self.find(session, self._table.c.summary_id == event_id), None)

    def _holders(self, session: Session, hook: str, keys: Sequence[str], group_id: int) -> list[int]:
        """The one-offs that have these keys now, which ``add_many`` has stored or locked."""
        events = self._store.tables.events
        query = sa.select(*events.c["id", "event_key", "origin_id", "retry_of", "recurrence", "group_id"])
        query = query.where(events.c.hook == hook, events.c.event_key.in_(keys), not_cancelled(self._store.tables))
        found = self._store.visible(session, query)
        # An event's own row goes before its waiting attempts, and ours before one that we have just replaced.
        found.sort(key=lambda row: (row.group_id == group_id, not row.retry_of))
        one_offs = [row for row in {row.event_key: row for row in found}.values() if row.recurrence is None]
        for row in one_offs:
            if row.group_id is None:
                session.execute(events.update().where(events.c.id == row.id).values(group_id=group_id))
        return list({row.origin_id or row.id for row in one_offs})

    def _finish(self, group_id: int, session: Session) -> None:
        """The count is one statement, and so the moment after which a retry by hand changes nothing."""
        groups = self._table
        query = sa.select(groups).where(groups.c.id == group_id, groups.c.summary_id.is_(None))
        row = session.execute(query.with_for_update(skip_locked=True)).first()
        if row is None or (group := self._count(session, row)).pending:
            return
        now = self._store.now(session)
        summary = self._saves.add(session, NewEvent(**json.loads(row.summary))._replace(due_at=now))
        counts = {ending: getattr(group, ending) for ending in _ENDINGS}
        self._change(session, group_id, summary_id=summary.id, ended_at=now, **counts)
        if row.waits_for:
            session.execute(self._members.delete().filter_by(group_id=group_id))

    def _count(self, session: Session, row: Any) -> Group:
        counts = Counter({ending: getattr(row, ending) for ending in _ENDINGS})
        if row.summary_id is None:
            member = self._members.c.event_id
            state = sa.case((self._is_pending(member), "open"), else_=self._last_run(member)).label("state")
            states = sa.select(state).where(self._members.c.group_id == row.id).subquery()
            for name, count in session.execute(sa.select(states.c.state, sa.func.count()).group_by(states.c.state)):
                counts["failed" if name == "given_up" or name in FAILURES else name] += count
            # The rest have no run, or one that nothing followed, or were replaced and have left the group.
            counts["cancelled"] = row.total - sum(counts[name] for name in ("open", "succeeded", "failed", "expired"))
        then = json.loads(row.summary)["hook"]
        return Group(row.total, **{ending: counts[ending] for ending in _ENDINGS}, id=row.id, hook=row.hook, then=then)

    def _change(self, session: Session, group_id: int, **values: Any) -> None:
        session.execute(self._table.update().where(self._table.c.id == group_id).values(values))

    @cached_property
    def _moved_on(self) -> sa.Executable:
        groups = self._table
        unfinished = groups.c.summary_id.is_(None) & groups.c.waits_for.is_not(None)
        # A member that is replaced leaves the group, and its id stays open as another occurrence's.
        member = sa.select(self._members.c.event_id).filter_by(group_id=groups.c.id, event_id=groups.c.waits_for)
        has_left = member.scalar_subquery().is_(None)
        return sa.select(groups.c.id).where(unfinished, has_left | ~self._is_open(groups.c.waits_for))

    def _is_open(self, event_id: sa.Column[int]) -> sa.ColumnElement[bool]:
        return self._is_pending(event_id) | (sa.func.coalesce(self._last_run(event_id), "") == "open")

    def _is_pending(self, event_id: sa.Column[int]) -> sa.ColumnElement[bool]:
        """Scalar subqueries, which every planner looks up by index."""
        tables, events = self._store.tables, self._store.tables.events
        own = sa.select(events.c.id).where(events.c.id == event_id, events.c.recurrence.is_(None))
        waiting = sa.select(events.c.id).where(events.c.origin_id == event_id, not_cancelled(tables)).limit(1)
        return own.scalar_subquery().is_not(None) | waiting.scalar_subquery().is_not(None)

    def _last_run(self, event_id: sa.Column[int]) -> sa.ColumnElement[str]:
        runs = self._store.tables.runs
        state = sa.case((runs.c.finished_at.is_(None), "open"), else_=sa.func.coalesce(runs.c.verdict, runs.c.status))
        query = sa.select(state).where(EqualByIndex(runs.c.origin_id, event_id)).correlate(event_id.table)
        return query.order_by(runs.c.origin_id.desc(), runs.c.id.desc()).limit(1).scalar_subquery()
