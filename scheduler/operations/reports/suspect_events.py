"""Events that may be corrupt or duplicates, which no index can find.

Health reads the newest events itself. In a large store, housekeeping goes round the others a stretch at a time, and
notes the suspects for health to judge.
"""

from typing import Any

import sqlalchemy as sa

from scheduler.operations.reports.overview import is_instant
from scheduler.store.base import StoreBase
from scheduler.store.connection.session import Session
from scheduler.store.dialects.base import EqualByIndex

NEWEST = 10_000
_STRETCH = 50_000
_NOTED_IN_STRETCH = 50
_SUSPECT = "suspect event"
_PLACE = {"kind": "housekeeping", "name": "events scanned"}


def is_misshapen(events: sa.Table) -> sa.ColumnElement[bool]:
    return ~events.c.args.like("[%]") | ~events.c.kwargs.like("{%}") | ~is_instant(events.c.due_at)


def may_have_a_twin(events: sa.Table) -> sa.ColumnElement[bool]:
    twin = events.alias("twin")
    alike = sa.select(twin.c.id).where(EqualByIndex(twin.c.digest, events.c.digest)).order_by(twin.c.digest)
    second = alike.offset(1).limit(1).scalar_subquery()
    return events.c.event_key.is_(None) & (events.c.retry_of + 0 == 0) & second.is_not(None)


class SuspectEvents:
    def __init__(self, store: StoreBase) -> None:
        self._store = store
        self._events, self._marks = store.tables.events, store.tables.marks

    @staticmethod
    def need_scanning(id_span: int | None) -> bool:
        return (id_span or 0) >= NEWEST

    def ranges(self, session: Session, *, brief: bool) -> list[sa.ColumnElement[bool]] | None:
        """Conditions that between them select the events for health to read. None if it can read them all."""
        events, marks = self._events, self._marks
        if (edge := self._edge(session, NEWEST)) is None:
            return None
        if brief:
            edge = self._edge(session, NEWEST // 10) or edge
        noted = session.execute(sa.select(marks.c.value).where(marks.c.kind == _SUSPECT).limit(NEWEST)).scalars().all()
        return [events.c.id > edge, events.c.id.in_(noted)] if noted else [events.c.id > edge]

    def scan(self) -> None:
        """The next stretch. It reads outside a transaction, so as to hold up no writer."""
        store, events, marks = self._store, self._events, self._marks
        with store.session() as session:
            if self._edge(session, NEWEST) is None:
                return
            place = sa.select(marks.c.value).where(marks.c.kind == _PLACE["kind"], marks.c.name == _PLACE["name"])
            start = session.execute(place).scalar() or 0
            ahead = sa.select(events.c.id).where(events.c.id >= start).order_by(events.c.id)
            end = session.execute(ahead.offset(_STRETCH).limit(1)).scalar()
            stretch = sa.select(events.c.id).where(_within(events.c.id, start, end)).limit(_NOTED_IN_STRETCH)
            recurs, twinned = events.c.recurrence.is_not(None), may_have_a_twin(events)
            kinds = is_misshapen(events), recurs, recurs & twinned, twinned
            found = {event_id for kind in kinds for event_id in session.execute(stretch.where(kind)).scalars()}

        def note(session: Session) -> None:
            session.execute(marks.delete().where(marks.c.kind == _SUSPECT, _within(marks.c.value, start, end)))
            rows = [{"kind": _SUSPECT, "name": str(event_id), "value": event_id} for event_id in found]
            upsert = store.dialect.upsert(marks, ("kind", "name"), ("value",))
            session.execute(upsert, [*rows, {**_PLACE, "value": end or 0}])

        store.write(note)

    def _edge(self, session: Session, count: int) -> Any:
        """The id below so many of the newest events, if there are more than those."""
        newest = sa.select(self._events.c.id).order_by(self._events.c.id.desc())
        return session.execute(newest.offset(count).limit(1)).scalar()


def _within(column: sa.ColumnElement[int], start: int, end: int | None) -> sa.ColumnElement[bool]:
    return column >= start if end is None else column.between(start, end - 1)
