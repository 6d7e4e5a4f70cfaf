"""What keeps a due event from starting, as SQL. Each takes the events table, or an alias of it."""

from typing import Any

import sqlalchemy as sa

from scheduler.store.schema import Tables


def is_cancelled(tables: Tables, origin_id: Any, of_digest: Any) -> sa.ColumnElement[bool]:
    """Whether a note forbids further attempts at this event with these arguments."""
    notes = tables.cancellations
    exists = sa.exists().where(notes.c.origin_id == origin_id, notes.c.digest.is_(None) | (notes.c.digest == of_digest))
    return exists.correlate_except(notes)


def not_cancelled(tables: Tables, events: sa.FromClause | None = None) -> sa.ColumnElement[bool]:
    """Leaves out an attempt that was queued while its event was being cancelled."""
    events = tables.events if events is None else events
    return events.c.origin_id.is_(None) | ~is_cancelled(tables, events.c.origin_id, events.c.digest)


def cancelled_retries(tables: Tables) -> "sa.Select[int]":
    events, noted = tables.events, sa.select(tables.cancellations.c.origin_id)
    return sa.select(events.c.id).where(events.c.origin_id.in_(noted), ~not_cancelled(tables))


def is_paused(tables: Tables, events: sa.FromClause | None = None) -> sa.ColumnElement[bool]:
    """The event's key is paused."""
    events, pauses = tables.events if events is None else events, tables.paused_keys
    exists = sa.exists().where(pauses.c.hook == events.c.hook, pauses.c.event_key == events.c.event_key)
    return events.c.event_key.is_not(None) & exists.correlate_except(pauses)


def holds_its_event(tables: Tables, waiting: sa.FromClause) -> sa.ColumnElement[bool]:
    """No occurrence starts while another waits. A retry by hand stands apart, until it snoozes."""
    holds = (waiting.c.by_hand == 0) | (waiting.c.waits == "snooze")
    return (waiting.c.retry_of != 0) & holds & not_cancelled(tables, waiting)


def is_held(tables: Tables, events: sa.FromClause | None = None) -> sa.ColumnElement[bool]:
    """A recurring event, one of whose occurrences waits for its next attempt."""
    events, waiting = tables.events if events is None else events, tables.events.alias("waiting")
    exists = sa.exists().where(waiting.c.origin_id == events.c.id, holds_its_event(tables, waiting))
    return events.c.recurrence.is_not(None) & exists.correlate_except(waiting)


def unpaused(tables: Tables, events: sa.FromClause | None = None) -> sa.ColumnElement[bool]:
    """Neither the event's hook nor its key is paused. In raw SQL this is ``{unpaused}``, for the events ``e``."""
    events = tables.events if events is None else events
    hook_paused = sa.select(tables.hooks.c.paused).where(tables.hooks.c.name == events.c.hook).scalar_subquery()
    return (sa.func.coalesce(hook_paused, 0) == 0) & ~is_paused(tables, events)


def startable(tables: Tables, events: sa.FromClause | None = None) -> sa.ColumnElement[bool]:
    """Only such an event is offered, or holds up its line. In raw SQL this is ``{startable}``, for the events ``e``."""
    return unpaused(tables, events) & not_cancelled(tables, events) & ~is_held(tables, events)
