"""The queries of export and import."""

import secrets
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from scheduler.domain.model import Group
from scheduler.store.base import StoreBase
from scheduler.store.conditions import not_cancelled
from scheduler.store.connection.session import Session
from scheduler.store.dialects.base import chunks
from scheduler.store.events import NewEvent
from scheduler.store.groups import Groups

_BULK = 500


class Attempt(NamedTuple):
    """What an event has beyond a ``NewEvent``. But for ``retry``, the fields are columns, which schema.py explains."""

    retry: bool = False  # Its occurrence has run before, so it may share its key with the event that it came from.
    waits: str | None = None
    by_hand: int = 0
    scheduled_for: int | None = None
    missed: int = 0


class NewGroup(NamedTuple):
    hook: str
    then: NewEvent
    created_at: int
    ended: bool
    total: int
    succeeded: int
    failed: int
    expired: int


class Transfers:
    def __init__(self, store: StoreBase, groups: Groups) -> None:
        self._store = store
        self._groups = groups

    def events(self, session: Session | None = None) -> Iterator[Any]:
        """Rows with their ``declaration`` and ``checkpoint``. By id, so that one which moves on comes once."""
        events, hooks, checkpoints = self._store.tables.events, self._store.tables.hooks, self._store.tables.checkpoints
        checkpoint = sa.select(checkpoints.c.value).where(checkpoints.c.run_id == events.c.retry_of).scalar_subquery()
        declared = (hooks.c.name == events.c.hook) & (hooks.c.event_id == events.c.id)
        query = sa.select(events, hooks.c.declaration, checkpoint.label("checkpoint")).outerjoin(hooks, declared)
        query = query.where(not_cancelled(self._store.tables)).order_by(events.c.id)
        return self._store.pages(query, lambda row: events.c.id > row.id, session=session)

    def runs(self, session: Session, hook: str, due_from: int) -> Iterator[Any]:
        runs = self._store.tables.runs
        columns = (runs.c[name] for name in ("id", "hook", "args", "kwargs", "event_key", "due_at", "attempt"))
        query = sa.select(*columns).where(runs.c.hook == hook, runs.c.due_at >= due_from).order_by(runs.c.id)
        return self._store.pages(query, lambda row: runs.c.id > row.id, session=session)

    def has_declared_event(self, session: Session, hook: str) -> bool:
        events, hooks = self._store.tables.events, self._store.tables.hooks
        query = sa.select(events.c.id).join(hooks, hooks.c.event_id == events.c.id).where(hooks.c.name == hook)
        return session.execute(query).first() is not None

    def unfinished_groups(self, session: Session) -> list[tuple[Any, Group]]:
        """Each row, and its counts. A group is needed until its summary has run."""
        groups, events = self._store.tables.groups, self._store.tables.events
        pending = [sa.exists().where(column == groups.c.summary_id) for column in (events.c.id, events.c.origin_id)]
        unfinished = sa.or_(groups.c.summary_id.is_(None), *pending)
        rows = {row.id: row for row in session.execute(sa.select(groups).where(unfinished))}
        return [(rows[group.id], group) for group in self._groups.find(session, unfinished) if group.id in rows][::-1]

    def members(self, session: Session, group_ids: Sequence[int]) -> dict[int, list[int]]:
        """For each member of these groups, the groups that it is in."""
        members, found = self._store.tables.members, defaultdict(list)
        for some in chunks(group_ids, _BULK):
            for row in session.execute(sa.select(members).where(members.c.group_id.in_(some))):
                found[row.event_id].append(row.group_id)
        return found

    def groups_made_at(self, session: Session, instants: Collection[int]) -> list[Any]:
        groups = self._store.tables.groups
        queries = (sa.select(groups).where(groups.c.created_at.in_(some)) for some in chunks(list(instants), _BULK))
        return [row for query in queries for row in session.execute(query)]

    def add(self, session: Session, events: Sequence[tuple[NewEvent, Attempt]]) -> None:
        """A key that another writer has just used stays theirs."""
        rows = [{**new.row(), **attempt._asdict()} for new, attempt in events]
        for row in rows:
            # A retry's run is in another store. A negative id names none here, and keeps the key's index unique.
            row["retry_of"] = -1 - secrets.randbits(62) if row.pop("retry") else 0
        session.execute(self._store.dialect.upsert(self._store.tables.events, ("hook", "event_key", "retry_of")), rows)

    def add_checkpoint(self, session: Session, attempt_id: int, retry_of: int, value: str) -> None:
        row = {"run_id": retry_of, "value": value, "retry_id": attempt_id}
        session.execute(self._store.tables.checkpoints.insert(), row)

    def add_group(self, session: Session, new: NewGroup, members: Sequence[int], summary_id: int | None) -> None:
        """A member that is neither among ``members`` nor in one of the group's counts was cancelled."""
        groups, events = self._store.tables.groups, self._store.tables.events
        group_id = self._groups.create(session, new.hook, new.then)
        this = groups.update().where(groups.c.id == group_id).values(created_at=new.created_at)
        ended = {"succeeded": new.succeeded, "failed": new.failed, "expired": new.expired}
        ended["cancelled"] = max(0, new.total - sum(ended.values()) - len(members))
        if new.ended:
            summary = {"summary_id": summary_id or 0, "ended_at": self._store.now(session), "waits_for": 0}
            session.execute(this.values(total=new.total, **ended, **summary))
            return
        session.execute(this)
        for some in chunks(members, _BULK):
            session.execute(events.update().where(events.c.id.in_(some)).values(group_id=group_id))
        self._groups.enrol(session, group_id, members, ended)
