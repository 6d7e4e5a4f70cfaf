"""Adding, editing and listing pending events."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from scheduler.domain import lifecycle
from scheduler.domain.arguments import digest, load_arguments, load_carried
from scheduler.domain.lifecycle import Timetable
from scheduler.domain.model import DEFAULT_PRIORITY, Event, IfExists
from scheduler.domain.recurrence import load_recurrence
from scheduler.domain.times import LAST_INSTANT, to_datetime
from scheduler.errors import EventExists, InvalidInput
from scheduler.store.base import StoreBase
from scheduler.store.conditions import cancelled_retries, is_paused, not_cancelled
from scheduler.store.connection.session import OwnSession, Session
from scheduler.store.dialects.base import chunks
from scheduler.store.raw_sql import RawSQL, placeholders
from scheduler.store.waiting_attempts import WORK, WaitingAttempts
from scheduler.system.logs import QuietLog

_UNIQUE = ("hook", "event_key", "retry_of")
_REPLACED = (*WORK, "due_at", "recurrence", "earlier", "planned_at", "created_at", "carried", "group_id")
# The order keeps PostgreSQL on the index of keys.
_KEY_IN_USE = """
SELECT {now}, (SELECT 1 FROM {events} {by_event_key} WHERE hook = ? AND event_key = ? ORDER BY retry_of LIMIT 1) = 1
              OR EXISTS (SELECT 1 FROM {paused_keys} WHERE hook = ? AND event_key = ?)"""
_BULK = 1000
_quiet = QuietLog()


class NewEvent(NamedTuple):
    """An event to store. But for ``max_delay``, the fields are columns, which schema.py explains."""

    hook: str
    due_at: int
    args: str
    kwargs: str
    digest: int
    recurrence: str | None = None
    event_key: str | None = None
    attempt: int = 1
    priority: int = DEFAULT_PRIORITY
    lock_name: str | None = None
    carried: str | None = None
    created_at: int | None = None
    planned_at: int | None = None
    earlier: str | None = None
    group_id: int | None = None
    max_delay: int | None = None

    def row(self) -> dict[str, Any]:
        return dict(zip(self._fields[:-1], self, strict=False))


def to_event(row: Any) -> Event:
    """Raises InvalidInput for a corrupt row."""
    return as_added(row.id, row, paused=bool(getattr(row, "paused", False)))


def as_added(event_id: int, row: Any, *, paused: bool = False) -> Event:
    args, kwargs = load_arguments(row.args, row.kwargs)
    if type(row.due_at) is not int or not 0 <= row.due_at <= LAST_INSTANT:
        raise InvalidInput(f"its due time {row.due_at!r} is out of range")
    recurrence = None if row.recurrence is None else timetable_of(row).recurrence
    options = row.event_key, row.attempt, row.priority, row.lock_name, paused, load_carried(row.carried)
    return Event(event_id, row.hook, args, kwargs, to_datetime(row.due_at), recurrence, *options)


def timetable_of(row: Any) -> Timetable:
    return Timetable.load(row.recurrence, row.due_at, row.earlier)


def readable(row: Any) -> Event | None:
    """One corrupt row must block nothing else."""
    try:
        return to_event(row)
    except InvalidInput as error:
        _quiet.log(row.hook, logging.ERROR, "event %s of hook %r is skipped: %s", row.id, row.hook, error)
        return None


def is_no_retry(events: sa.Table) -> sa.ColumnElement[bool]:
    """A snoozed first attempt comes back with the same number, so the number alone does not tell."""
    return (events.c.attempt == 1) & (events.c.retry_of == 0)


def visible_rows(
    store: StoreBase, session: Session, query: sa.Executable, own: sa.Executable | None = None
) -> list[Any]:
    """Rows by id: all that are committed, and the session's own.

    Changing rows by id, after a read that locks nothing, keeps a MySQL caller's transaction from locking
    gaps that other writers need. That read may come from an old snapshot, so a fresh one is added.
    ``own`` is then the part of the query that can find the session's own rows.
    """
    if not (session.lent and store.dialect.reads_from_snapshot):
        rows = list(session.execute(query))
    else:
        rows = list(session.execute(query if own is None else own))
        rows += session.run_blocking(lambda: store.read(lambda fresh: list(fresh.execute(query))))
    return sorted(set(rows), key=lambda row: row.id)


class Events:
    def __init__(self, store: StoreBase, sql: RawSQL, waiting: WaitingAttempts) -> None:
        self._sql = sql
        self._store = store
        self._waiting = waiting
        self._table = store.tables.events
        self._insert = self._table.insert()

    def add(self, session: Session, new: NewEvent, if_exists: IfExists = "keep", reserved: int | None = None) -> Event:
        if new.recurrence is None:
            self._store.on_stored(session, new.hook, new.due_at)
        row = new.row() if reserved is None else {"id": reserved, **new.row()}
        if new.event_key is None:
            key = session.execute(self._insert, row).inserted_primary_key
            assert key is not None
            return as_added(key[0], new)
        while True:
            keyed, paused = self._lock_keyed(session, new.hook, [new.event_key])
            held = keyed[new.event_key]
            if if_exists != "replace" and (holder := _holder(held, new)) is not None:
                if if_exists == "error":
                    raise key_taken(new.hook, new.event_key)
                return as_added(holder.id, holder, paused=bool(paused))
            if held and if_exists == "replace":
                self._lift_cancellations(session, keyed, [new])
                edited = self._replace(session, held, new, self._store.now(session))
                # A caller in autocommit mode holds no lock, so the event may have been claimed by now.
                if not held[0].retry_of:
                    if self._store_edit(session, held[0], edited):
                        return as_added(held[0].id, edited, paused=bool(paused))
                    continue
            event_id = self._store.dialect.insert_event(session, self._table, _UNIQUE, row)
            if event_id is not None:
                return as_added(event_id, new, paused=bool(paused))
            # Another writer has just committed this key; go round to see its event.

    def add_new(self, session: OwnSession, new: NewEvent, resolve: Callable[[int], NewEvent]) -> Event | None:
        """``add`` with no transaction, as is enough unless the key is in use or paused. Then it returns None.

        ``resolve`` gives the event its due time.
        """
        dialect = self._store.dialect
        for name in filter(None, (new.hook, new.event_key, new.lock_name)):
            dialect.encoding.check_name(name)
        query, names = ("SELECT {now}, 0", []) if new.event_key is None else (_KEY_IN_USE, [new.hook, new.event_key])
        [(now, in_use)] = self._sql.run(session, query, 2 * names).fetchall()
        if in_use:
            return None
        new = resolve(now if self._store.clock is None else self._store.now(session))
        if new.recurrence is None:
            self._store.on_stored(session, new.hook, new.due_at)
        row = {column: value for column, value in new.row().items() if value is not None}
        insert = f"INSERT INTO {{events}} ({', '.join(row)}) VALUES ({placeholders(row)}) {dialect.keep_event}"
        cursor = self._sql.run(session, insert, list(row.values()))
        if cursor.rowcount != 1:
            return None
        return as_added(cursor.fetchone()[0] if cursor.description else cursor.lastrowid, new)

    def add_many(self, session: Session, hook: str, events: Sequence[NewEvent], if_exists: IfExists) -> int:
        """Returns how many it added or replaced. The keys must differ."""
        stored = 0
        upsert = self._store.dialect.upsert(self._table, _UNIQUE, _REPLACED if if_exists == "replace" else ())
        for chunk in chunks(events, _BULK):
            keys = [new.event_key for new in chunk if new.event_key is not None]
            keyed = self._lock_keyed(session, hook, keys)[0] if keys else {}
            now, rows = self._store.now(session) if keyed else 0, []
            if if_exists == "replace":
                self._lift_cancellations(session, keyed, chunk)
            for new in chunk:
                held = keyed.get(new.event_key, [])
                if held and if_exists == "replace":
                    rows.append(self._replace(session, held, new, now).row())
                elif _holder(held, new) is None:
                    rows.append(new.row())
                elif if_exists == "error":
                    raise key_taken(hook, new.event_key)
            try:
                if rows:
                    session.execute(upsert if keys and if_exists != "error" else self._insert, rows)
            except sa.exc.IntegrityError:
                raise EventExists(f"another writer has just used one of these keys of hook {hook!r}") from None
            stored += len(rows)
            for due_at in {new.due_at for new in chunk if new.recurrence is None}:
                self._store.on_stored(session, hook, due_at)
        return stored

    def redeclare(self, session: Session, event_id: int, new: NewEvent) -> None:
        """``replace`` for a declared event, which the caller has locked. Its new time allows for its last run."""
        now = self._store.now(session)
        self.change(session, event_id, planned_at=None)
        held = [session.execute(sa.select(self._table).where(self._table.c.id == event_id)).one()]
        held += [row for row in self._waiting.of_event(session, event_id) if row.retry_of]
        self._store_edit(session, held[0], self._replace(session, held, new, now)._replace(planned_at=now))

    def planned_ahead(self, session: Session, hook: str, now: int) -> list[Any]:
        """The hook's events whose due time was worked out under a clock that was ahead."""
        events = self._table
        ahead = events.c.planned_at > now + lifecycle.CLOCK_TOLERANCE
        return list(session.execute(sa.select(events).where(events.c.hook == hook, events.c.due_at > now, ahead)))

    def change(self, session: Session, event_id: int, **values: Any) -> bool:
        return self._waiting.change(session, event_id, **values)

    def get(self, event_id: int) -> Event | None:
        query = self._listed().where(self._table.c.id == event_id)
        row = self._store.read(lambda session: session.execute(query).first())
        return None if row is None else to_event(row)

    def find(
        self,
        hook: str | None = None,
        *,
        key: str | None = None,
        args: Sequence[Any] | None = None,
        due_by: int | None = None,
        retries: bool = True,
    ) -> Iterator[Event]:
        """By due time. ``args`` needs ``hook``."""
        events, query = self._table, self._listed()
        if hook is not None:
            query = query.where(events.c.hook == hook)
            if args is not None:
                query = query.where(events.c.digest == digest(hook, args))
        if key is not None:
            query = query.where(events.c.event_key == key)
        if due_by is not None:
            query = query.where(events.c.due_at <= due_by)
        if not retries:
            query = query.where(is_no_retry(events))
        # + 0 keeps SQLite from reading all of a hook's events, in order, to find the few with a key.
        place = (events.c.due_at if hook is None or key is None else events.c.due_at + 0, events.c.id)
        rows = self._store.pages(
            query.order_by(*place), lambda row: self._store.dialect.after(place, (row.due_at, row.id))
        )
        return filter(None, map(readable, rows))

    def count(self, due_by: int | None = None) -> dict[str, int]:
        """For each hook that has any."""
        events = self._table
        query = sa.select(events.c.hook, sa.func.count()).where(not_cancelled(self._store.tables))
        if due_by is not None:
            query = query.where(events.c.due_at <= due_by)
        with self._store.session() as session:
            return {row[0]: row[1] for row in session.execute(query.group_by(events.c.hook))}

    def _listed(self) -> "sa.Select[*tuple[Any, ...]]":
        tables = self._store.tables
        return sa.select(self._table, is_paused(tables).label("paused")).where(not_cancelled(tables))

    def _replace(self, session: Session, held: Sequence[Any], new: NewEvent, now: int) -> NewEvent:
        """Deals with the attempts that wait, and returns the event as it is to be stored."""
        old = None if held[0].retry_of else held[0]
        waiting = [row for row in held if row.retry_of]
        if old is None or old.recurrence is None or new.recurrence is None or readable(old) is None:
            self._waiting.remove(session, [row.id for row in waiting])
            if old is not None and old.group_id is not None:  # The row goes on, but as another occurrence.
                session.execute(self._store.tables.members.delete().filter_by(event_id=old.id))
            first_at = old.created_at if old is not None and old.recurrence is None else None
            first_at = first_at or new.created_at or now
            return new._replace(due_at=lifecycle.debounced(new.due_at, first_at, new.max_delay), created_at=first_at)
        timed, ran_until = new.planned_at is None, old.planned_at or 0
        timetable = lifecycle.edit(
            timetable_of(old), load_recurrence(new.recurrence), new.due_at, timed=timed, ran_until=ran_until, now=now
        )
        # A time that is new cannot be one that a wrong clock has left behind.
        planned_at = old.planned_at if timetable.due_at == old.due_at else old.planned_at and min(old.planned_at, now)
        edited = new._replace(
            recurrence=timetable.recurrence.dumps(),
            due_at=timetable.due_at,
            earlier=timetable.dump_earlier(),
            planned_at=planned_at,
        )
        self._waiting.follow(session, edited, [row for row in waiting if row.origin_id == old.id], now)
        return edited

    def _lift_cancellations(self, session: Session, keyed: dict[str, list[Any]], saved: Sequence[NewEvent]) -> None:
        """An event may get arguments back that were cancelled. The note of that would stop all of their retries."""
        tables, notes = self._store.tables, self._store.tables.cancellations
        rows = ((row, new) for new in saved for row in keyed.get(new.event_key or "", ()))
        if not (digests := {row.id: new.digest for row, new in rows if not row.retry_of and row.digest != new.digest}):
            return
        for note in session.execute(sa.select(notes).where(notes.c.origin_id.in_(digests))).all():
            if note.digest == digests[note.origin_id]:
                hidden = cancelled_retries(tables).where(self._table.c.origin_id == note.origin_id)
                self._waiting.remove(session, session.execute(hidden).scalars().all())
                session.execute(notes.delete().where(notes.c.id == note.id))

    def _store_edit(self, session: Session, old: Any, edited: NewEvent) -> bool:
        events, changes = self._table, {name: getattr(edited, name) for name in _REPLACED}
        update = events.update().where(events.c.id == old.id, events.c.revision == old.revision)
        return session.execute(update, {"revision": old.revision + 1, **changes}).rowcount == 1

    def _lock_keyed(self, session: Session, hook: str, keys: Sequence[str]) -> tuple[dict[str, list[Any]], bool]:
        """The pending events of each key, retries last, and whether a key is paused.

        They are locked, so that none is claimed before we commit.
        """
        events, pauses = self._table, self._store.tables.paused_keys
        takes_the_key = not_cancelled(self._store.tables) | (events.c.retry_of == 0)
        holders = sa.select(events.c.id).where(events.c.hook == hook, takes_the_key)
        own = self._store.dialect.with_keys(holders, events, keys)
        paused = sa.select(sa.literal_column("0", sa.Integer)).where(
            pauses.c.hook == hook, pauses.c.event_key.in_(keys)
        )
        # A caller's snapshot may be older than a pause's end, or than the table itself.
        found = [row.id for row in visible_rows(self._store, session, sa.union_all(own, paused), own)]
        keyed: dict[str, list[Any]] = defaultdict(list)
        for row in sorted(self._waiting.lock(session, list(filter(None, found))), key=lambda row: row.retry_of != 0):
            keyed[row.event_key].append(row)
        return keyed, 0 in found


def _holder(held: Sequence[Any], new: NewEvent) -> Any:
    """The event that has the key, if any. A waiting attempt is no schedule, so it stands in for a one-off alone."""
    return next((row for row in held if not row.retry_of or new.recurrence is None), None)


def key_taken(hook: str, key: str) -> EventExists:
    return EventExists(f"hook {hook!r} already has a pending event with the key {key!r}")
