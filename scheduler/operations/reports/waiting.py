"""What keeps a due event from starting, for lists, pages and health. No read grows with the number of events."""

from collections import Counter
from collections.abc import Collection
from functools import lru_cache
from typing import Any, Literal

import sqlalchemy as sa

from scheduler.store import Store
from scheduler.store.connection.session import Session
from scheduler.store.due_events import Scope

WaitsFor = Literal["resume", "lock_name", "rate", "slot"]


class Waiting:
    """The pauses, rates and holders at one moment."""

    def __init__(self, store: Store, session: Session) -> None:
        tables = store.tables
        self._store = store
        self._first_hook = lru_cache(maxsize=1024)(self._read_first_hook)
        self._now = store.now(session)
        columns = tables.hooks.c["name", "paused", "lock_name", "concurrency", "rate_until"]
        self._hooks = {row.name: row for row in session.execute(sa.select(*columns))}
        self._locks = store.hooks.locks(session)
        self._slots_taken = Counter(session.execute(sa.select(tables.leases.c.name)).scalars())
        self._has_name_rates = session.execute(sa.select(tables.name_rates.c.hook).limit(1)).first() is not None
        self._held = set(session.execute(sa.select(tables.held_names.c.name)).scalars())

    def reason(self, hook: str, due_at: Any, lock_name: str | None) -> WaitsFor | None:
        """None if the event is not due, or lacks only a trigger."""
        if type(due_at) is not int or due_at > self._now:
            return None
        row = self._hooks.get(hook)
        if row is not None and row.paused:
            return "resume"
        if lock_name is not None and self.is_held(lock_name):
            return "lock_name"
        if self.rate_until(hook) > self._now or self.names_over_rate(hook, [lock_name], self._now):
            return "rate"
        if lock_name is not None and self._first_hook(hook, lock_name) not in (hook, None):
            return "lock_name"
        return "slot" if row is not None and self._slots_taken[row.lock_name] >= row.concurrency else None

    def reason_of(self, event: Any) -> WaitsFor | Literal["key", "attempt"] | None:
        """For a row that also says whether its key is ``paused``, and whether a waiting attempt has it ``held``."""
        if type(event.due_at) is int and event.due_at <= self._now and (event.paused or event.held):
            return "key" if event.paused else "attempt"
        return self.reason(event.hook, event.due_at, event.lock_name)

    def is_held(self, lock_name: str) -> bool:
        """A hook's name is held while any of that hook's slots is."""
        slots = self._locks[lock_name].name if lock_name in self._locks else lock_name
        return lock_name in self._held or slots in self._slots_taken

    def names_over_rate(self, hook: str, lock_names: Collection[str | None], since: int) -> set[str | None]:
        """With ``rate_by``: those whose own rate has allowed no start at some time after ``since``."""
        if not self._has_name_rates:
            return set()
        with self._store.session() as session:
            waits = self._store.rate_limits.stored_waits(session, hook, {name or "" for name in lock_names})
        return {name or None for name, until in waits.items() if until > since}

    def _read_first_hook(self, hook: str, lock_name: str) -> str | None:
        with self._store.session() as session:
            return self._store.due_events.first_hook(session, lock_name, Scope(hook, self._now))

    def rate_until(self, hook: str) -> int:
        """When the hook's rate allows, or last began to allow, a start. 0 if it has never held one back."""
        until = self._hooks[hook].rate_until if hook in self._hooks else None
        return until if type(until) is int else 0
