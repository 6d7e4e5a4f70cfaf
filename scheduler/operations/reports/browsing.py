"""Pages of events and runs for people to look through. Rows come as they are stored, corrupt or not."""

import time
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import compress
from typing import Any

import sqlalchemy as sa

from scheduler.domain.model import Progress
from scheduler.operations.reports import scans
from scheduler.operations.reports.overview import hooks_with_events
from scheduler.operations.reports.scans import Order, Page, RunIds
from scheduler.operations.reports.search import Condition, Filter, Search, Word
from scheduler.store.base import StoreBase
from scheduler.store.conditions import is_held, is_paused, not_cancelled, unpaused
from scheduler.store.connection.session import Session
from scheduler.store.dialects.base import chunks
from scheduler.store.failures import Failures
from scheduler.store.runs import load_progress

PREVIEW = 200  # characters of arguments in a list
_IDS_AT_ONCE = 1000
_FEW = 5000
_END_OF_OUTPUT = 1000  # characters in which a list looks for the last line


def version_of(event: Any) -> str:
    """Changes when the event is replaced or moved, but not when a recurring one merely goes on to its next time."""
    if event.recurrence is None:
        return str(event.revision)
    shown = (event.digest, str(event.kwargs)[:PREVIEW], event.recurrence, event.priority, event.lock_name)
    return f"{zlib.crc32(ascii(shown).encode()):x}"


class Browsing:
    def __init__(self, store: StoreBase) -> None:
        self._store = store
        self._events = store.tables.events
        self._runs = store.tables.runs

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

    def these_runs(self, ids: Collection[int]) -> Iterator[Any]:
        """Each also says whether it is ``unpaused``: neither its hook nor its key is paused."""
        runs = self._runs
        query = self._listed_runs().add_columns(unpaused(self._store.tables, runs).label("unpaused"))
        for some in chunks(sorted(ids, reverse=True), _IDS_AT_ONCE):
            with self._store.session() as session:
                rows = session.execute(query.where(runs.c.id.in_(some)).order_by(runs.c.id.desc())).all()
            yield from rows

    def run(self, session: Session, run_id: int) -> Any:
        return session.execute(sa.select(self._runs).where(self._runs.c.id == run_id)).first()

    def events(self, session: Session, *, wanted: Filter, after: tuple[int, int] | None, size: int) -> Page:
        """By due time."""
        events = self._events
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

        def up_to(edge: Any) -> Condition:
            """Spelled out, so that the index stops there even if a whole backlog has one due time."""
            same = (events.c.due_at == edge.due_at) & (events.c.id <= edge.id)
            return sa.and_(events.c.due_at <= edge.due_at, (events.c.due_at < edge.due_at) | same)

        places = sa.select(place[0].label("due_at"), place[1]).where(*indexed).order_by(*place)
        listed = self._listed_events().where(*indexed).order_by(*place)
        order = Order(places, lambda start: self._store.dialect.after(place, tuple(start)), up_to)
        return order.page(session, listed, scanned, after, size, wanted.share)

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
            low, high = RunIds(self._store, session).around(since, until)
            indexed += [runs.c.id.between(low, high), runs.c.started_at.between(since, until)]
        read = self._given_up_page if wanted.given_up else self._runs_page
        return read(session, wanted, indexed, scanned, before, size)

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

    def progress(self, session: Session, run_ids: Collection[int]) -> dict[int, Progress | None]:
        details = self._store.tables.run_details
        query = sa.select(details.c.run_id, details.c.progress).where(details.c.run_id.in_(run_ids))
        return {run_id: load_progress(stored) for run_id, stored in session.execute(query)} if run_ids else {}

    def outputs(self, session: Session, run_ids: Collection[int], whole: Collection[int]) -> dict[int, str]:
        """The end of what each of these runs has printed, or all of it for those in ``whole``."""
        details = self._store.tables.run_details
        output, length = details.c.output, sa.func.char_length(details.c.output)
        is_cut = (length > _END_OF_OUTPUT) & details.c.run_id.not_in(whole)
        text = sa.case((is_cut, sa.func.substr(output, length - _END_OF_OUTPUT)), else_=output)
        query = sa.select(details.c.run_id, text).where(details.c.run_id.in_(run_ids), output.is_not(None))
        return {row[0]: str(row[1]) for row in session.execute(query)}

    def _given_up_page(
        self,
        session: Session,
        wanted: Filter,
        indexed: list[Condition],
        scanned: list[Condition],
        before: int | None,
        size: int,
    ) -> Page:
        runs = self._runs
        if wanted.status is not None:
            indexed.append(runs.c.status + "" == wanted.status)
        if before is not None:
            indexed.append(runs.c.id + 0 < before)
        failures, found = Failures(self._store), list[Any]()
        deadline = time.monotonic() + wanted.share * scans.SCAN_SECONDS
        query = self._listed_runs().where(*scanned).order_by(runs.c.id.desc())
        rest, stopped = None, False
        for batch in failures.candidates(session, *indexed):
            found += session.execute(query.where(runs.c.id.in_([run.id for run in batch])).limit(size + 1 - len(found)))
            if len(found) > size:
                found, rest = found[:size], found[size - 1]
                break
            if scanned and time.monotonic() > deadline:
                rest, stopped = batch[-1], True
                break
        superseded = failures.later_successes(session, [run.id for run in found])
        return Page([run for run in found if run.id not in superseded], rest, stopped)

    def _runs_page(
        self,
        session: Session,
        wanted: Filter,
        indexed: list[Condition],
        scanned: list[Condition],
        before: int | None,
        size: int,
    ) -> Page:
        runs, hook, status = self._runs, wanted.hook, wanted.status
        order: sa.ColumnElement[int] = runs.c.id
        if status is not None:
            # The status's index is in id order only within a hook. Few runs can be sorted; many are soon met.
            if hook is not None:
                indexed.append(runs.c.status == status)
            elif self._are_few(session, status):
                indexed, order = [*indexed, runs.c.status == status], runs.c.id + 0
            else:
                scanned.append(runs.c.status + "" == status)
        places = sa.select(runs.c.id).where(*indexed).order_by(order.desc())
        listed = self._listed_runs().where(*indexed).order_by(order.desc())
        newest_first = Order(places, lambda start: order < start[0], lambda edge: order >= edge.id)
        page = newest_first.page(session, listed, scanned, None if before is None else (before,), size, wanted.share)
        if not page.stopped:
            return page
        last = sa.select(runs.c.id, runs.c.started_at).where(runs.c.id <= page.rest.id).order_by(runs.c.id.desc())
        return page._replace(rest=session.execute(last.limit(1)).first())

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
        plain = events.c["id", "hook", "due_at", "recurrence", "event_key", "priority", "lock_name"]
        life = events.c["attempt", "retry_of", "waits", "revision", "digest"]
        tables = self._store.tables
        kept_back = is_paused(tables).label("paused"), is_held(tables).label("held")
        return sa.select(*plain, *life, *kept_back, *_previews(events)).where(not_cancelled(tables))

    def _listed_runs(self) -> "sa.Select[*tuple[Any, ...]]":
        runs = self._runs
        plain = runs.c["id", "hook", "status", "due_at", "started_at", "finished_at", "attempt", "error"]
        life = runs.c["origin_id", "occurrence_id", "missed", "verdict", "resolution"]
        return sa.select(*plain, *life, *runs.c["event_key", "lock_name", "token", "retry_delay"], *_previews(runs))


def _previews(table: sa.Table) -> list[sa.Label[Any]]:
    return [sa.func.substr(table.c[name], 1, PREVIEW + 1).label(name) for name in ("args", "kwargs")]
