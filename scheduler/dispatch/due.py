"""The first question of a pass: what is due?"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from scheduler.dispatch.passes import Pass, Task
from scheduler.maintenance.declarations import Declarations
from scheduler.model import Event
from scheduler.registry import Hook, Registry
from scheduler.settings import Settings
from scheduler.store import Store
from scheduler.store.claims import Backlog
from scheduler.store.leases import Lease


class Due(NamedTuple):
    """The store as a pass found it."""

    known: Mapping[str, Hook]
    now: int
    leases: list[Lease]
    since: Mapping[str, int]  # For each hook with work, its first due time.
    last_id: int  # Events that are added later wait for the next pass.
    chosen: Mapping[str, list[int]]  # Events to run now, in place of their hooks' backlogs.

    def tasks(self, during: Pass) -> list[Task]:
        """The hook that has waited longest comes first."""
        return [
            Task(during, self.known[name], Backlog(name, self.now, self.last_id), self.chosen.get(name))
            for name in sorted(self.since, key=self.since.__getitem__)
        ]

    def free(self) -> dict[str, int]:
        """``since`` without the hooks that are busy."""
        hooks = [self.known[name] for name in self.since]
        free = [hook.name for hook in hooks if len(holders_of(hook, self.leases)) < hook.concurrency]
        return {name: self.since[name] for name in free}


class Finder:
    def __init__(self, store: Store, settings: Settings, registry: Registry) -> None:
        self._store = store
        self._registry = registry
        self._declarations = Declarations(store, settings)

    def due(self, only: Collection[str] | None = None) -> Due:
        store, known = self._store, self._registry.hooks
        self._declarations.reconcile(known)
        with store.session() as session:
            now, leases = store.now(session), store.leases.read(session)
            since = store.hooks.earliest_due(session, known if only is None else known.keys() & only, now)
            return Due(known, now, leases, since, store.claims.last_event_id(session) if since else 0, {})

    def chosen(self, events: Sequence[Event]) -> Due:
        ids: dict[str, list[int]] = {}
        for event in events:
            ids.setdefault(event.hook, []).append(event.id)
        return self.due(())._replace(since=dict.fromkeys(ids, 0), chosen=ids)


def holders_of(hook: Hook, leases: Sequence[Lease]) -> list[Lease]:
    return [lease for lease in leases if lease.name == hook.lock_name and lease.slot < hook.concurrency]
