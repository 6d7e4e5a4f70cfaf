"""``event list``."""

from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, tzinfo
from functools import partial
from itertools import islice
from typing import Any

import click

from scheduler.app import Scheduler, services_of
from scheduler.cli.application import pass_cron
from scheduler.cli.choosing import LIMIT, Choice, choice_options, hook_name, hook_rows, store_time
from scheduler.cli.output import Listing, as_text, listing_options, program, stamp, warn
from scheduler.domain.arguments import canonical
from scheduler.domain.model import Event
from scheduler.domain.recurrence import Interval
from scheduler.domain.times import SECOND, describe_duration, to_micros
from scheduler.operations.reports.browsing import Browsing
from scheduler.operations.reports.waiting import Waiting
from scheduler.store import Store

_FILTERS = ("id", "time", "next_run", "next_run_gmt", "next_run_relative", "recurrence", "schedule", "interval")


def _fields(
    now: int, zone: tzinfo, hooks: Mapping[str, Any], waits_for: Callable[[Event], str | None]
) -> dict[str, Callable[[Event], Any]]:
    def relative(event: Event) -> str:
        left = to_micros(event.due_at) - now
        return "now" if left < SECOND else describe_duration(left)

    def schedule(event: Event) -> str | bool:
        return event.recurrence is not None and (getattr(event.recurrence, "name", None) or str(event.recurrence))

    return {
        "id": lambda event: event.id,
        "hook": lambda event: event.hook,
        "time": lambda event: to_micros(event.due_at) // SECOND,
        "next_run": lambda event: stamp(event.due_at, zone),
        "next_run_gmt": lambda event: stamp(event.due_at, UTC),
        "next_run_relative": relative,
        "recurrence": lambda event: str(event.recurrence or "Non-repeating"),
        "schedule": schedule,
        "interval": lambda event: event.recurrence.seconds if isinstance(event.recurrence, Interval) else None,
        "args": lambda event: event.args,
        "kwargs": lambda event: event.kwargs,
        "key": lambda event: event.key,
        "attempt": lambda event: event.attempt,
        "paused": lambda event: event.paused or (event.hook in hooks and bool(hooks[event.hook].paused)),
        "priority": lambda event: event.priority,
        "lock_name": lambda event: event.lock_name,
        "waits_for": waits_for,
    }


def _waits_for(store: Store, waiting: Waiting, event: Event) -> str | None:
    """Only an event that is paused or recurs can be kept back by its own life, so only its row is read again."""
    if event.paused or event.recurrence is not None:
        row = store.read(lambda session: Browsing(store).event(session, event.id))
        return None if row is None else waiting.reason_of(row)
    return waiting.reason(event.hook, to_micros(event.due_at), event.lock_name)


def _filter_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for name in _FILTERS:
        command = click.option(f"--{name}", hidden=True)(command)
    return command


@click.command("list")
@click.option("--hook", help="Only this hook's events.")
@choice_options
@_filter_options
@click.option("--limit", type=LIMIT, metavar="N", help="At most this many.")
@listing_options(_fields(0, UTC, {}, lambda event: None), "hook,next_run_gmt,next_run_relative,recurrence")
@pass_cron
def list_events(
    cron: Scheduler, hook: str | None, choice: Choice, limit: int | None, listing: Listing, **filters: str | None
) -> None:
    """List pending events, soonest first.

    The fields id to interval also filter, as in --schedule=hourly or --recurrence=Non-repeating.
    The field waits_for says what holds a due event back: resume, key, attempt, lock_name, rate or slot.

    \b
    Example:
      hookcron event list --hook=sync --fields=hook,time,args --format=json
    """
    hook = None if hook is None else hook_name(cron, hook)
    now, rows = store_time(cron), hook_rows(cron)
    store = services_of(cron).store
    waiting = store.read(lambda session: Waiting(store, session))
    fields = _fields(now, services_of(cron).settings.timezone, rows, partial(_waits_for, store, waiting))
    events: Iterator[Event] = choice.events(cron, hook, now)
    if hook is None and choice.args is not None:  # The store finds arguments only within a hook.
        events = (event for event in events if canonical(event.args) == canonical(choice.args))
    wanted = [(fields[name], value.strip().lower()) for name, value in filters.items() if value is not None]
    events = (event for event in events if all(as_text(get(event)).lower() == value for get, value in wanted))
    listing.show(islice(events, limit), fields)

    # A listing must not declare: the process that declared last decides the schedule.
    declared = (
        name for name, known in services_of(cron).registry.hooks.items() if known.schedule and hook in (None, name)
    )
    if unstored := [name for name in declared if name not in rows or rows[name].declaration is None]:
        warn(f"the schedules declared for {', '.join(unstored)} are stored by the first pass: run {program()} tick")
