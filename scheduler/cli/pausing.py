"""``pause`` and ``resume``."""

import click

from scheduler.app import Scheduler, services_of
from scheduler.cli.application import pass_cron
from scheduler.cli.choosing import hook_name, hook_rows, warn_if_unknown
from scheduler.cli.output import plural, program, say, warn
from scheduler.domain.names import check_name

_key = click.option("--key", help="Only the hook's events with this key.")


@click.command()
@click.argument("hook")
@_key
@pass_cron
def pause(cron: Scheduler, hook: str, key: str | None) -> None:
    """Start no event of a hook, or none with one key, on any host. A run in progress goes on.

    \b
    Examples:
      hookcron pause newsletter
      hookcron pause report --key customer:42
    """
    services_of(cron).scheduling.set_paused(hook, key, True)
    say(f"Paused {_name(hook, key)}. Its events stay due until it is resumed.")
    warn_if_unknown(cron, hook, "the pause holds for any process that has")
    if key is not None and not cron.events(hook, key=key, limit=1):
        warn(f"hook {hook!r} has no pending event with this key: the pause holds for those to come")


@click.command()
@click.argument("hook")
@_key
@pass_cron
def resume(cron: Scheduler, hook: str, key: str | None) -> None:
    """Let a paused hook or key run again.

    \b
    Example:
      hookcron resume newsletter
    """
    name, store = hook_name(cron, hook), services_of(cron).store
    row, keys = hook_rows(cron).get(name), store.read(lambda session: store.hooks.paused_keys(session, name))
    hook_is_paused = bool(row and row.paused)
    if hook_is_paused if key is None else (name, check_name(key, "key")) in keys:
        services_of(cron).scheduling.set_paused(hook, key, False)
        say(f"Resumed {_name(hook, key)}.")
    else:
        say(f"Hook {hook!r} was not paused." if key is None else f"The key {key!r} of {hook!r} was not paused.")
    if key is None and keys:
        warn(f"it still has {plural(len(keys), 'paused key')}, such as {min(keys)[1]!r}: resume each with --key")
    if key is not None and hook_is_paused:
        warn(f"the whole hook is still paused: {program()} resume without --key lets it run")
    warn_if_unknown(cron, hook, "it runs only in a process that has")


def _name(hook: str, key: str | None) -> str:
    return repr(hook) if key is None else f"the key {key!r} of {hook!r}"
