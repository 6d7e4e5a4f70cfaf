"""``event schedule``."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import tzinfo
from typing import Any

import click

from scheduler.app import Scheduler, services_of
from scheduler.cli.application import pass_cron
from scheduler.cli.choosing import read_json, store_time, warn_if_paused, warn_if_unknown
from scheduler.cli.output import fail, iso, quiet_option, say, warn
from scheduler.cli.schedules import is_crontab
from scheduler.cli.typed_times import parse_time
from scheduler.domain.model import DEFAULT_PRIORITY, IfExists
from scheduler.domain.times import MINUTE, parse_timezone, to_datetime
from scheduler.errors import EventExists, InvalidInput


class _WithNumberedOptions(click.Command):
    """Takes WP-CLI's ``--0=first --1=second``, which are too many to declare."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        options = [re.sub(r"^--([0-9]{1,6})=", r"--numbered=\1=", arg) for arg in args[:end]]
        try:
            return super().parse_args(ctx, options + args[end:])
        except click.NoSuchOption as error:
            if re.fullmatch(r"-\d", error.option_name):
                raise click.UsageError("a time cannot start with a dash here: write it as '1 hour ago'", ctx) from None
            close = [name for name in error.possibilities or () if name != "--numbered"]
            unknown = click.NoSuchOption(error.option_name, possibilities=close).format_message()
            raise click.UsageError(
                f"{unknown} Give the hook's arguments as --0=first --1=second, "
                """or by name as --kwargs '{"name": "value"}'""",
                ctx,
            ) from None


@click.command("schedule", cls=_WithNumberedOptions)
@click.argument("hook")
@click.argument("next_run", required=False, metavar="[NEXT-RUN]")
@click.argument("recurrence", required=False)
@click.option("--numbered", multiple=True, hidden=True)
@click.option("--args", metavar="JSON", help="The arguments, as an array. Or, each as text: --0=first --1=second.")
@click.option("--kwargs", metavar="JSON", help="The keyword arguments, as an object.")
@click.option("--crontab", metavar="EXPR", help="Repeat at these times, in place of RECURRENCE.")
@click.option("--timezone", metavar="ZONE", help="For NEXT-RUN and a crontab.  [default: the scheduler's]")
@click.option("--key", help="A name that only one of the hook's pending events can have.")
@click.option("--max-delay", metavar="DURATION", help="With replace: the longest that saving again puts a one-off off.")
@click.option("--priority", type=int, default=DEFAULT_PRIORITY, show_default=True, help="Lower starts first.")
@click.option("--lock-name", metavar="NAME", help="Never run beside another event with this lock name.")
@click.option(
    "--if-exists",
    type=click.Choice(["keep", "replace", "error"], case_sensitive=False),
    default="keep",
    show_default=True,
    help="What to do if the key is taken.",
)
@quiet_option
@pass_cron
def schedule_event(
    cron: Scheduler,
    hook: str,
    next_run: str | None,
    recurrence: str | None,
    numbered: Sequence[str],
    args: str | None,
    kwargs: str | None,
    crontab: str | None,
    timezone: str | None,
    key: str | None,
    max_delay: str | None,
    priority: int,
    lock_name: str | None,
    if_exists: IfExists,
    quiet: bool,
) -> None:
    """Schedule an event.

    NEXT-RUN is now (the default), '+1 hour', 'tomorrow 9am', a date or Unix seconds. RECURRENCE is a name from
    'schedule list' or a duration such as 15m; without it the event runs once.

    \b
    Examples:
      hookcron event schedule sync 'tomorrow 9am' daily --0=de
      hookcron event schedule remind '+1 hour' --args '[42]' --key order:42
      hookcron event schedule report --crontab '0 7 * * mon-fri' --timezone Europe/Paris
    """
    if max_delay is not None and (key is None or if_exists != "replace" or recurrence or crontab):
        raise click.UsageError("--max-delay is for a one-off with --key and --if-exists=replace")
    if recurrence is not None and crontab is not None:
        raise click.UsageError("give RECURRENCE or --crontab, not both")
    if recurrence is not None and is_crontab(recurrence):
        recurrence, crontab = None, recurrence
    if next_run is not None and next_run.strip().lower() in services_of(cron).registry.schedules:
        raise click.UsageError(f"the time comes before the recurrence: write now {next_run}")
    if next_run is not None and "*" in next_run:
        raise click.UsageError(f"the time comes before the recurrence: write --crontab {next_run!r}")
    zone = services_of(cron).settings.timezone if timezone is None else parse_timezone(timezone)
    now = store_time(cron)
    if next_run is not None and recurrence is not None:
        _refuse_a_split_time(cron, next_run, recurrence, now, zone)
    at = None if next_run is None else parse_time(next_run, now, zone)
    what: dict[str, Any] = {
        "args": _arguments(numbered, args),
        "kwargs": None if kwargs is None else read_json(kwargs, dict, "--kwargs"),
        "at": None if at is None else to_datetime(at),
        "every": recurrence,
        "crontab": crontab,
        "timezone": None if crontab is None else zone,
        "key": key,
        "max_delay": max_delay,
        "priority": priority,
        "lock_name": lock_name,
    }
    try:
        event = cron.schedule(hook, **what, if_exists="error" if if_exists == "keep" else if_exists)
    except EventExists as error:
        if if_exists == "error":
            raise
        if not quiet:
            say(f"Nothing was scheduled: {error}. To change it, add --if-exists=replace.")
        return
    repeats = "" if event.recurrence is None else f" {event.recurrence.describe()}."
    if not quiet:
        say(f"Scheduled event {event.id} of {hook!r} for {iso(event.due_at, zone)}.{repeats}")
    warn_if_unknown(cron, hook, "the event waits for a process that has")
    if at is not None and at < now - MINUTE:
        warn("that time has passed, so the event is due at once")
    warn_if_paused(cron, event)


def _refuse_a_split_time(cron: Scheduler, next_run: str, recurrence: str, now: int, zone: tzinfo) -> None:
    """Without quotes, the second half of ``tomorrow 9am`` arrives as the recurrence."""
    try:
        services_of(cron).requests.recurrence(recurrence, None, None, None)
    except InvalidInput:
        whole = f"{next_run} {recurrence}"
        with suppress(InvalidInput):
            parse_time(whole, now, zone)
            raise click.UsageError(f"{recurrence!r} is no recurrence: as part of the time, write {whole!r}") from None


def _arguments(numbered: Sequence[str], array: str | None) -> Any:
    if array is not None:
        if numbered:
            raise click.UsageError("give the arguments with --args or with --0=, --1=, not both")
        return read_json(array, list, "--args")
    values = {number: value for number, _, value in (each.partition("=") for each in numbered)}
    try:
        return [values[str(number)] for number in range(len(numbered))]
    except KeyError as missing:
        raise fail(f"--{missing.args[0]}= is missing: number the arguments from 0, each once") from None
