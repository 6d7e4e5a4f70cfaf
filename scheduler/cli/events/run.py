"""``event run``: through the dispatcher, like any trigger."""

import logging
import os
import sys
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import islice

import click

from scheduler.app import Scheduler, services_of
from scheduler.cli.application import pass_cron
from scheduler.cli.choosing import ID, Choice, choice_options, hook_rows, store_time, unknown_hook
from scheduler.cli.output import Exit, fail, plural, program, quiet_option, say, warn
from scheduler.cli.progress import drain_progress
from scheduler.cli.running import leave, running_hooks, show_logs
from scheduler.dispatch.passes import Outcome
from scheduler.domain.model import Event, Summary
from scheduler.domain.registry import HookFilter
from scheduler.guard.guard import describe_holders

_HELD_BACK = "paused, waiting for a rate, a lock name or an earlier attempt, or taken or changed meanwhile"


@click.command("run")
@click.argument("hooks", nargs=-1, metavar="[HOOK]...")
@choice_options
@click.option("--all", "everything", is_flag=True, help="Every hook that has an event, as if each were named.")
@click.option("--id", "ids", type=ID, multiple=True, metavar="ID", help="This event, due or not.")
@quiet_option
@pass_cron
def run_events(
    cron: Scheduler, hooks: Sequence[str], choice: Choice, everything: bool, ids: Sequence[int], quiet: bool
) -> None:
    """Run a hook's due events or, if none is due, its next one.

    A recurring event that is run early stays where it is. Exits 75 if a hook that you named is busy or paused.

    \b
    Examples:
      hookcron event run sync
      hookcron event run --due-now --exclude=backup
    """
    hooks = choice.target(cron, hooks, everything, ids)
    if choice.due_now and choice.narrows:
        raise click.UsageError("--due-now runs all that is due of a hook: leave it out, or --key and --match-args")
    show_logs(logging.WARNING)
    services = services_of(cron)
    events = [_by_id(cron, each) for each in dict.fromkeys(ids)]
    named = list(dict.fromkeys([*hooks, *(event.hook for event in events)]))
    for hook in named:
        if hook not in services.registry.hooks:
            raise fail(f"{unknown_hook(cron, hook)}, so it cannot run here")

    # A new store has no declared event to choose yet.
    services.maintenance.declare(services.registry.hooks)
    now = store_time(cron)
    counts = services.store.events.count(now if choice.due_now else None)
    if everything:  # Not for --due-now, which a crontab line must go on running after a hook is removed.
        choice.check_excluded(cron, counts, "nothing was run")
    wanted = [hook for hook in named or sorted(counts) if hook not in choice.excluded]
    runnable = _runnable(cron, wanted)
    if not ids and not choice.due_now:
        for hook in runnable:
            chosen = _due_or_next(cron, hook, choice, now)
            if named and not chosen:
                which = "such " if choice.narrows else ""
                raise fail(f"hook {hook!r} has no {which}event: add one with {program()} event schedule")
            events += chosen
    events = [event for event in events if event.hook in runnable]

    began = time.monotonic()
    total = sum(counts.get(hook, 0) for hook in runnable) if choice.due_now else len(events)
    with running_hooks(cron), drain_progress(lambda: total) as advance:

        def report(outcome: Outcome) -> None:
            advance(outcome)
            if not quiet:
                _print_or_ignore(
                    f"Run {outcome.run_id} of {outcome.hook!r} {outcome.status} in {outcome.seconds:.3f} s."
                )

        if choice.due_now:
            summary = services.dispatcher.run_due(HookFilter(frozenset(runnable)), on_outcome=report)
        else:
            summary = services.dispatcher.run_now(events, on_outcome=report)

    _explain(cron, summary, len(events))
    if not quiet:
        _print_or_ignore(f"Ran {plural(summary.ran, 'event')} in {time.monotonic() - began:.1f} s{_failures(summary)}.")
    held_back = len(runnable) < len(wanted) or summary.busy or summary.ran < len(events)
    leave(cron, Exit.after(summary) or (Exit.BUSY if named and held_back else Exit.OK))


def _print_or_ignore(message: str) -> None:
    """The runs go on, whether or not anybody reads about them."""
    try:
        say(message)
    except OSError:  # A closed pipe, which on Windows is no BrokenPipeError.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


def _by_id(cron: Scheduler, event_id: int) -> Event:
    event = services_of(cron).store.events.get(event_id)
    if event is None:
        raise fail(f"there is no pending event {event_id}")
    return event


def _runnable(cron: Scheduler, hooks: Collection[str]) -> list[str]:
    rows, runnable = hook_rows(cron), []
    for hook in hooks:
        if hook not in services_of(cron).registry.hooks:
            warn(f"{unknown_hook(cron, hook)}: its events are left for a process that has")
        elif hook in rows and rows[hook].paused:
            warn(f"hook {hook!r} is paused, so it was not run: {program()} resume lets it")
        else:
            runnable.append(hook)
    return runnable


def _due_or_next(cron: Scheduler, hook: str, choice: Choice, now: int) -> list[Event]:
    """Never all future events: they would be used up, each before its time."""
    # The dispatcher reads each event again, so a long backlog's arguments need not be kept.
    due = [replace(event, args=[], kwargs={}) for event in replace(choice, due_now=True).events(cron, hook, now)]
    return due or list(islice(choice.events(cron, hook, now), 1))


def _explain(cron: Scheduler, summary: Summary, chosen: int) -> None:
    services = services_of(cron)
    for hook in summary.busy:
        leases = services.guard.leases(services.registry.hooks[hook].lock_name)
        warn(f"hook {hook!r} is busy{f', held by {describe_holders(leases)}' if leases else ''}: its events stay")
    if summary.ran < chosen and not (summary.busy or summary.errors or summary.stuck):
        reason = "the command was told to stop" if services.dispatcher.stopped else _HELD_BACK
        warn(f"{plural(chosen - summary.ran, 'event')} not run here: {reason}")


def _failures(summary: Summary) -> str:
    counts = {
        "failed": summary.failed,
        "timed out": summary.timed_out,
        "expired": summary.expired,
        "snoozed": summary.snoozed,
        "cancelled": summary.cancelled,
    }
    return "".join(f"; {count} {status}" for status, count in counts.items() if count)
