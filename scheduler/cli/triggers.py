"""``tick`` and ``work``: the triggers for a system cron and for a service."""

import logging
import time

import click

from scheduler.app import Scheduler, services_of
from scheduler.cli.application import pass_cron
from scheduler.cli.exits import Exit
from scheduler.cli.progress import drain_progress
from scheduler.cli.running import leave, running_hooks, show_logs
from scheduler.errors import StoreUnavailable
from scheduler.logs import logger
from scheduler.store.connection.session import Refused


@click.command()
@click.option("-v", "--verbose", is_flag=True, help="Log each run, and who holds a busy hook.")
@pass_cron
def tick(cron: Scheduler, verbose: bool) -> None:
    """Run what is due, then exit. Silent when all is well.

    Exits 0 also when a hook is busy elsewhere, 1 if a run failed, 3 if the store or the lock is out of reach,
    and 4 to end a stuck run.

    \b
    Example, as a crontab line:
      * * * * * cd /srv/site && .venv/bin/hookcron tick
    """
    show_logs(logging.INFO if verbose else logging.WARNING)
    with running_hooks(cron), drain_progress(lambda: _count_due(cron)) as advance:
        summary = services_of(cron).dispatcher.run_due(on_outcome=advance)
    leave(cron, Exit.after(summary))


def _count_due(cron: Scheduler) -> int:
    store = services_of(cron).store
    due, rows = store.events.count(store.read(store.now)), store.read(store.hooks.read)
    return sum(
        due.get(hook, 0) for hook in services_of(cron).registry.hooks if not (hook in rows and rows[hook].paused)
    )


@click.command()
@click.option("--interval", default="1s", show_default=True, help="The time between passes.")
@click.option("-q", "--quiet", is_flag=True, help="Log only warnings and errors.")
@pass_cron
def work(cron: Scheduler, interval: str, quiet: bool) -> None:
    """Make a pass at a fixed interval, until stopped.

    SIGTERM stops the claiming and lets running jobs finish. It exits 4 to end a stuck run, so have it restarted.

    \b
    Example:
      hookcron work --interval 5s
    """
    show_logs(logging.WARNING if quiet else logging.INFO)
    services = services_of(cron)
    with running_hooks(cron):
        try:
            services.store.ready()  # Exit now if the store is misconfigured. Wait for one that is only down.
        except Refused:
            raise
        except StoreUnavailable as error:
            logger.warning("the store is out of reach; waiting for it: %s", error)
        if not services.dispatcher.stopped:
            cron.start(interval)
            logger.info("working on %d hooks in %s", len(services.registry.hooks), services.store.database.label)
        while not services.dispatcher.stopped:
            time.sleep(0.1)
        cron.stop()
    leave(cron, Exit.OK)
