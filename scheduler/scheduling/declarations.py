"""Brings the store in line with what this process's code declares: once a boot, and only where it differs.

So the last process to boot wins, and those that were already running do not undo it.
"""

import json
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from scheduler.domain.arguments import digest
from scheduler.domain.commands import split_host
from scheduler.domain.lifecycle import CLOCK_TOLERANCE
from scheduler.domain.recurrence import Interval, Recurrence
from scheduler.domain.registry import Hook
from scheduler.domain.settings import Settings
from scheduler.domain.times import MINUTE
from scheduler.scheduling.renames import Renames
from scheduler.store import Store
from scheduler.store.connection.session import Session
from scheduler.store.events import NewEvent

_REMEMBERED_DECLARATIONS = 4
_LOOK_FOR_ROWS_SECONDS = 20


class Declarations:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._keep_runs = settings.keep_runs
        self._history = ("", 0)
        self._looked_at = time.monotonic()
        self._settled: dict[str, tuple[Any, ...]] = {}
        self._renamed: list[Hook] = []
        self._all_settled: Mapping[str, Hook] | None = None

    def reconcile(self, hooks: Mapping[str, Hook], new_since: int | None = None) -> None:
        """A calendar that is declared for the first time counts from ``new_since``, by default from now."""
        store = self._store
        if (history := (store.ready(), store.rewinds_seen)) != self._history or self._has_lost_rows():
            self._history, self._settled, self._all_settled = history, {}, None
        if hooks is self._all_settled:
            Renames(store).adopt(self._renamed)
            return
        self._renamed = [hook for hook in hooks.values() if hook.formerly]
        Renames(store).adopt(self._renamed)  # First, so that the old name's declared event is the one that is kept.
        unsettled = [hook for hook in hooks.values() if self._settled.get(hook.name) != _terms(hook)]
        rows = store.read(store.hooks.read) if unsettled else {}
        if missing := [hook.name for hook in unsettled if hook.name not in rows]:
            store.write(lambda session: store.hooks.add(session, missing))
            rows = store.read(store.hooks.read)
        if Renames(store).release(rows.values(), hooks):
            rows = store.read(store.hooks.read)
        deferred = False
        for hook in unsettled:
            if _is_current(rows[hook.name], hook) or store.write(partial(self._apply, hook, new_since)):
                self._settled[hook.name] = _terms(hook)
            else:
                deferred = True
        self._all_settled = None if deferred else hooks
        Renames(store).adopt(self._renamed)  # The old names' rows learn of an event that was declared just now.
        if commands := {split_host(hook.name)[0] for hook in unsettled if hook.per_host}:
            others = [row for name, row in rows.items() if name not in hooks and split_host(name)[0] in commands]
            self._forget_gone_hosts([row for row in others if row.pending is not None and row.seen_at is not None])

    def _has_lost_rows(self) -> bool:
        """A restored backup may be older than a hook. Without its row, no pass would find the hook's events."""
        if time.monotonic() - self._looked_at < _LOOK_FOR_ROWS_SECONDS:
            return False
        self._looked_at = time.monotonic()
        return not self._store.read(self._store.hooks.locks).keys() >= self._settled.keys()

    def _forget_gone_hosts(self, rows: list[Any]) -> None:
        """Removes the declared events of other hosts' ``per_host`` commands. A host that returns declares anew."""
        store = self._store
        before = store.read(store.now) - self._keep_runs if rows else 0
        if gone := [row.pending for row in rows if row.seen_at < before]:
            store.write(lambda session: store.cancellations.cancel_events(session, gone))

    def _apply(self, hook: Hook, new_since: int | None, session: Session) -> bool:
        """False if somebody's open transaction holds the declared event; the next pass tries again."""
        store, identity = self._store, _terms(hook)[0]
        store.hooks.lock(session, hook.name)
        row = store.hooks.get(session, hook.name)
        if _is_current(row, hook):
            return True  # Another process came first, and its claim would skip the event if we locked it.
        held = store.events.lock(session, [row.pending] if row.pending else [], wait=False)
        if row.pending and not held:
            return False
        pending_due = held[0].due_at if held else None
        changes = {"lock_name": hook.lock_name, "concurrency": hook.concurrency, "catch_up": int(hook.catch_up)}
        if row.declaration != identity or (row.event_id is not None and pending_due is None):
            changes |= {"declaration": identity, **self._redeclare(session, hook, row, pending_due, new_since)}
        store.hooks.change(session, hook.name, **changes)
        return True

    def _redeclare(
        self, session: Session, hook: Hook, row: Any, pending_due: int | None, new_since: int | None
    ) -> dict[str, Any]:
        store, schedule, now = self._store, hook.schedule, self._store.now(session)
        event_id = None if pending_due is None else row.event_id
        last_start = store.hooks.last_start(session, row)
        if last_start is not None and last_start > now + CLOCK_TOLERANCE:
            last_start = now  # The clock was ahead then.
        since: dict[str, int] = json.loads(row.declared_since or "{}")
        due_at = None
        if schedule is not None:
            first_seen = since.pop(schedule.identity(), new_since)
            since = dict([*since.items(), (schedule.identity(), first_seen or now)][-_REMEMBERED_DECLARATIONS:])
            due_at = _resume_at(schedule, now, last_start, first_seen, remembered_since=now - self._keep_runs)
            if due_at is None and pending_due is not None and pending_due <= now:
                due_at = pending_due  # The new schedule has ended, but what is due still runs.
        if schedule is None or due_at is None:
            store.cancellations.cancel_events(session, [] if event_id is None else [event_id])
            event_id = None
        else:
            new = NewEvent(hook.name, due_at, "[]", "{}", digest(hook.name, []), schedule.dumps())
            if event_id is None:
                event_id = store.saves.add(session, new._replace(planned_at=now)).id
            else:
                store.saves.redeclare(session, event_id, new)
        return {"event_id": event_id, "last_started_at": last_start, "declared_since": json.dumps(since)}


def _resume_at(
    schedule: Recurrence, now: int, last_start: int | None, first_seen: int | None, *, remembered_since: int
) -> int | None:
    """When a declaration that is new, has changed or has come back is next due."""
    if not isinstance(schedule, Interval):
        if first_seen is None:
            return schedule.first(now)  # A calendar owes nothing for the time before it was first declared.
        # An earlier occurrence may have had a run that has been pruned.
        after = max(first_seen, last_start or 0, remembered_since)
        return schedule.following(after, after)
    # Grids start at the top of a minute, so that a system cron never just misses them.
    if last_start is None:
        return schedule.advance(now - now % MINUTE, now).latest
    earliest = last_start + schedule.micros
    return earliest + -(earliest % MINUTE) % min(schedule.micros, MINUTE)


def _terms(hook: Hook) -> tuple[Any, ...]:
    return None if hook.schedule is None else hook.schedule.identity(), hook.lock_name, hook.concurrency, hook.catch_up


def _is_current(row: Any, hook: Hook) -> bool:
    stored = row.declaration, row.lock_name, row.concurrency, bool(row.catch_up)
    return stored == _terms(hook) and row.event_id == row.pending
