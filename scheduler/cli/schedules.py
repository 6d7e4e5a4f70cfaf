"""``schedule``: the named intervals, and when a recurrence would fire."""

import re
import time
from collections.abc import Iterator
from datetime import UTC, tzinfo
from itertools import islice

import click

from scheduler.app import Scheduler, services_of
from scheduler.cli.application import pass_cron
from scheduler.cli.output import Fields, Listing, iso, listing_options, local, say, stamp
from scheduler.cli.typed_times import parse_time
from scheduler.domain.recurrence import Interval, Recurrence
from scheduler.domain.times import SECOND, describe_duration, parse_timezone, to_datetime

_SCHEDULE_FIELDS: Fields = {
    "name": lambda interval: interval.name,
    "display": lambda interval: interval.display,
    "interval": lambda interval: interval.seconds,
}


def is_crontab(text: str) -> bool:
    """No duration has a star or an at sign, or starts with two fields that lack a unit."""
    return bool(re.search(r"\*|^\s*@|^\s*[\d,/-]+\s+[\d,/-]+\s", text))


def _time_fields(now: int, zone: tzinfo) -> Fields:
    return {
        "time": lambda due: due // SECOND,
        "weekday": lambda due: f"{local(to_datetime(due), zone):%a}",
        "next_run": lambda due: iso(to_datetime(due), zone),
        "next_run_gmt": lambda due: stamp(to_datetime(due), UTC),
        "next_run_relative": lambda due: "now" if due - now < SECOND else describe_duration(due - now),
    }


@click.group()
def schedule() -> None:
    """List the named schedules, or preview one.

    \b
    Example:
      hookcron schedule list
    """


@schedule.command("list")
@listing_options(_SCHEDULE_FIELDS, "name,display,interval")
@pass_cron
def list_schedules(cron: Scheduler, listing: Listing) -> None:
    """List the names that a recurrence can have.

    \b
    Example:
      hookcron schedule list --field=name
    """
    schedules = services_of(cron).registry.schedules
    intervals = (Interval(schedules[name], name) for name in sorted(schedules, key=schedules.__getitem__))
    listing.show(intervals, _SCHEDULE_FIELDS)


@schedule.command()
@click.argument("expression", metavar="EXPR")
@click.option("--timezone", metavar="ZONE", help="[default: the scheduler's]")
@click.option("--count", type=click.IntRange(1, 10_000), default=5, show_default=True, help="How many times.")
@click.option("--from", "start", default="now", show_default=True, metavar="TIME", help="Where to start.")
@listing_options(_time_fields(0, UTC), "weekday,next_run,next_run_gmt,next_run_relative")
@pass_cron
def preview(cron: Scheduler, expression: str, timezone: str | None, count: int, start: str, listing: Listing) -> None:
    """Describe a crontab, a schedule name or a duration, and show its next times.

    It does not use the store.

    \b
    Example:
      hookcron schedule preview '30 2 * * mon-fri' --timezone Europe/Paris
    """
    settings, requests = services_of(cron).settings, services_of(cron).requests
    zone = settings.timezone if timezone is None else parse_timezone(timezone)
    if is_crontab(expression):
        recurrence = requests.recurrence(None, expression, None, zone)
    else:
        recurrence = requests.recurrence(expression, None, None, None)
    assert recurrence is not None
    begin = parse_time(start, int((settings.clock or time.time)()) * SECOND, zone)
    if listing.format == "table" and not listing.bare:
        say(recurrence.describe())
    listing.show(islice(_occurrences(recurrence, begin), count), _time_fields(begin, zone))


def _occurrences(recurrence: Recurrence, start: int) -> Iterator[int]:
    due = recurrence.first(start)
    while due is not None:
        yield due
        due = recurrence.following(due, due)
