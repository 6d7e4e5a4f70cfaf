"""``formerly=``: moves what is stored under a hook's old names to the hook.

Old code goes on writing under an old name while a deploy lasts, so every pass and every use of the hook looks again.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import product
from typing import Any

import sqlalchemy as sa

from scheduler.domain.arguments import digest, load_arguments
from scheduler.domain.registry import Hook
from scheduler.errors import InvalidInput
from scheduler.store import Store
from scheduler.store.conditions import not_cancelled
from scheduler.store.connection.session import Session
from scheduler.store.dialects.base import chunks
from scheduler.store.events import NewEvent
from scheduler.store.run_stats import RunStats

_DECLARED = ("declaration", "declared_since", "event_id", "last_started_at")
_BATCH = 500
_RUN_BATCHES = 10  # at one look. A long history follows over the next passes, newest first.


class Renames:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._tables = store.tables

    def adopt(self, hooks: Iterable[Hook]) -> None:
        """One read for each old name, unless there is something to move."""
        store = self._store
        for hook in hooks:
            for old in hook.formerly:
                if store.read(partial(self._has_remains, hook.name, old)):
                    store.write(partial(self._adopt_hook, hook.name, old))
                    while store.write(partial(self._adopt_events, hook.name, old, None)):
                        pass
                    for _ in range(_RUN_BATCHES):
                        if not store.write(partial(self._adopt_runs, hook.name, old)):
                            break

    def adopt_keys(self, session: Session, hook: Hook | None, events: Iterable[NewEvent]) -> None:
        """Before these events are saved, and in that transaction, which may be a caller's."""
        if hook is not None and hook.formerly:
            keys = [new.event_key for new in events if new.event_key is not None]
            for old, some in product(hook.formerly, chunks(keys, _BATCH)):
                self._adopt_events(hook.name, old, list(some), session)

    def release(self, rows: Iterable[Any], hooks: Mapping[str, Hook]) -> bool:
        """Frees the old names that ``formerly=`` no longer lists, and returns whether there were any.

        Until such a name is a hook of its own again, it counts as renamed to itself, which keeps it out of reports.
        """
        freed = [row.name for row in rows if row.renamed_to in hooks and row.name not in hooks[row.renamed_to].formerly]
        for name in freed:
            changes: Any = {"renamed_to": None if name in hooks else name, "event_id": None, "declaration": None}
            self._store.write(partial(self._store.hooks.change, name=name, **changes))
        return bool(freed)

    def heirs(self, session: Session, old: str) -> set[str]:
        """The hook, if any, to which some process has moved this name's events."""
        hooks = self._tables.hooks
        query = sa.select(hooks.c.renamed_to).where(hooks.c.name == old, hooks.c.renamed_to.is_not(None))
        return {row.renamed_to for row in self._store.committed(session, query)}

    def _has_remains(self, name: str, old: str, session: Session) -> bool:
        tables, hooks = self._tables, self._tables.hooks
        new = hooks.alias("new")
        in_step = (hooks.c.renamed_to == name) & hooks.c.event_id.is_not_distinct_from(new.c.event_id)
        settled = sa.exists().where(hooks.c.name == old, new.c.name == name, in_step, hooks.c.paused <= new.c.paused)
        remains = (
            sa.exists().where(tables.events.c.hook == old, not_cancelled(tables)),
            sa.exists().where(tables.runs.c.hook == old, tables.runs.c.finished_at.is_not(None)),
            sa.exists().where(tables.paused_keys.c.hook == old),
        )
        return bool(session.execute(sa.select(sa.or_(~settled, *remains))).scalar())

    def _adopt_hook(self, name: str, old: str, session: Session) -> None:
        """Both rows name one declared event, so old code that starts finds its own in place and adds none."""
        store, pauses = self._store, self._tables.paused_keys
        for each in sorted((name, old)):
            store.hooks.lock(session, each)
        ours, theirs = store.hooks.get(session, name), store.hooks.get(session, old)
        changes: dict[str, Any] = {"paused": max(ours.paused, theirs.paused)}
        if ours.renamed_to == old:  # The hook gets its old name back.
            changes["renamed_to"] = None
        if theirs.renamed_to != name and ours.pending is None:
            changes |= {each: getattr(theirs, each) for each in _DECLARED}
        elif theirs.event_id not in (None, ours.event_id):
            store.cancellations.cancel_events(session, [theirs.event_id])
        store.hooks.change(session, name, **changes)
        event_id = changes.get("event_id", ours.event_id)
        declaration = theirs.declaration or ours.declaration
        store.hooks.change(session, old, renamed_to=name, event_id=event_id, declaration=declaration)
        for key in session.execute(sa.select(pauses.c.event_key).filter_by(hook=old)).scalars().all():
            store.hooks.set_paused(session, name, key, True)
            store.hooks.set_paused(session, old, key, False)
        session.execute(self._tables.groups.update().filter_by(hook=old).values(hook=name))
        RunStats(store).rename(session, old, name)

    def _adopt_events(self, name: str, old: str, keys: list[str] | None, session: Session) -> bool:
        """Returns whether there may be more. Without ``keys``, it skips what an open transaction holds."""
        events, wait = self._tables.events, keys is not None
        query = sa.select(events.c.id).where(events.c.hook == old, not_cancelled(self._tables))
        query = query.limit(_BATCH) if keys is None else query.where(events.c.event_key.in_(keys))
        ids = [row.id for row in self._store.visible(session, query)]
        rows = self._store.events.lock(session, ids, wait=wait)
        moved = sum(self._adopt_event(session, name, row, wait=wait) for row in rows)
        return moved > 0 and len(ids) >= _BATCH

    def _adopt_event(self, session: Session, name: str, row: Any, *, wait: bool) -> bool:
        """Where each name has an event with this key, the later one is a save that did not see the other."""
        store, events = self._store, self._tables.events
        rival = sa.select(events.c.id).filter_by(hook=name, event_key=row.event_key, retry_of=row.retry_of)
        found = [] if row.event_key is None else [each.id for each in store.visible(session, rival)]
        rivals = store.events.lock(session, found, wait=wait)
        if found and not (rivals or wait):
            return False
        kept, *saves = sorted([row, *rivals], key=lambda each: each.id)
        store.events.delete(session, [save.id for save in saves])
        store.events.change(session, kept.id, hook=name, digest=_digest(name, kept))
        for save in saves:
            new = NewEvent(**{each: getattr(save, each) for each in NewEvent._fields if hasattr(save, each)})
            untimed = save.recurrence and save.due_at  # A recurrence that is the same moves nothing.
            new = new._replace(hook=name, digest=_digest(name, save), planned_at=untimed)
            store.saves.add(session, new, "replace")
        return True

    def _adopt_runs(self, name: str, old: str, session: Session) -> bool:
        """Returns whether there may be more."""
        runs = self._tables.runs
        query = sa.select(runs.c.id).where(runs.c.hook == old, runs.c.finished_at.is_not(None))
        query = query.order_by(runs.c.id.desc()).limit(_BATCH).with_for_update(skip_locked=True)
        ids = session.execute(query).scalars().all()
        session.execute(runs.update().where(runs.c.id.in_(ids)).values(hook=name))
        return len(ids) == _BATCH


def _digest(name: str, row: Any) -> int:
    try:
        return digest(name, load_arguments(row.args, row.kwargs)[0])
    except InvalidInput:
        return int(row.digest)  # Health reports the corrupt event, under the new name.
