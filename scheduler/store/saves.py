"""Adding events, and what a save does to the event that has its key: rule 6 of an event's life."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa

from scheduler.domain import lifecycle
from scheduler.domain.model import Event, IfExists
from scheduler.domain.recurrence import load_recurrence
from scheduler.errors import EventExists
from scheduler.store.base import StoreBase, inserted_id
from scheduler.store.cancellations import Cancellations
from scheduler.store.conditions import not_cancelled
from scheduler.store.connection.session import OwnSession, Session
from scheduler.store.dialects.base import chunks
from scheduler.store.events import Events, NewEvent, as_added, readable, timetable_of
from scheduler.store.raw_sql import RawSQL, placeholders
from scheduler.store.waiting_attempts import WORK, WaitingAttempts

_UNIQUE = ("hook", "event_key", "retry_of")
_REPLACED = (*WORK, "due_at", "recurrence", "earlier", "planned_at", "created_at", "carried", "group_id")
# The order keeps PostgreSQL on the index of keys.
_KEY_IN_USE = """
SELECT {now}, (SELECT 1 FROM {events} {by_event_key} WHERE hook = ? AND event_key = ? ORDER BY retry_of LIMIT 1) = 1
              OR EXISTS (SELECT 1 FROM {paused_keys} WHERE hook = ? AND event_key = ?)"""
_BULK = 1000


class Saves:
    def __init__(
        self, store: StoreBase, sql: RawSQL, events: Events, waiting: WaitingAttempts, cancellations: Cancellations
    ) -> None:
        self._store = store
        self._sql = sql
        self._events = events
        self._waiting = waiting
        self._cancellations = cancellations
        self._table = store.tables.events
        self._insert = self._table.insert()

    def add(self, session: Session, new: NewEvent, if_exists: IfExists = "keep", reserved: int | None = None) -> Event:
        if new.recurrence is None:
            self._store.on_stored(session, new.hook, new.due_at)
        row = new.row() if reserved is None else {"id": reserved, **new.row()}
        if new.event_key is None:
            return as_added(inserted_id(session, self._insert, row), new)
        while True:
            keyed, paused = self._lock_keyed(session, new.hook, [new.event_key])
            held = keyed[new.event_key]
            if if_exists != "replace" and (holder := _holder(held, new)) is not None:
                if if_exists == "error":
                    raise key_taken(new.hook, new.event_key)
                return as_added(holder.id, holder, paused=bool(paused))
            if held and if_exists == "replace":
                self._cancellations.lift_arguments(session, _new_digests(keyed, [new]))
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
        return as_added(cursor.fetchone()[0] if "RETURNING" in dialect.keep_event else cursor.lastrowid, new)

    def add_many(self, session: Session, hook: str, events: Sequence[NewEvent], if_exists: IfExists) -> int:
        """Returns how many it added or replaced. The keys must differ."""
        stored = 0
        upsert = self._store.dialect.upsert(self._table, _UNIQUE, _REPLACED if if_exists == "replace" else ())
        for chunk in chunks(events, _BULK):
            keys = [new.event_key for new in chunk if new.event_key is not None]
            keyed = self._lock_keyed(session, hook, keys)[0] if keys else {}
            now, rows = self._store.now(session) if keyed else 0, []
            if if_exists == "replace":
                self._cancellations.lift_arguments(session, _new_digests(keyed, chunk))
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
        self._events.change(session, event_id, planned_at=None)
        held = self._events.lock(session, [event_id])
        held += [row for row in self._waiting.of_event(session, event_id) if row.retry_of]
        self._store_edit(session, held[0], self._replace(session, held, new, now)._replace(planned_at=now))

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
        found = [row.id for row in self._store.visible(session, sa.union_all(own, paused), own)]
        keyed: dict[str, list[Any]] = defaultdict(list)
        for row in sorted(self._events.lock(session, list(filter(None, found))), key=lambda row: row.retry_of != 0):
            keyed[row.event_key].append(row)
        return keyed, 0 in found


def _holder(held: Sequence[Any], new: NewEvent) -> Any:
    """The event that has the key, if any. A waiting attempt is no schedule, so it stands in for a one-off alone."""
    return next((row for row in held if not row.retry_of or new.recurrence is None), None)


def _new_digests(keyed: dict[str, list[Any]], saved: Sequence[NewEvent]) -> dict[int, int]:
    """By id, for the events whose arguments these saves change."""
    rows = ((row, new) for new in saved for row in keyed.get(new.event_key or "", ()))
    return {row.id: new.digest for row, new in rows if not row.retry_of and row.digest != new.digest}


def key_taken(hook: str, key: str) -> EventExists:
    return EventExists(f"hook {hook!r} already has a pending event with the key {key!r}")
