"""Pages of events and runs for people to look through. Rows come as they are stored, corrupt or not.

No index serves a search for text, so it reads a batch of rows at a time, and says where it stopped.
"""

import json
import re
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from scheduler.operations.reports.overview import hooks_with_events
from scheduler.store.base import StoreBase
from scheduler.store.conditions import not_cancelled
from scheduler.store.connection.session import Session
from scheduler.store.failures import Failures

PREVIEW = 200  # characters of arguments in a list
SCAN_SECONDS = 0.15
_FIRST_BATCH = 1000
_LARGEST_BATCH = 32_000
_FEW = 5000

Condition = sa.ColumnElement[bool]


class Filter(NamedTuple):
    hook: str | None = None
    key: str | None = None
    lock_name: str | None = None
    words: Sequence[str] = ()
    status: str | None = None  # of runs
    given_up: bool = False  # of runs
    exact: bool = False  # Its numbers must not be part of longer ones.
    skip: Sequence[int] = ()

    @property
    def numbers(self) -> list[str]:
        """The words that begin or end with a digit, such as 4711 and order:4711."""
        plain = (word for word in self.words if re.fullmatch(r"[\w:./@#-]+", word, re.ASCII))
        return [word for word in plain if word[0].isdigit() or word[-1].isdigit()]


def version_of(event: Any) -> str:
    """Changes when the event is replaced or moved, but not when a recurring one merely goes on to its next time."""
    if event.recurrence is None:
        return str(event.revision)
    shown = (event.digest, str(event.kwargs)[:PREVIEW], event.recurrence, event.priority, event.lock_name)
    return f"{zlib.crc32(ascii(shown).encode()):x}"


class Page(NamedTuple):
    rows: list[Any]
    rest: Any = None  # the last row that was dealt with, if more may follow
    stopped: bool = False  # time ran out before the page was full


def batch_sizes(share: float = 1) -> Iterator[int]:
    """How many rows to read next, until time is up. They start short, as rows may be large."""
    size, deadline = _FIRST_BATCH, time.monotonic() + share * SCAN_SECONDS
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

    def these_events(self, session: Session, ids: Sequence[int]) -> list[Any]:
        return list(session.execute(self._listed_events().where(self._events.c.id.in_(ids)))) if ids else []

    def declared_events(self, session: Session) -> list[Any]:
        # For a join, SQLite may read every event.
        declared = self._store.tables.hooks.c.event_id
        return self.these_events(session, session.execute(sa.select(declared).where(declared > 0)).scalars().all())

    def run(self, session: Session, run_id: int) -> Any:
        return session.execute(sa.select(self._runs).where(self._runs.c.id == run_id)).first()

    def events(self, session: Session, *, wanted: Filter, after: tuple[int, int] | None, size: int) -> Page:
        """By due time."""
        events, found = self._events, list[Any]()
        place: tuple[Any, Any] = (events.c.due_at, events.c.id)
        indexed, scanned = self._conditions(wanted, events)
        if wanted.key is not None:
            # The key's index begins with the hook. Few events have one key, so they are sorted afterwards.
            hooks = [wanted.hook] if wanted.hook else list(hooks_with_events(session, events))
            indexed += [events.c.hook.in_(hooks), events.c.event_key == wanted.key]
            place = (events.c.due_at + 0, events.c.id)
        if wanted.lock_name is not None:
            indexed.append(events.c.lock_name == wanted.lock_name)
        edge = None
        for batch_size in batch_sizes(0.5 if wanted.numbers else 1):
            ahead = indexed if after is None else [*indexed, self._store.dialect.after(place, after)]
            query = self._listed_events().where(*ahead, *scanned).order_by(*place)
            if scanned:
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

    def runs(self, session: Session, *, wanted: Filter, before: int | None, size: int) -> Page:
        """Newest first."""
        runs = self._runs
        indexed, scanned = self._conditions(wanted, runs, runs.c.error, runs.c.host)
        if wanted.lock_name is not None:
            scanned.append(runs.c.lock_name == wanted.lock_name)
        if wanted.key is not None:
            indexed.append(runs.c.event_key == wanted.key)
        if not wanted.given_up:
            return self._runs_page(session, wanted, indexed, scanned, before, size)
        if wanted.status is not None:
            indexed.append(runs.c.status + "" == wanted.status)
        if before is not None:
            indexed.append(runs.c.id + 0 < before)
        failures = Failures(self._store)
        page = self._page_among(session, failures.candidates(session, *indexed), scanned, size)
        superseded = failures.later_successes(session, [run.id for run in page.rows])
        return page._replace(rows=[run for run in page.rows if run.id not in superseded])

    def _page_among(
        self, session: Session, batches: Iterator[Sequence[Any]], scanned: list[Condition], size: int
    ) -> Page:
        runs, found, deadline = self._runs, list[Any](), time.monotonic() + SCAN_SECONDS
        query = self._listed_runs().where(*scanned).order_by(runs.c.id.desc())
        for batch in batches:
            found += session.execute(query.where(runs.c.id.in_([run.id for run in batch])).limit(size + 1 - len(found)))
            if len(found) > size:
                return Page(found[:size], found[size - 1])
            if scanned and time.monotonic() > deadline:
                return Page(found, batch[-1], stopped=True)
        return Page(found)

    def _runs_page(
        self,
        session: Session,
        wanted: Filter,
        indexed: list[Condition],
        scanned: list[Condition],
        before: int | None,
        size: int,
    ) -> Page:
        runs, found, hook, status = self._runs, list[Any](), wanted.hook, wanted.status
        order: sa.ColumnElement[int] = runs.c.id
        if status is not None:
            # The status's index is in id order only within a hook. Few runs can be sorted; many are soon met.
            if hook is not None:
                indexed.append(runs.c.status == status)
            elif self._are_few(session, status):
                indexed, order = [*indexed, runs.c.status == status], runs.c.id + 0
            else:
                scanned.append(runs.c.status + "" == status)
        edge = None
        for batch_size in batch_sizes(0.5 if wanted.numbers else 1):
            ahead = indexed if before is None else [*indexed, order < before]
            query = self._listed_runs().where(*ahead, *scanned).order_by(order.desc())
            if scanned:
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

    def _conditions(
        self, wanted: Filter, table: sa.Table, *texts: sa.ColumnElement[str]
    ) -> tuple[list[Condition], list[Condition]]:
        """Those that an index serves, and those that need a scan."""
        scanned = [_mentions(self._store, word, table, *texts) for word in wanted.words]
        if wanted.exact:
            # CASE keeps the costly test for the rows that passed the cheap one.
            whole = sa.and_(*(_has_whole(word, table, *texts) for word in wanted.numbers))
            scanned = [sa.case((sa.and_(*scanned), sa.case((whole, 1), else_=0)), else_=0) == 1]
        if wanted.skip:
            scanned.append((table.c.id + 0).not_in(wanted.skip))
        return [] if wanted.hook is None else [table.c.hook == wanted.hook], scanned

    def _are_few(self, session: Session, status: str) -> bool:
        having = sa.select(self._runs.c.id).where(self._runs.c.status == status)
        return session.execute(having.offset(_FEW).limit(1)).first() is None

    def _listed_events(self) -> "sa.Select[*tuple[Any, ...]]":
        events = self._events
        plain = events.c[
            "id",
            "hook",
            "due_at",
            "recurrence",
            "event_key",
            "attempt",
            "retry_of",
            "priority",
            "lock_name",
            "revision",
            "digest",
        ]
        return sa.select(*plain, *_previews(events)).where(not_cancelled(self._store.tables))

    def _listed_runs(self) -> "sa.Select[*tuple[Any, ...]]":
        runs = self._runs
        plain = runs.c["id", "hook", "status", "due_at", "started_at", "finished_at", "attempt", "error"]
        return sa.select(
            *plain, *runs.c["event_key", "lock_name", "retry_delay", "resolution", "verdict"], *_previews(runs)
        )


def _previews(table: sa.Table) -> list[sa.Label[Any]]:
    return [sa.func.substr(table.c[name], 1, PREVIEW + 1).label(name) for name in ("args", "kwargs")]


def _has_whole(word: str, table: sa.Table, *texts: sa.ColumnElement[str]) -> Condition:
    pattern = f"(^|[^0-9a-z]){word.lower().replace('.', '[.]')}([^0-9a-z]|$)"
    names = [sa.cast(table.c[name], sa.String) for name in ("hook", "event_key", "lock_name")]
    columns = (*names, table.c.args, table.c.kwargs, *texts)
    return sa.or_(*(sa.func.lower(column).regexp_match(pattern) for column in columns))


def _mentions(store: StoreBase, word: str, table: sa.Table, *texts: sa.ColumnElement[str]) -> Condition:
    # Databases agree only on the case of ASCII letters, and know nothing of letters that JSON has escaped.
    spellings = {word} if word.isascii() else {word, word.lower(), word.upper(), word.title()}
    escaped = {json.dumps(spelling)[1:-1] for spelling in spellings}
    escaped |= {spelling.replace('\\"', '"') for spelling in escaped}
    names = [sa.cast(table.c[name], sa.String) for name in ("hook", "event_key", "lock_name")]  # Bytes on MySQL.
    pairs = [(column, store.storable(spelling)) for column in (*names, *texts) for spelling in sorted(spellings)]
    pairs += [(column, spelling) for column in (table.c.args, table.c.kwargs) for spelling in sorted(escaped)]
    return sa.or_(*(column.icontains(spelling, autoescape=True) for column, spelling in pairs))
