"""Pages of events and runs for people to look through. Rows come as they are stored, corrupt or not.

No index serves a search for text, so it reads a batch of rows at a time, and says where it stopped.
"""

import json
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from scheduler.store.base import StoreBase
from scheduler.store.connection.session import Session
from scheduler.store.events import not_cancelled

PREVIEW = 200  # characters of arguments in a list
SCAN_SECONDS = 0.35
_FIRST_BATCH = 1000
_LARGEST_BATCH = 32_000
_FEW = 5000

Condition = sa.ColumnElement[bool]


class Page(NamedTuple):
    rows: list[Any]
    rest: Any = None  # the last row that was dealt with, if more may follow
    stopped: bool = False  # time ran out before the page was full


def batch_sizes() -> Iterator[int]:
    """How many rows to read next, until time is up. They start short, as rows may be large."""
    size, deadline = _FIRST_BATCH, time.monotonic() + SCAN_SECONDS
    while True:
        began = time.monotonic()
        yield size
        if (now := time.monotonic()) >= deadline:
            return
        fitting = int(size * (deadline - now) / max(now - began, 0.001))
        size = max(_FIRST_BATCH, min(fitting, 2 * size, _LARGEST_BATCH))


class Browsing:
    def __init__(self, store: StoreBase) -> None:
        self._store = store
        self._events, self._runs = store.tables.events, store.tables.runs

    def hook_names(self, session: Session) -> set[str]:
        """Those that a trigger has known, or that have run."""
        tables = self._store.tables
        names = sa.union(sa.select(tables.hooks.c.name), sa.select(tables.tallies.c.hook))
        return set(map(str, session.execute(names).scalars()))

    def event(self, session: Session, event_id: int) -> Any:
        return session.execute(self._listed_events().where(self._events.c.id == event_id)).first()

    def declared_events(self, session: Session) -> list[Any]:
        hooks = self._store.tables.hooks
        return list(session.execute(self._listed_events().join(hooks, hooks.c.event_id == self._events.c.id)))

    def run(self, session: Session, run_id: int) -> Any:
        return session.execute(sa.select(self._runs).where(self._runs.c.id == run_id)).first()

    def neighbours(self, session: Session, run: Any) -> tuple[Any, Any]:
        """The hook's runs just before and just after this one."""
        runs = self._runs
        query = sa.select(runs.c.id, runs.c.status, runs.c.started_at, runs.c.finished_at)
        query = query.where(runs.c.hook == run.hook).limit(1)
        before = session.execute(query.where(runs.c.id < run.id).order_by(runs.c.id.desc())).first()
        return before, session.execute(query.where(runs.c.id > run.id).order_by(runs.c.id)).first()

    def retry_due(self, session: Session, run: Any) -> Any:
        """When the retry that the hook's policy queued for this run is due, if it is still pending."""
        events = self._events
        query = sa.select(events.c.due_at).where(
            events.c.hook == run.hook, events.c.event_key == run.event_key, events.c.retry_of == run.id
        )
        query = query.where(events.c.retry_of != sa.literal_column("0"))  # Lets SQLite use its partial index.
        return session.execute(query.where(not_cancelled(self._store.tables))).scalar()

    def events(
        self, session: Session, *, hook: str | None, words: Sequence[str], after: tuple[int, int] | None, size: int
    ) -> Page:
        """By due time."""
        events, found = self._events, list[Any]()
        place = (events.c.due_at, events.c.id)
        indexed = [] if hook is None else [events.c.hook == hook]
        wanted = [_mentions(self._store, word, events) for word in words]
        edge = None
        for batch_size in batch_sizes():
            ahead = indexed if after is None else [*indexed, self._store.dialect.after(place, after)]
            query = self._listed_events().where(*ahead, *wanted).order_by(*place)
            if wanted:
                edge = session.execute(
                    sa.select(*place).where(*ahead).order_by(*place).offset(batch_size).limit(1)
                ).first()
            if edge is not None:
                # Spelled out, so that the index stops there even if a whole backlog has one due time.
                same = (events.c.due_at == edge.due_at) & (events.c.id <= edge.id)
                query = query.where(events.c.due_at <= edge.due_at, (events.c.due_at < edge.due_at) | same)
            found += session.execute(query.limit(size + 1 - len(found)))
            if len(found) > size:
                return Page(found[:size], found[size - 1])
            if edge is None:
                return Page(found)
            after = (edge.due_at, edge.id)
        return Page(found, edge, stopped=True)

    def runs(
        self,
        session: Session,
        *,
        hook: str | None,
        status: str | None,
        words: Sequence[str],
        before: int | None,
        size: int,
    ) -> Page:
        """Newest first."""
        runs, found = self._runs, list[Any]()
        indexed = [] if hook is None else [runs.c.hook == hook]
        wanted = [_mentions(self._store, word, runs, runs.c.error, runs.c.host) for word in words]
        order: sa.ColumnElement[int] = runs.c.id
        if status is not None:
            # The status's index is in id order only within a hook. Few runs can be sorted; many are soon met.
            if hook is not None:
                indexed.append(runs.c.status == status)
            elif self._are_few(session, status):
                indexed, order = [runs.c.status == status], runs.c.id + 0
            else:
                wanted.append(runs.c.status + "" == status)
        edge = None
        for batch_size in batch_sizes():
            ahead = indexed if before is None else [*indexed, order < before]
            query = self._listed_runs().where(*ahead, *wanted).order_by(order.desc())
            if wanted:
                ids = sa.select(runs.c.id).where(*ahead).order_by(order.desc())
                edge = session.execute(ids.offset(batch_size).limit(1)).first()
            if edge is not None:
                query = query.where(order >= edge.id)
            found += session.execute(query.limit(size + 1 - len(found)))
            if len(found) > size:
                return Page(found[:size], found[size - 1])
            if edge is None:
                return Page(found)
            before = edge.id
        last = sa.select(runs.c.id, runs.c.started_at).where(runs.c.id <= before).order_by(runs.c.id.desc())
        return Page(found, session.execute(last.limit(1)).first(), stopped=True)

    def _are_few(self, session: Session, status: str) -> bool:
        having = sa.select(self._runs.c.id).where(self._runs.c.status == status)
        return session.execute(having.offset(_FEW).limit(1)).first() is None

    def _listed_events(self) -> "sa.Select[*tuple[Any, ...]]":
        events = self._events
        plain = events.c[
            "id", "hook", "due_at", "recurrence", "event_key", "attempt", "retry_of", "priority", "lock_name"
        ]
        return sa.select(*plain, *_previews(events)).where(not_cancelled(self._store.tables))

    def _listed_runs(self) -> "sa.Select[*tuple[Any, ...]]":
        runs = self._runs
        plain = runs.c["id", "hook", "status", "due_at", "started_at", "finished_at", "attempt", "error"]
        return sa.select(*plain, *_previews(runs))


def _previews(table: sa.Table) -> list[sa.Label[Any]]:
    return [sa.func.substr(table.c[name], 1, PREVIEW + 1).label(name) for name in ("args", "kwargs")]


def _mentions(store: StoreBase, word: str, table: sa.Table, *texts: sa.ColumnElement[str]) -> Condition:
    # Databases agree only on the case of ASCII letters, and know nothing of letters that JSON has escaped.
    spellings = {word} if word.isascii() else {word, word.lower(), word.upper(), word.title()}
    escaped = {json.dumps(spelling)[1:-1] for spelling in spellings}
    escaped |= {spelling.replace('\\"', '"') for spelling in escaped}
    names = [sa.cast(table.c[name], sa.String) for name in ("hook", "event_key", "lock_name")]  # Bytes on MySQL.
    pairs = [(column, store.storable(spelling)) for column in (*names, *texts) for spelling in sorted(spellings)]
    pairs += [(column, spelling) for column in (table.c.args, table.c.kwargs) for spelling in sorted(escaped)]
    return sa.or_(*(column.icontains(spelling, autoescape=True) for column, spelling in pairs))
