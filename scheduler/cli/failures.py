"""``failures``: work that was given up."""

from collections.abc import Callable, Sequence
from datetime import UTC, tzinfo
from typing import Any

import click

from scheduler.app import Scheduler, services_of
from scheduler.cli.application import pass_cron
from scheduler.cli.choosing import ID, find_run, hook_name, restart_option
from scheduler.cli.output import Listing, fail, iso, listing_options, plural, program, say, warn
from scheduler.domain.model import FAILURES
from scheduler.domain.names import check_name
from scheduler.domain.times import to_datetime
from scheduler.operations.reports.browsing import Browsing
from scheduler.operations.reports.tracebacks import exception_message
from scheduler.scheduling.manual_runs import ManualRuns
from scheduler.scheduling.retries import Retries
from scheduler.store.failures import Failures
from scheduler.store.runs import RunFilter

_hook = click.option("--hook", help="Only this hook's.")
_key = click.option("--key", help="Only those with this key.")
_all = click.option("--all", "everything", is_flag=True, help="Those of every hook.")
_ids = click.argument("run_ids", type=ID, nargs=-1, metavar="[ID]...")


def _fields(zone: tzinfo) -> dict[str, Callable[[Any], Any]]:
    return {
        "id": lambda run: run.id,
        "hook": lambda run: run.hook,
        "key": lambda run: run.event_key,
        "finished_at": lambda run: iso(to_datetime(run.finished_at), zone) if type(run.finished_at) is int else None,
        "error": lambda run: run.error and exception_message(run.error),
    }


@click.group()
def failures() -> None:
    """List, retry and dismiss runs that failed their last attempt.

    \b
    Example:
      hookcron failures list
    """


@failures.command("list")
@_hook
@_key
@listing_options(_fields(UTC), "id,hook,key,finished_at,error")
@pass_cron
def list_failures(cron: Scheduler, hook: str | None, key: str | None, listing: Listing) -> None:
    """List the failures that nobody has retried or dismissed, newest first. `runs show` has the traceback.

    \b
    Example:
      hookcron failures list --hook=crm.sync --format=count
    """
    rows = _given_up(cron, hook, key)
    if listing.format == "count":
        say(str(len(rows)))
    else:
        services = services_of(cron)
        listing.show(Browsing(services.store).these_runs([row.id for row in rows]), _fields(services.settings.timezone))


@failures.command()
@_ids
@_hook
@_key
@_all
@restart_option
@pass_cron
def retry(
    cron: Scheduler, run_ids: Sequence[int], hook: str | None, key: str | None, everything: bool, restart: bool
) -> None:
    """Queue another attempt at each, which goes on from its checkpoint. The next pass runs them.

    \b
    Example:
      hookcron failures retry --hook=crm.sync
    """
    store, chosen = services_of(cron).store, _chosen(cron, run_ids, hook, key, everything)
    retried = Retries(store).retry_failures(chosen, restart=restart)
    say(f"Retried {plural(retried, 'failure')}.")
    if retried and (paused := sum(not run.unpaused for run in Browsing(store).these_runs(chosen))):
        warn(f"paused, so waiting for {program()} resume: {paused}")


@failures.command()
@_ids
@_hook
@_key
@_all
@pass_cron
def dismiss(cron: Scheduler, run_ids: Sequence[int], hook: str | None, key: str | None, everything: bool) -> None:
    """Mark failures as dealt with, so that health stops counting them. The runs stay in the history.

    \b
    Example:
      hookcron failures dismiss --hook=crm.sync --key=customer:42
    """
    dismissed = ManualRuns(services_of(cron).store).dismiss(_chosen(cron, run_ids, hook, key, everything))
    say(f"Dismissed {plural(dismissed, 'failure')}.")


def _chosen(cron: Scheduler, ids: Sequence[int], hook: str | None, key: str | None, everything: bool) -> Sequence[int]:
    if bool(ids) + (hook is not None or key is not None) + everything != 1:
        raise click.UsageError("choose the failures in one way: by their ids, with --hook or --key, or with --all")
    for run_id in ids:  # First, so that a typo in one id changes none.
        run = find_run(cron, run_id)
        if run.finished_at is None or not (run.status in FAILURES or run.verdict == "given_up"):
            raise fail(f"run {run_id} has not ended in failure")
    return ids or [row.id for row in _given_up(cron, hook, key)]


def _given_up(cron: Scheduler, hook: str | None, key: str | None) -> list[Any]:
    store = services_of(cron).store
    wanted = RunFilter(
        hook=None if hook is None else hook_name(cron, hook), key=None if key is None else check_name(key, "key")
    )
    return store.read(lambda session: list(Failures(store).given_up(session, *wanted.conditions(store.tables.runs))))
