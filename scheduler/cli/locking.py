"""``lock``: the guard around another program, and who holds what."""

from collections.abc import Sequence
from datetime import UTC, tzinfo
from typing import Any

import click

from scheduler.app import Scheduler, services_of
from scheduler.cli.application import pass_cron
from scheduler.cli.exits import Exit, fail
from scheduler.cli.output import Fields, Listing, iso, listing_options
from scheduler.times import LONGEST_DURATION, SECOND, to_datetime


def _fields(zone: tzinfo) -> Fields:
    return {
        "name": lambda lease: lease.name,
        "slot": lambda lease: lease.slot,
        "holder": lambda lease: lease.holder,
        "host": lambda lease: lease.host,
        "pid": lambda lease: lease.pid,
        "since": lambda lease: iso(to_datetime(lease.acquired_at), zone),
        "last_heartbeat": lambda lease: iso(to_datetime(lease.heartbeat_at), zone),
        "expires": lambda lease: iso(to_datetime(lease.expires_at), zone),
        "state": lambda lease: "silent" if lease.expired else "held",
    }


@click.command("list")
@listing_options(_fields(UTC), "name,holder,since,last_heartbeat,state")
@pass_cron
def list_locks(cron: Scheduler, listing: Listing) -> None:
    """List who holds a guard in this store. A silent holder has let its lease expire.

    \b
    Example:
      hookcron lock list --format=json
    """
    listing.show(services_of(cron).guard.leases(), _fields(services_of(cron).settings.timezone))


class _LockOrList(click.Command):
    """The ``--`` tells the two apart, so that a lock may be called "list"."""

    def make_context(
        self, info_name: str | None, args: list[str], parent: click.Context | None = None, **extra: Any
    ) -> click.Context:
        if "--" not in args and args[:1] == ["list"]:
            return list_locks.make_context(f"{info_name} list", args[1:], parent, **extra)
        end = args.index("--") if "--" in args else len(args)
        context = super().make_context(info_name, args[:end], parent, **extra)
        context.params["command"] = args[end + 1 :]
        if context.args or not context.params["command"]:
            raise click.UsageError("write the command after two dashes: lock NAME -- COMMAND", context)
        return context


@click.command(cls=_LockOrList, context_settings={"allow_extra_args": True}, options_metavar="")
@click.argument("name", metavar="NAME [OPTIONS] -- COMMAND...")
@click.option(
    "--wait",
    is_flag=False,
    flag_value="forever",
    default="0",
    metavar="[DURATION]",
    help="If it is held, wait this long; without a duration, for as long as it takes.",
)
@pass_cron
def lock(cron: Scheduler, name: str, wait: str, command: Sequence[str]) -> None:
    """Run a command under a lock, like flock across hosts. 'lock list' shows the holders.

    A hook's name keeps that hook out. Exits as the command does, or with 75 if the lock is held.
    If the guard is lost, the command and all that it started are ended.

    \b
    Examples:
      hookcron lock backup --wait 10m -- ./backup.sh --full
      hookcron lock list
    """
    from scheduler.execution.posix.foreground import run_in_foreground

    with cron.lock(name, wait=LONGEST_DURATION / SECOND if wait == "forever" else wait) as guarded:
        end = run_in_foreground(command, guarded, services_of(cron).settings, None)
    if end.reason == "guard_lost":
        raise fail(f"the guard on {name!r} was lost, so the command was ended", Exit.UNAVAILABLE)
    click.get_current_context().exit(end.exit_code)
