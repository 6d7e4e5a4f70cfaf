"""Pages of events and runs for people to look through. Rows come as they are stored, corrupt or not.

No index serves a search for text, so it reads a batch of rows at a time, and says where it stopped.
"""

import time
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import sqlalchemy as sa

from scheduler.domain.limits import NAME_LENGTH
from scheduler.domain.times import LAST_INSTANT, MINUTE
from scheduler.operations.reports.overview import hooks_with_events
from scheduler.operations.reports.search import Condition, Period, Search, Word
from scheduler.store.base import StoreBase
from scheduler.store.conditions import is_held, is_paused, not_cancelled, unpaused
from scheduler.store.connection.session import Session
from scheduler.store.dialects.base import chunks
from scheduler.store.failures import Failures

PREVIEW = 200  # characters of arguments in a list
SCAN_SECONDS = 0.15
_FIRST_BATCH = 1000
_LARGEST_BATCH = 32_000
_FEW = 5000
_END_OF_OUTPUT = 1000  # characters in which a list looks for the last line
# A claim takes its start time before it waits for the database, so ids may lag by as long as that wait.
DISORDER = MINUTE


class Filter(NamedTuple):
    hook: str | None = None
    key: str | None = None
    lock_name: str | None = None
    words: Sequence[Word] = ()
    period: Period | None = None  # in which an event is due, or a run began
    status: str | None = None  # of runs
    given_up: bool = False  # of runs
    names_the_work: bool = False  # The words must be in the key or the arguments.
    row_id: int | None = None
    skip: Sequence[int] = ()

    @property
    def share(self) -> float:
        """Of a page's time. With words, a page scans twice: first for the best matches."""
        return 0.5 if self.words else 1

    def best_matches(self) -> Iterator["Filter"]:
        """Narrower filters, for the rows that go to the top. Where an index serves one, its rows may be of any age."""
        if not self.words:
            return
        first, day = self.words[0], next((word.day for word in self.words if word.day), None)
        # No index finds a key or an id among the runs that were given up.
        is_one_word = len(self.words) == 1 and not self.given_up
        if is_one_word and self.key is None and first.text.isascii() and len(first.text) <= NAME_LENGTH:
            yield self._replace(key=first.text)
        yield self._replace(period=day) if day and not self.period else self._replace(names_the_work=True)
        if is_one_word and first.row_id is not None:
            yield self._replace(row_id=first.row_id)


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
        self._events = store.tables.events
        self._runs = runs = store.tables.runs
        # Passes over a start time that is plainly corrupt, which would mislead a bisection.
        sound = sa.select(runs.c.id, runs.c.started_at).where(runs.c.started_at.between(1, LAST_INSTANT))
        self._next_run = sound.where(runs.c.id >= sa.bindparam("start")).order_by(runs.c.id).limit(1)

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

    def paused_keys(self, session: Session, hook: str, most: int) -> Sequence[str]:
        pauses = self._store.tables.paused_keys
        query = sa.select(pauses.c.event_key).where(pauses.c.hook == hook).order_by(pauses.c.event_key)
        return session.execute(query.limit(most)).scalars().all()

    def count_paused_keys(self, session: Session) -> Counter[str]:
        """By hook."""
        hook = self._store.tables.paused_keys.c.hook
        return Counter({name: n for name, n in session.execute(sa.select(hook, sa.func.count()).group_by(hook)) if n})

    def these_runs(self, ids: Sequence[int]) -> Iterator[Any]:
        """Each also says whether it is ``unpaused``: neither its hook nor its key is paused."""
        runs = self._runs
        query = self._listed_runs().add_columns(unpaused(self._store.tables, runs).label("unpaused"))
        for some in chunks(sorted(ids, reverse=True), _FIRST_BATCH):
            with self._store.session() as session:
                rows = session.execute(query.where(runs.c.id.in_(some)).order_by(runs.c.id.desc())).all()
            yield from rows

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
        if wanted.period is not None:
            indexed.append(place[0].between(*wanted.period))
        edge = None
        for batch_size in batch_sizes(wanted.share):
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
        indexed, scanned = self._conditions(wanted, runs)
        if wanted.lock_name is not None:
            scanned.append(runs.c.lock_name == wanted.lock_name)
        if wanted.key is not None:
            indexed.append(runs.c.event_key == wanted.key)
        if wanted.period is not None:
            since, until = wanted.period
            low, high = self.first_run_id(session, since - DISORDER), self.first_run_id(session, until + DISORDER)
            indexed += [runs.c.id.between(low, high), runs.c.started_at.between(since, until)]
        if not wanted.given_up:
            return self._runs_page(session, wanted, indexed, scanned, before, size)
        if wanted.status is not None:
            indexed.append(runs.c.status + "" == wanted.status)
        if before is not None:
            indexed.append(runs.c.id + 0 < before)
        failures = Failures(self._store)
        page = self._page_among(session, failures.candidates(session, *indexed), scanned, size, wanted.share)
        superseded = failures.later_successes(session, [run.id for run in page.rows])
        return page._replace(rows=[run for run in page.rows if run.id not in superseded])

    def places_matched(
        self, session: Session, table: sa.Table, words: Sequence[Word], ids: Collection[int]
    ) -> dict[int, list[str]]:
        """For each of these events or runs, where the words are."""
        if not (words and ids):
            return {}
        places = Search(self._store, table, words).places()
        query = sa.select(table.c.id, *(sa.case((has, 1), else_=0) for has in places.values()))
        rows = session.execute(query.where(table.c.id.in_(ids)))
        return {row_id: list(compress(places, flags)) for row_id, *flags in rows}

    def outputs(self, session: Session, run_ids: Collection[int], whole: Collection[int]) -> dict[int, str]:
        """The end of what each of these runs has printed, or all of it for those in ``whole``."""
        details = self._store.tables.run_details
        output, length = details.c.output, sa.func.char_length(details.c.output)
        is_cut = (length > _END_OF_OUTPUT) & details.c.run_id.not_in(whole)
        text = sa.case((is_cut, sa.func.substr(output, length - _END_OF_OUTPUT)), else_=output)
        query = sa.select(details.c.run_id, text).where(details.c.run_id.in_(run_ids), output.is_not(None))
        return {row[0]: str(row[1]) for row in session.execute(query)}

    def first_run_id(self, session: Session, instant: int) -> int:
        """The id from which runs began at this instant or later. Ids rise with start times, so it bisects them."""
        low, high = 0, (session.execute(sa.select(sa.func.max(self._runs.c.id))).scalar() or 0) + 1
        while low < high:
            middle = (low + high) // 2
            run = self.first_run_from(session, middle)
            if run is None or run.started_at >= instant:
                high = middle
            else:
                low = min(run.id + 1, high)
        return low

    def first_run_from(self, session: Session, run_id: int) -> Any:
        return session.execute(self._next_run, {"start": run_id}).first()

    def _page_among(
        self, session: Session, batches: Iterator[Sequence[Any]], scanned: list[Condition], size: int, share: float
    ) -> Page:
        runs, found, deadline = self._runs, list[Any](), time.monotonic() + share * SCAN_SECONDS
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
        for batch_size in batch_sizes(wanted.share):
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

    def _conditions(self, wanted: Filter, table: sa.Table) -> tuple[list[Condition], list[Condition]]:
        """Those that an index serves, and those that need a scan."""
        search = Search(self._store, table, wanted.words)
        scanned = [search.names_the_work()] if wanted.names_the_work else search.matches()
        if wanted.skip:
            scanned.append((table.c.id + 0).not_in(wanted.skip))
        exact = ((table.c.hook, wanted.hook), (table.c.id, wanted.row_id))
        return [column == value for column, value in exact if value is not None], scanned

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
            "waits",
        ]
        tables = self._store.tables
        kept_back = is_paused(tables).label("paused"), is_held(tables).label("held")
        return sa.select(*plain, *kept_back, *_previews(events)).where(not_cancelled(tables))

    def _listed_runs(self) -> "sa.Select[*tuple[Any, ...]]":
        runs = self._runs
        plain = runs.c["id", "hook", "status", "due_at", "started_at", "finished_at", "attempt", "error"]
        life = runs.c["origin_id", "occurrence_id", "missed", "verdict", "resolution"]
        return sa.select(*plain, *life, *runs.c["event_key", "lock_name", "token", "retry_delay"], *_previews(runs))


def _previews(table: sa.Table) -> list[sa.Label[Any]]:
    return [sa.func.substr(table.c[name], 1, PREVIEW + 1).label(name) for name in ("args", "kwargs")]
