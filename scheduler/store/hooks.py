"""What the store keeps about each hook: its pause, its lock, its declared event and when it was last known."""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import sqlalchemy as sa

from scheduler.domain.registry import Hook
from scheduler.store.base import StoreBase
from scheduler.store.conditions import startable
from scheduler.store.connection.session import Session
from scheduler.store.dialects.base import chunks


class HookLock(NamedTuple):
    name: str
    slots: int


class Hooks:
    def __init__(self, store: StoreBase) -> None:
        self._store = store
        self._table = store.tables.hooks

    def read(self, session: Session) -> dict[str, Any]:
        return {row.name: row for row in session.execute(self._rows)}

    def get(self, session: Session, name: str) -> Any:
        return session.execute(self._rows.where(self._table.c.name == name)).first()

    @cached_property
    def _rows(self) -> "sa.Select[*tuple[Any, ...]]":
        """``pending`` is the declared event's id if that event still exists."""
        hooks, events = self._table, self._store.tables.events
        pending = sa.select(events.c.id).where(events.c.id == hooks.c.event_id).scalar_subquery()
        return sa.select(hooks, pending.label("pending"))

    def add(self, session: Session, names: Collection[str]) -> None:
        rows = [{"name": name, "lock_name": name} for name in sorted(names)]
        session.execute(self._store.dialect.upsert(self._table, ("name",)), rows)

    def lock(self, session: Session, name: str) -> None:
        """Holds the hook's row, made if need be, until the transaction ends."""
        query = sa.select(self._table.c.name).where(self._table.c.name == name).with_for_update()
        if session.execute(query).first() is None:
            self.add(session, [name])
            session.execute(query).one()
        self._store.dialect.replicate_lock(session, self._table.c.concurrency, self._table.c.name == name)

    def change(self, session: Session, name: str, **values: Any) -> None:
        session.execute(self._table.update().where(self._table.c.name == name).values(**values))

    def paused_keys(self, session: Session, name: str | None = None) -> set[tuple[str, str]]:
        """Each with its hook."""
        keys = self._store.tables.paused_keys
        query = sa.select(keys) if name is None else sa.select(keys).filter_by(hook=name)
        return {(row.hook, row.event_key) for row in session.execute(query)}

    def set_paused(self, session: Session, name: str, key: str | None, paused: bool) -> None:
        """A hook's pause also holds under its old names, for old code that still runs."""
        hooks, keys, upsert = self._table, self._store.tables.paused_keys, self._store.dialect.upsert
        if key is None:
            names = [name, *session.execute(sa.select(hooks.c.name).where(hooks.c.renamed_to == name)).scalars()]
            rows = [{"name": each, "lock_name": each, "paused": int(paused)} for each in sorted(names)]
            session.execute(upsert(hooks, ("name",), ("paused",)), rows)
        elif paused:
            session.execute(upsert(keys, ("hook", "event_key")), {"hook": name, "event_key": key})
        else:
            session.execute(keys.delete().filter_by(hook=name, event_key=key))

    def seen_after(self, session: Session, instant: int) -> list[Any]:
        return list(session.execute(sa.select(self._table).where(self._table.c.seen_at > instant)))

    def mark_seen(self, session: Session, names: Collection[str], now: int, lately: int) -> None:
        """Leaves out hooks that another process has marked ``lately`` or is marking now."""
        hooks = self._table
        stale = hooks.c.seen_at.is_(None) | ~hooks.c.seen_at.between(now - lately, now)
        for some in chunks(sorted(names), 500):
            free = sa.select(hooks.c.name).where(hooks.c.name.in_(some), stale).with_for_update(skip_locked=True)
            if held := session.execute(free).scalars().all():
                session.execute(hooks.update().where(hooks.c.name.in_(held)).values(seen_at=now))

    def earliest_due(self, session: Session, known: Collection[str], now: int) -> Mapping[str, int]:
        """For each hook that has an event to start, the first due time."""
        due = dict(self._store.dialect.earliest_due(session, self._store.tables, known, now))
        if due and session.execute(self._any_held_back).scalar():
            firsts = {name: session.execute(self._first_startable, {"hook": name, "now": now}).scalar() for name in due}
            due = {name: first for name, first in firsts.items() if first is not None}
        return due

    @cached_property
    def _any_held_back(self) -> sa.Executable:
        tables = self._store.tables
        waiting = sa.select(sa.func.max(tables.events.c.origin_id)).where(tables.events.c.origin_id.is_not(None))
        return sa.select(waiting.scalar_subquery().is_not(None) | sa.select(tables.paused_keys).exists())

    @cached_property
    def _first_startable(self) -> sa.Executable:
        events = self._store.tables.events
        due = (events.c.hook == sa.bindparam("hook")) & (events.c.due_at <= sa.bindparam("now"))
        return sa.select(events.c.due_at).where(due, startable(self._store.tables)).order_by(events.c.due_at).limit(1)

    def locks(self, session: Session, known: Iterable[Hook] = ()) -> dict[str, HookLock]:
        """What each name of a hook or of a hook's lock stands for: all of that lock's slots, as many as any hook has.

        The hooks that this process knows count beside the stored ones, and name their own locks.
        """
        stored = session.execute(sa.select(*self._table.c["name", "lock_name", "concurrency"])).all()
        hooks = [*stored, *((hook.name, hook.lock_name, hook.concurrency) for hook in known)]
        locks = {name: HookLock(name, slots) for _, name, slots in sorted(hooks, key=lambda hook: hook[2])}
        return locks | {name: locks[lock_name] for name, lock_name, _ in hooks}

    def last_start(self, session: Session, hook: Any) -> int | None:
        """When an occurrence of the declared schedule in this row last started."""
        runs = self._store.tables.runs
        query = sa.select(runs.c.started_at).filter_by(hook=hook.name, origin_id=hook.event_id)
        query = query.where((runs.c.attempt == 1) | (runs.c.missed > 0)).order_by(runs.c.id.desc()).limit(1)
        return (hook.event_id and session.execute(query).scalar()) or hook.last_started_at or None
