"""``pause`` and ``resume``."""

import click

from scheduler.app import Scheduler, services_of
from scheduler.cli.application import pass_cron
from scheduler.cli.choosing import hook_rows, warn_if_unknown
from scheduler.cli.output import say


@click.command()
@click.argument("hook")
@pass_cron
def pause(cron: Scheduler, hook: str) -> None:
    """Start no event of a hook, on any host. A run in progress goes on.

    \b
    Example:
      hookcron pause newsletter
    """
    cron.pause(hook)
    say(f"Paused {hook!r}. Its events stay due until it is resumed.")
    warn_if_unknown(cron, hook, "the pause holds for any process that has")


@click.command()
@click.argument("hook")
@pass_cron
def resume(cron: Scheduler, hook: str) -> None:
    """Let a paused hook run again.

    \b
    Example:
      hookcron resume newsletter
    """
    row = hook_rows(cron).get(services_of(cron).registry.name_of(hook))
    if row and row.paused:
        cron.resume(hook)
    say(f"Resumed {hook!r}." if row and row.paused else f"Hook {hook!r} was not paused.")
    warn_if_unknown(cron, hook, "it runs only in a process that has")
