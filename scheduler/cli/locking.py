"""``lock``: the guard around another program, and who holds what."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, tzinfo
from typing import Any

import click

from scheduler.app import Scheduler, services_of
from scheduler.cli.application import pass_cron
from scheduler.cli.exits import Exit, fail
from scheduler.cli.output import Fields, Listing, iso, listing_options
from scheduler.execution import process_supervisor
from scheduler.guard.exclusion import Guarded
from scheduler.settings import Settings
from scheduler.times import LONGEST_DURATION, SECOND, to_datetime

_BEAT_SECONDS = 0.1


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
    with cron.lock(name, wait=LONGEST_DURATION / SECOND if wait == "forever" else wait) as guarded:
        status = _run(command, guarded, services_of(cron).settings)
    if status is None:
        raise fail(f"the guard on {name!r} was lost, so the command was ended", Exit.UNAVAILABLE)
    click.get_current_context().exit(status)


def _run(command: Sequence[str], guarded: Guarded, settings: Settings) -> int | None:
    """The command's exit status, or None if the guard was lost."""
    theirs, ours = os.pipe()
    os.set_inheritable(theirs, True)
    os.set_blocking(ours, False)
    process_supervisor.adopt_orphans()  # In case the supervisor is the one that is killed.
    terms = (theirs, os.getpgrp(), settings.lease, settings.grace / 4)

    def tell(message: int) -> None:
        with suppress(BrokenPipeError, BlockingIOError):
            os.write(ours, bytes([message]))

    def pass_on(number: int, frame: object) -> None:
        # A terminal sends these two to the command as well, and twice often means "stop at once".
        if number not in (signal.SIGINT, signal.SIGQUIT) or not _in_foreground():
            tell(number)

    lost = False
    with open(ours, "wb"), _handling(pass_on):
        with open(theirs, "rb"):
            # In a process group of its own, it outlives a kill of ours.
            argv = [sys.executable, "-P", process_supervisor.__file__, *map(str, terms), *command]
            process = subprocess.Popen(argv, close_fds=False, process_group=0)
        while process.poll() is None:
            lost = guarded.cancelled
            tell(process_supervisor.LOST if lost else process_supervisor.BEAT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_BEAT_SECONDS)
        if process.returncode < 0:
            process_supervisor.kill_descendants()
    return None if lost else process_supervisor.shell_status(process.returncode)


@contextmanager
def _handling(handler: Any) -> Iterator[None]:
    previous = process_supervisor.handle_signals(handler)
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def _in_foreground() -> bool:
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
