"""``tick`` and ``work``: the triggers for a system cron and for a service."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import click

from scheduler.app import Scheduler, reconfigured, services_of, set_services
from scheduler.cli.application import pass_cron
from scheduler.cli.output import Exit
from scheduler.cli.progress import drain_progress
from scheduler.cli.running import check_store, leave, running_hooks, show_logs
from scheduler.domain.filtering import parse_filter
from scheduler.domain.registry import HookFilter
from scheduler.domain.times import SECOND, parse_duration
from scheduler.system.logs import logger


def _trigger_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a command the app, with its threads set, and the hooks that it is to serve."""

    @click.option("--hook", "hooks", multiple=True, metavar="A,B", help="Run only these hooks.")
    @click.option("--queue", "queues", multiple=True, metavar="A,B", help="Run only the hooks of these queues.")
    @click.option("--threads", type=int, metavar="N", help="How many runs at once.  [default: the scheduler's]")
    @pass_cron
    @wraps(command)
    def with_options(
        cron: Scheduler, hooks: Sequence[str], queues: Sequence[str], threads: int | None, **others: Any
    ) -> Any:
        only = parse_filter(services_of(cron).registry, hooks or None, queues or None)
        if threads is not None:
            former = services_of(cron)
            set_services(cron, reconfigured(former, threads=threads))
            former.close(0)
        return command(cron, only, **others)

    return with_options


@click.command()
@click.option("-v", "--verbose", is_flag=True, help="Log each run, and who holds a busy hook.")
@click.option(
    "--budget", metavar="DURATION", help="Also run what comes due meanwhile, but start nothing after this long."
)
@click.option(
    "--rate-wait",
    metavar="DURATION",
    default="55s",  # So it has ended when the next minute's comes.
    show_default=True,
    envvar="HOOKCRON_RATE_WAIT",
    help="Without --budget: how long to go on waiting for hooks that are over their rate.",
)
@_trigger_options
def tick(cron: Scheduler, only: HookFilter, verbose: bool, budget: str | None, rate_wait: str) -> None:
    """Run what is due, then exit. Silent when all is well.

    Exits 0 also when a hook is busy elsewhere, 1 if a run failed, 3 if the store or the lock is out of reach,
    and 4 to end a stuck run.

    \b
    Example, as a crontab line:
      * * * * * cd /srv/site && .venv/bin/hookcron tick
    """
    seconds = None if budget is None else parse_duration(budget, "budget", allow_zero=True) / SECOND
    patience = parse_duration(rate_wait, "--rate-wait", allow_zero=True) / SECOND
    show_logs(logging.INFO if verbose else logging.WARNING)
    with running_hooks(cron), drain_progress(lambda: _count_due(cron, only)) as advance:
        summary = services_of(cron).dispatcher.run_due(
            only=only, budget=seconds, on_outcome=advance, rate_wait=patience
        )
    leave(cron, Exit.after(summary))


def _count_due(cron: Scheduler, only: HookFilter) -> int:
    store = services_of(cron).store
    due, rows = store.events.count(store.read(store.now)), store.read(store.hooks.read)
    return sum(
        due.get(hook, 0)
        for hook in only.apply(services_of(cron).registry.hooks)
        if not (hook in rows and rows[hook].paused)
    )


@click.command()
@click.option("--interval", default="1s", show_default=True, help="The longest time between passes.")
@click.option("-q", "--quiet", is_flag=True, help="Log only warnings and errors.")
@_trigger_options
def work(cron: Scheduler, only: HookFilter, interval: str, quiet: bool) -> None:
    """Run events as they come due, until stopped.

    SIGTERM stops the claiming and lets running jobs finish. It exits 4 to end a stuck run, so have it restarted.

    \b
    Example:
      hookcron work --interval 5s
    """
    seconds = parse_duration(interval, "interval") / SECOND
    show_logs(logging.WARNING if quiet else logging.INFO)
    services = services_of(cron)
    with running_hooks(cron):
        check_store(cron, "the store is out of reach; waiting for it")
        if not services.dispatcher.stopped:
            services.start(seconds, only)
            logger.info(
                "working on %d hooks in %s", len(only.apply(services.registry.hooks)), services.store.database.label
            )
        while not services.dispatcher.stopped:
            time.sleep(0.25)
        cron.stop()
    leave(cron, Exit.OK)
