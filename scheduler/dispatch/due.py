"""The first question of a pass: which hooks have something due?"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from scheduler.domain.registry import Hook
from scheduler.store import Store
from scheduler.store.hooks import HookLock
from scheduler.store.leases import Lease


class Due(NamedTuple):
    """The store as a pass found it."""

    hooks: Mapping[str, Hook]  # that the pass serves
    now: int
    leases: list[Lease]
    since: Mapping[str, int] = {}  # For each hook with work, its first due time.
    last_id: int = 0  # Events that are added later wait for the next pass.
    rate_until: int | None = None  # When the first of the hooks that are left out for their rate can start.
    locks: Mapping[str, HookLock] = {}  # What each name of a hook or of a hook's lock stands for.
    chosen: Mapping[str, list[int]] = {}  # Events to run now, in place of their hooks' backlogs.

    def holders_of(self, hook: Hook) -> list[Lease]:
        return [lease for lease in self.leases if lease.name == hook.lock_name and lease.slot < hook.concurrency]

    def free(self) -> dict[str, int]:
        """``since`` without the hooks that are busy."""
        hooks = [self.hooks[name] for name in self.since]
        return {hook.name: self.since[hook.name] for hook in hooks if len(self.holders_of(hook)) < hook.concurrency}


def find_due(store: Store, hooks: Mapping[str, Hook]) -> Due:
    with store.session() as session:
        now, leases = store.now(session), store.leases.read(session)
        since = store.hooks.earliest_due(session, hooks, now)
        if not since:
            return Due(hooks, now, leases)
        rated = [name for name in since if hooks[name].rate is not None]
        waits = store.hooks.over_rate(session, rated, now) if rated else {}
        since = {name: since[name] for name in sorted(since, key=since.__getitem__) if name not in waits}
        last_id, locks = store.due_events.last_id(session), store.hooks.locks(session)
    store.due_events.prepare_for_backlog(last_id)
    return Due(hooks, now, leases, since, last_id, min(waits.values(), default=None), locks)


def find_chosen(store: Store, hooks: Mapping[str, Hook], events: Sequence[tuple[str, int]]) -> Due:
    """``events`` are hook names and ids."""
    chosen: dict[str, list[int]] = {}
    for hook, event_id in events:
        chosen.setdefault(hook, []).append(event_id)
    with store.session() as session:
        now, leases, locks = store.now(session), store.leases.read(session), store.hooks.locks(session)
    return Due(hooks, now, leases, dict.fromkeys(chosen, 0), locks=locks, chosen=chosen)
