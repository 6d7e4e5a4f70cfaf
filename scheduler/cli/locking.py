"""``lock``: the guard around another program, and who holds what."""

from collections.abc import Sequence
from datetime import UTC, tzinfo
from typing import Any

import click

from scheduler.app import Scheduler, services_of
from scheduler.cli.application import pass_cron_or_store
from scheduler.cli.output import Exit, Fields, Listing, fail, iso, listing_options
from scheduler.domain.times import LONGEST_DURATION, SECOND, describe_duration, parse_duration, to_datetime
from scheduler.errors import LockBusy
from scheduler.system.platforms import require_posix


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
@pass_cron_or_store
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
@click.option("--once-per", metavar="DURATION", help="Do not run it if it has started, on any host, in this period.")
@click.option("--timeout", metavar="DURATION", help="End the command after this long, and exit with 124.")
@click.option("-q", "--quiet", is_flag=True, help="Print nothing if the lock is held or the period has not passed.")
@pass_cron_or_store
def lock(
    cron: Scheduler,
    name: str,
    wait: str,
    once_per: str | None,
    timeout: str | None,
    quiet: bool,
    command: Sequence[str],
) -> None:
    """Run a command under a lock, like flock across hosts. 'lock list' shows the holders.

    A hook's name keeps that hook out. Exits as the command does, or with 75 if it was not run.
    If the guard is lost, the command and all that it started are ended. With no app, HOOKCRON_URL is enough.

    \b
    Examples:
      hookcron lock backup --wait 10m -- ./backup.sh --full
      hookcron lock report --once-per 1d --timeout 1h --quiet -- ./report.sh
      hookcron lock list
    """
    period = None if once_per is None else parse_duration(once_per, "--once-per")
    limit = None if timeout is None else parse_duration(timeout, "--timeout")
    require_posix("hookcron lock NAME -- COMMAND", "use cron.lock(NAME) in Python")
    from scheduler.execution.process.foreground import run_in_foreground

    services, context = services_of(cron), click.get_current_context()
    try:
        with cron.lock(name, wait=LONGEST_DURATION / SECOND if wait == "forever" else wait) as guarded:
            if period is not None and not services.exclusion.take_turn(services.registry.name_of(name), period):
                raise LockBusy(f"{name!r} has already run in this period of {describe_duration(period)}")
            end = run_in_foreground(command, guarded, services.settings, limit and limit / SECOND)
    except LockBusy:
        if quiet:
            context.exit(int(Exit.BUSY))
        raise
    if end.reason == "guard_lost":
        raise fail(f"the guard on {name!r} was lost, so the command was ended", Exit.UNAVAILABLE)
    if end.reason == "timed_out":
        raise fail(f"the command passed its timeout of {describe_duration(limit or 0)} and was ended", Exit.TIMED_OUT)
    context.exit(end.exit_code)
