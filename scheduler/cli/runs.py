"""``runs``: the history."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from datetime import UTC, tzinfo
from itertools import islice
from typing import Any

import click

from scheduler.app import Scheduler, services_of
from scheduler.cli.application import pass_cron
from scheduler.cli.choosing import (
    ID,
    LIMIT,
    find_run,
    hook_name,
    restart_option,
    store_time,
    warn_if_paused,
    warn_if_unknown,
)
from scheduler.cli.output import Listing, as_text, fail, iso, listing_options, printable, say
from scheduler.cli.typed_times import parse_time
from scheduler.domain.model import STATUSES, Progress, Run, event_id_of, parse_status
from scheduler.domain.names import check_name
from scheduler.domain.times import to_micros
from scheduler.errors import InvalidInput
from scheduler.store import Store
from scheduler.store.runs import RunFilter

_DEFAULT_LIMIT = 100
_LONGEST_PAUSE_SECONDS = 0.5
_OVERLAP = 500  # characters by which the place is found again, once the output's middle has been cut


def _fields(zone: tzinfo) -> dict[str, Callable[[Run], Any]]:
    return {
        "id": lambda run: run.id,
        "hook": lambda run: run.hook,
        "status": lambda run: run.status,
        "verdict": lambda run: run.verdict,
        "args": lambda run: run.args,
        "kwargs": lambda run: run.kwargs,
        "key": lambda run: run.key,
        "attempt": lambda run: run.attempt,
        "missed": lambda run: run.missed,
        "scheduled_for": lambda run: iso(run.scheduled_for, zone),
        "due_at": lambda run: iso(run.due_at, zone),
        "started_at": lambda run: iso(run.started_at, zone),
        "finished_at": lambda run: run.finished_at and iso(run.finished_at, zone),
        "late": lambda run: round((run.started_at - run.due_at).total_seconds(), 3),
        "duration": lambda run: run.finished_at and round((run.finished_at - run.started_at).total_seconds(), 3),
        "host": lambda run: run.host,
        "pid": lambda run: run.pid,
        "priority": lambda run: run.priority,
        "lock_name": lambda run: run.lock_name,
        "event_id": lambda run: run.event_id,
        "occurrence_id": lambda run: run.occurrence_id,
        "progress": lambda run: run.progress and asdict(run.progress),
        "result": lambda run: run.result,
        "exit_code": lambda run: run.exit_code,
        "error": lambda run: run.error,
        "output": lambda run: run.output,
    }


@click.group()
def runs() -> None:
    """List, show, cancel and retry runs.

    \b
    Example:
      hookcron runs list --status=failed
    """


@runs.command("list")
@click.option("--hook", help="Only this hook's runs.")
@click.option("--status", multiple=True, metavar="A,B", help=f"Of: {', '.join(STATUSES)}.")
@click.option("--key", help="Only runs of events with this key.")
@click.option("--event", type=click.IntRange(1), metavar="ID", help="Only the runs of this event, with its retries.")
@click.option("--host", help="Only runs on this host.")
@click.option("--since", metavar="TIME", help="Only runs that started then or later, as in 2h or yesterday.")
@click.option("--until", metavar="TIME", help="Only runs that started before then.")
@click.option("--limit", type=LIMIT, metavar="N", help=f"[default: {_DEFAULT_LIMIT}]")
@click.option("--all", "everything", is_flag=True, help="No limit.")
@listing_options(_fields(UTC), "id,hook,status,started_at,late,duration,attempt,host")
@pass_cron
def list_runs(
    cron: Scheduler,
    hook: str | None,
    status: Sequence[str],
    key: str | None,
    event: int | None,
    host: str | None,
    since: str | None,
    until: str | None,
    limit: int | None,
    everything: bool,
    listing: Listing,
) -> None:
    """List runs, newest first. The fields late and duration are in seconds.

    \b
    Example:
      hookcron runs list --status=failed,crashed --since=yesterday
    """
    if everything and limit is not None:
        raise click.UsageError("give --limit or --all, not both")
    zone, now = services_of(cron).settings.timezone, store_time(cron)
    wanted = RunFilter(
        hook=None if hook is None else hook_name(cron, hook),
        statuses=[parse_status(each) for given in status for each in given.split(",")],
        key=None if key is None else check_name(key, "key"),
        event=None if event is None else services_of(cron).following.first_id(event_id_of(event)),
        host=None if host is None else check_name(host, "host"),
        since=None if since is None else parse_time(since, now, zone, past=True),
        until=None if until is None else parse_time(until, now, zone, past=True),
    )
    if listing.format == "count":
        count = services_of(cron).store.runs.count(wanted)
        say(str(count if limit is None else min(count, limit)))
        return
    found = services_of(cron).store.runs.find(wanted)
    listing.show(islice(found, limit if everything or limit is not None else _DEFAULT_LIMIT), _fields(zone))
    if limit is None and next(found, None):
        click.echo(f"These are the newest {_DEFAULT_LIMIT} runs; --limit or --all shows more.", err=True)


@runs.command()
@click.argument("run_id", type=ID, metavar="ID")
@click.option("--follow", "-f", is_flag=True, help="Print its output and progress until it ends.")
@listing_options(_fields(UTC), ",".join(_fields(UTC)))
@pass_cron
def show(cron: Scheduler, run_id: int, follow: bool, listing: Listing) -> None:
    """Show a run's arguments, holder, timings, result, traceback and output.

    \b
    Example:
      hookcron runs show 1207
    """
    run, fields = find_run(cron, run_id), _fields(services_of(cron).settings.timezone)
    printed = follow and listing.format == "table" and not listing.bare
    if follow:
        run = _follow(services_of(cron).store, run, with_output=printed)
    if listing.format != "table":
        listing.show([run], fields)
        return
    for name in (name for name in listing.names if not (printed and name == "output")):
        value = _describe_progress(run.progress) if name == "progress" else fields[name](run)
        text = as_text(value, keep={"error": "\n", "output": "\n\t"}.get(name, "")).rstrip("\n")
        # Indented, so that no line of an error can pass for a field.
        click.echo(text if listing.bare else f"{name:<15}{text}".replace("\n", "\n" + " " * 15).rstrip())


@runs.command()
@click.argument("run_ids", type=ID, nargs=-1, required=True, metavar="ID...")
@pass_cron
def cancel(cron: Scheduler, run_ids: Sequence[int]) -> None:
    """Stop runs in progress, on whichever host. They are not retried.

    \b
    Example:
      hookcron runs cancel 1207
    """
    for run_id in run_ids:  # First, so that a typo in one id stops none.
        find_run(cron, run_id)
    ended = []
    for run_id in dict.fromkeys(run_ids):
        if cron.cancel_run(run_id):
            say(f"Run {run_id} was asked to stop.")
        else:
            ended.append(f"run {run_id} has already ended")
    if ended:
        raise fail("; ".join(ended))


@runs.command()
@click.argument("run_ids", type=ID, nargs=-1, required=True, metavar="ID...")
@restart_option
@pass_cron
def retry(cron: Scheduler, run_ids: Sequence[int], restart: bool) -> None:
    """Make the next attempt at finished runs due. One that was given up goes on from its checkpoint.

    \b
    Example:
      hookcron runs retry 1207
    """
    for run_id in run_ids:  # First, so that a typo in one id queues none.
        if find_run(cron, run_id).finished_at is None:
            raise fail(f"run {run_id} has not ended")
    refused = []
    for run_id in dict.fromkeys(run_ids):
        try:
            event = cron.retry(run_id, restart)
        except InvalidInput as error:
            refused.append(str(error))
            continue
        later = to_micros(event.due_at) > store_time(cron)
        when = f" after a snooze, at {iso(event.due_at, services_of(cron).settings.timezone)}" if later else ""
        say(f"Run {run_id} of {event.hook!r} is due again{when}, as event {event.id}.")
        warn_if_unknown(cron, event.hook, "the event waits for a process that has")
        warn_if_paused(cron, event)
    if refused:
        raise fail("; ".join(refused))


def _follow(store: Store, run: Run, *, with_output: bool) -> Run:
    """Returns the run once it has ended. Progress goes to standard error."""
    shown, progress = "", None
    while True:
        if with_output and run.output:
            click.echo(printable(_unseen(shown, run.output), "\n\t"), nl=False)
            shown = run.output
        if run.finished_at is not None:
            if shown and not shown.endswith("\n"):
                click.echo()
            return run
        if run.progress != progress:
            click.echo(printable(_describe_progress(progress := run.progress)), err=True)
        time.sleep(min(store.heartbeat / 2, _LONGEST_PAUSE_SECONDS))
        if (later := store.runs.get(run.id)) is None:
            raise fail(f"run {run.id} has been deleted")
        run = later


def _describe_progress(progress: Progress | None) -> str:
    if progress is None:
        return ""
    text = f"{progress.done:,}" if progress.total is None else f"{progress.done:,} of {progress.total:,}"
    return f"{text}: {progress.message}" if progress.message else text


def _unseen(shown: str, output: str) -> str:
    if output.startswith(shown):
        return output[len(shown) :]
    same = next((at for at, (old, new) in enumerate(zip(shown, output, strict=False)) if old != new), len(output))
    last = shown[-_OVERLAP:]
    if (found := output.find(last, max(0, same - len(last)))) >= 0:
        return output[found + len(last) :]
    return "\n" + output[output.rfind("\n", 0, same) + 1 :]
