"""``event delete`` and ``event unschedule``."""

from collections.abc import Callable, Sequence

import click

from scheduler.app import Scheduler, services_of
from scheduler.cli.application import pass_cron
from scheduler.cli.choosing import ID, Choice, choice_options, hook_name, hook_rows, store_time
from scheduler.cli.output import fail, plural, program, quiet_option, say, warn
from scheduler.store.connection.session import Session


@click.command("delete")
@click.argument("hooks", nargs=-1, metavar="[HOOK]...")
@choice_options
@click.option("--all", "everything", is_flag=True, help="The events of every hook.")
@click.option("--id", "ids", type=ID, multiple=True, metavar="ID", help="This event.")
@quiet_option
@pass_cron
def delete_events(
    cron: Scheduler, hooks: Sequence[str], choice: Choice, everything: bool, ids: Sequence[int], quiet: bool
) -> None:
    """Delete pending events. Runs in progress go on, but are not retried.

    \b
    Examples:
      hookcron event delete remind --match-args='[42]'
      hookcron event delete --all --exclude=backup
    """
    hooks = choice.target(cron, hooks, everything, ids)
    store = services_of(cron).store
    present = store.events.count()
    choice.check_excluded(cron, present, "nothing was deleted")
    names = [] if ids else [hook for hook in hooks or present if hook not in choice.excluded]
    if choice.due_now:
        now = store_time(cron)
        names, ids = [], [event.id for hook in names for event in choice.events(cron, hook, now)]

    def cancel(session: Session) -> int:
        by_hook = sum(store.cancellations.cancel(session, hook, choice.key, choice.args) for hook in names)
        return by_hook + store.cancellations.cancel_events(session, ids)

    deleted = _remove(cron, cancel)
    if not deleted and not everything and not choice.due_now:
        raise fail(f"no pending event matches: see {program()} event list --fields=id,hook,args,key")
    for hook in hooks:
        if hook not in present:
            warn(f"hook {hook!r} had no events")
    if not quiet:
        say(f"Deleted {plural(deleted, 'event')}.")


@click.command("unschedule")
@click.argument("hook")
@quiet_option
@pass_cron
def unschedule_hook(cron: Scheduler, hook: str, quiet: bool) -> None:
    """Delete all of one hook's events.

    \b
    Example:
      hookcron event unschedule sync
    """
    store, name = services_of(cron).store, hook_name(cron, hook)
    deleted = _remove(cron, lambda session: store.cancellations.cancel(session, name))
    if not deleted:
        raise fail(f"hook {hook!r} has no events")
    if not quiet:
        say(f"Unscheduled {plural(deleted, 'event')} of {hook!r}.")


def _remove(cron: Scheduler, cancel: Callable[[Session], int]) -> int:
    before = hook_rows(cron)
    deleted = services_of(cron).store.write(cancel)
    for hook, row in hook_rows(cron).items():
        if hook in before and before[hook].pending and not row.pending:
            warn(
                f"the code declares a schedule for {hook!r}, which comes back when a process next starts: "
                f"remove it there, or use {program()} pause"
            )
    return deleted
