"""``event``: WP-CLI's verbs for pending events."""

import click

from scheduler.cli.events.delete import delete_events, unschedule_hook
from scheduler.cli.events.list import list_events
from scheduler.cli.events.run import run_events
from scheduler.cli.events.schedule import schedule_event


@click.group(commands=[list_events, run_events, schedule_event, delete_events, unschedule_hook])
def event() -> None:
    """List, run, schedule and delete events.

    \b
    Example:
      hookcron event list
    """
