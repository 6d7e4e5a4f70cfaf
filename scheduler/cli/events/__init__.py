"""``event``: WP-CLI's verbs for pending events. ``groups``: the progress of those that are followed by a summary."""

from operator import attrgetter

import click
import sqlalchemy as sa

from scheduler.app import Scheduler, services_of
from scheduler.cli.application import pass_cron
from scheduler.cli.choosing import LIMIT, hook_name
from scheduler.cli.events.delete import delete_events, unschedule_hook
from scheduler.cli.events.list import list_events
from scheduler.cli.events.run import run_events
from scheduler.cli.events.schedule import schedule_event
from scheduler.cli.output import Listing, listing_options

_GROUP_NAMES = ("id", "hook", "then", "total", "pending", "succeeded", "failed", "cancelled", "expired")
_GROUP_FIELDS = {name: attrgetter(name) for name in _GROUP_NAMES}


@click.group(commands=[list_events, run_events, schedule_event, delete_events, unschedule_hook])
def event() -> None:
    """List, run, schedule and delete events.

    \b
    Example:
      hookcron event list
    """


@click.group()
def groups() -> None:
    """Follow the groups that schedule_many(..., then=) has made.

    \b
    Example:
      hookcron groups list
    """


@groups.command("list")
@click.option("--hook", help="Only groups of this hook's events.")
@click.option("--all", "everything", is_flag=True, help="Also those whose summary has been scheduled.")
@click.option("--limit", type=LIMIT, metavar="N", help="At most this many.")
@listing_options(_GROUP_FIELDS, ",".join(_GROUP_FIELDS))
@pass_cron
def list_groups(cron: Scheduler, hook: str | None, everything: bool, limit: int | None, listing: Listing) -> None:
    """List the groups that have not ended, newest first, and count their members by how those ended.

    \b
    Example:
      hookcron groups list --hook=invoice --fields=total,pending,failed
    """
    services = services_of(cron)
    table = services.store.tables.groups
    conditions: list[sa.ColumnElement[bool]] = [] if everything else [table.c.summary_id.is_(None)]
    if hook is not None:
        conditions.append(table.c.hook == hook_name(cron, hook))
    with services.store.session() as session:
        listing.show(services.store.groups.find(session, *conditions, limit=limit), _GROUP_FIELDS)
