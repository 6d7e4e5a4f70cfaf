"""Adds to a store what it lacks of a file, in one transaction.

Nothing records that a file was imported. Each entry is paired off with an event or a run that stands for it,
and each of those serves once, so two identical entries need two.
"""

import hashlib
import json
import tempfile
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import IO, Any, NamedTuple

from scheduler.domain.arguments import canonical
from scheduler.domain.recurrence import Interval, load_recurrence
from scheduler.domain.registry import Registry
from scheduler.operations.transfer.entries import Entry
from scheduler.operations.transfer.reading import Staged
from scheduler.scheduling.renames import Renames
from scheduler.store import Store
from scheduler.store.connection.session import Session
from scheduler.store.events import NewEvent
from scheduler.store.transfers import NewGroup, Transfers

_BATCH = 200


@dataclass
class Report:
    hooks: list[str]
    warnings: dict[str, str]
    added: int = 0
    due: int = 0  # Of those added.
    present: int = 0
    ran: int = 0
    declared: int = 0
    paused: list[str] = field(default_factory=list)
    paused_keys: int = 0
    groups: int = 0


def import_events(store: Store, registry: Registry, file: IO[bytes], *, dry_run: bool = False) -> Report:
    with tempfile.TemporaryFile("w+", encoding="ascii") as spool:
        staged = Staged(spool, registry)
        staged.read(file)
        if not dry_run:  # Or the events under a hook's former name would seem to be missing.
            Renames(store).adopt(registry.hooks.values())

        def apply(session: Session) -> Report:
            return _Import(store, registry, session, staged, dry_run).run()

        return store.read(apply) if dry_run else store.write(apply)


class _Row(NamedTuple):
    id: int
    event_id: int
    retry_of: int
    recurs: bool


class _Import:
    def __init__(self, store: Store, registry: Registry, session: Session, staged: Staged, dry_run: bool) -> None:
        self._store = store
        self._known = registry.hooks
        self._session = session
        self._staged = staged
        self._dry_run = dry_run
        self._transfers = Transfers(store, store.groups)
        self._report = Report(list(staged.hooks), dict(staged.warnings))
        self._pending: Counter[bytes] = Counter()
        self._started: Counter[bytes] = Counter()
        self._adopted: set[str] = set()
        self._last_id = 0  # of the events that were there before
        if not dry_run:
            # Two at once would each find the events missing.
            store.shared_values.lock(session, "import", "import")
        self._now = store.now(session)
        self._rows = store.hooks.read(session)

    def run(self) -> Report:
        self._count_existing()
        missing = self._missing()
        while batch := list(islice(missing, _BATCH)):
            if not self._dry_run:
                self._transfers.add(self._session, [(entry.event, entry.attempt) for entry in batch])
        groups = self._missing_groups()
        self._report.groups = len(groups)
        if not self._dry_run and (groups or self._staged.has_ties):
            self._tie(groups)
        self._pause()
        return self._report

    def _pause(self) -> None:
        hooks = sorted({hook for hook in self._staged.paused if hook not in self._rows or not self._rows[hook].paused})
        keys = sorted(set(self._staged.paused_keys) - self._store.hooks.paused_keys(self._session))
        self._report.paused, self._report.paused_keys = hooks, len(keys)
        for hook, key in [] if self._dry_run else [*((hook, None) for hook in hooks), *keys]:
            self._store.hooks.set_paused(self._session, hook, key, True)

    def _missing_groups(self) -> dict[int, NewGroup]:
        groups = self._staged.groups
        stored = self._transfers.groups_made_at(self._session, {group.created_at for group in groups.values()})
        present = Counter(_group_fingerprint(row, NewEvent(**json.loads(row.summary))) for row in stored)
        return {
            id_: group for id_, group in groups.items() if not _take(present, _group_fingerprint(group, group.then))
        }

    def _tie(self, groups: dict[int, NewGroup]) -> None:
        """Gives the new attempts their event and their checkpoint, and the new groups their members and summaries."""
        session, transfers = self._session, self._transfers
        schedules, attempts, members, summaries = {}, {}, defaultdict(list), {}
        for entry, row in self._with_rows():
            event = entry.event.hook, entry.event_id
            if row.recurs:
                schedules[event] = row.id
                continue
            if row.id > self._last_id and entry.event_id is not None:
                attempts[row.id] = event
            if row.id > self._last_id and entry.checkpoint is not None:
                transfers.add_checkpoint(session, row.id, row.retry_of, entry.checkpoint)
            for group_id in entry.groups:
                members[group_id].append(row.event_id)
            summaries[entry.summary_of] = row.event_id
        for attempt, event in attempts.items():
            if event in schedules:
                self._store.events.change(session, attempt, origin_id=schedules[event])
        for group_id, group in groups.items():
            transfers.add_group(session, group, sorted(set(members[group_id])), summaries.get(group_id))

    def _with_rows(self) -> Iterator[tuple[Entry, _Row]]:
        """Each entry for which a pending event stands by now, with that event."""
        rows: dict[bytes, deque[_Row]] = defaultdict(deque)
        for row in self._transfers.events(self._session):
            with suppress(ValueError):
                if row.hook in self._staged.hooks:
                    found = _Row(row.id, row.origin_id or row.id, row.retry_of, row.recurrence is not None)
                    rows[_identity(row, bool(row.retry_of), row.declaration)].append(found)
        for entry in self._staged:
            if alike := rows.get(_identity(entry.event, entry.attempt.retry, entry.declaration)):
                yield entry, alike.popleft()

    def _count_existing(self) -> None:
        """Events before runs, so that one which is claimed meanwhile is seen as the one or the other."""
        for row in self._transfers.events(self._session):
            self._last_id = row.id
            if row.hook in self._staged.hooks and row.declaration is None:
                with suppress(ValueError):  # A corrupt row stands for nothing.
                    self._pending.update(_fingerprints(row, bool(row.retry_of)))
        for hook in self._staged.hooks:
            for row in self._transfers.runs(self._session, hook, self._staged.earliest or 0):
                with suppress(ValueError):
                    self._started[_occurrence(row)] += 1

    def _missing(self) -> Iterator[Entry]:
        # Exact matches are paired off first. Of two daily events, the one that the store lacks is then the one added.
        unmatched = bytearray()
        for entry in self._staged:
            fingerprints = [] if self._is_declared(entry) else _fingerprints(entry.event, entry.attempt.retry)
            unmatched.append(not (fingerprints and _take(self._pending, *fingerprints)))
        for entry, is_unmatched in zip(self._staged, unmatched, strict=True):
            event = entry.event
            if self._is_declared(entry):
                self._adopt(entry)
            elif not is_unmatched or _take(self._pending, _fingerprints(event, entry.attempt.retry)[-1]):
                self._report.present += 1
            elif (due_at := self._next_due(event)) is None:
                self._report.ran += 1
            else:
                self._count(due_at)
                yield entry._replace(event=event._replace(due_at=due_at))

    def _next_due(self, event: NewEvent) -> int | None:
        """An occurrence that has started in this store does not start again."""
        if not self._started or not _take(self._started, _occurrence(event)):
            return event.due_at
        return load_recurrence(event.recurrence).following(event.due_at, self._now) if event.recurrence else None

    def _is_declared(self, entry: Entry) -> bool:
        """WP-CLI's list cannot say so; there, any event that the declared one would double counts."""
        event = entry.event
        if not self._staged.from_wordpress or event.recurrence is None or event.args != "[]":
            return entry.declaration is not None
        if event.hook in self._known:
            return self._known[event.hook].schedule is not None
        return event.hook in self._rows and self._rows[event.hook].pending is not None

    def _adopt(self, entry: Entry) -> None:
        """Makes the entry its hook's declared event, unless there is one. The next boot checks it against the code."""
        store, session, event = self._store, self._session, entry.event
        identity = entry.declaration or load_recurrence(event.recurrence).identity()
        if (known := self._known.get(event.hook)) and identity != (known.schedule and known.schedule.identity()):
            self._report.warnings[f"declared {event.hook}"] = (
                f"the file has {load_recurrence(event.recurrence)} for hook {event.hook!r}, but the code "
                f"declares {known.schedule or 'no schedule'}, and the code decides"
            )
        if not self._dry_run:
            store.hooks.lock(session, event.hook)  # Against a process that is booting.
        if event.hook in self._adopted or self._transfers.has_declared_event(session, event.hook):
            self._report.declared += 1
        elif (due_at := self._next_due(event)) is None:
            self._report.ran += 1
        else:
            self._adopted.add(event.hook)
            self._count(due_at)
            if not self._dry_run:
                added = store.saves.add(session, event._replace(due_at=due_at))
                store.hooks.change(session, event.hook, event_id=added.id, declaration=identity)

    def _count(self, due_at: int) -> None:
        self._report.added += 1
        self._report.due += due_at <= self._now


def _fingerprints(event: Any, retry: bool) -> list[bytes]:
    """What a pending event shares with its entry: the most exact match first, the loosest last."""
    if event.event_key is not None and not retry:
        return [_fingerprint("key", event.hook, event.event_key)]
    if event.recurrence is None:
        return [_occurrence(event)]
    # Not its due time, which moves on.
    recurrence = load_recurrence(event.recurrence)
    series = _fingerprint("series", event.hook, *_arguments(event), recurrence.identity())
    return (
        [_fingerprint(series.hex(), event.due_at % recurrence.micros), series]
        if isinstance(recurrence, Interval)
        else [series]
    )


def _identity(event: Any, retry: bool, declaration: str | None) -> bytes:
    return _fingerprints(event, retry)[0] if declaration is None else _fingerprint("declared", event.hook)


def _group_fingerprint(group: Any, then: NewEvent) -> bytes:
    return _fingerprint("group", group.created_at, *_arguments(then))


def _occurrence(event: Any) -> bytes:
    return _fingerprint("occurrence", event.hook, *_arguments(event), event.event_key, event.due_at, event.attempt)


def _arguments(event: Any) -> tuple[Any, Any]:
    return json.loads(event.args), json.loads(event.kwargs)


def _fingerprint(*parts: object) -> bytes:
    return hashlib.blake2b(canonical(parts).encode(), digest_size=15).digest()


def _take(counts: Counter[bytes], *fingerprints: bytes) -> bool:
    if not all(counts[fingerprint] for fingerprint in fingerprints):
        return False
    counts.subtract(fingerprints)
    return True
