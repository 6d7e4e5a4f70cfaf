"""The options by which commands choose events, and what they need to know about hooks."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

import click

from scheduler.app import Scheduler, services_of
from scheduler.cli.output import fail, program, warn
from scheduler.domain import filtering
from scheduler.domain.arguments import dump_arguments
from scheduler.domain.model import Event, Run
from scheduler.domain.names import check_name
from scheduler.scheduling.renames import Renames

# As functions, so that --help does not print the bounds.
ID = click.IntRange(1, 2**63 - 1).__call__
LIMIT = click.IntRange(0, 2**62).__call__

restart_option = click.option("--restart", is_flag=True, help="Start over, and not from the checkpoint.")


def store_time(cron: Scheduler) -> int:
    return services_of(cron).store.read(services_of(cron).store.now)


def hook_rows(cron: Scheduler) -> dict[str, Any]:
    return services_of(cron).store.read(services_of(cron).store.hooks.read)


def hook_name(cron: Scheduler, hook: str) -> str:
    """Its present name, under which its events and runs are stored once this returns."""
    return services_of(cron).scheduling.adopted(hook)


def find_run(cron: Scheduler, run_id: int) -> Run:
    if (run := cron.get_run(run_id)) is None:
        raise fail(f"there is no run {run_id}")
    return run


def unknown_hook(cron: Scheduler, hook: str) -> str:
    return filtering.unknown_hook(services_of(cron).registry, hook)


def warn_if_unknown(cron: Scheduler, hook: str, consequence: str) -> None:
    if services_of(cron).registry.name_of(hook) not in services_of(cron).registry.hooks:
        warn(f"{unknown_hook(cron, hook)}: {consequence}")


def warn_if_paused(cron: Scheduler, event: Event) -> None:
    if (row := hook_rows(cron).get(event.hook)) and row.paused:
        warn(f"hook {event.hook!r} is paused: the event waits for {program()} resume")
    if event.paused:
        warn(f"the key {event.key!r} is paused: the event waits for {program()} resume --key")


def read_json(text: str, kind: type[list[Any]] | type[dict[str, Any]], option: str) -> Any:
    example = """'["de", 42]'""" if kind is list else """'{"language": "de"}'"""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"not JSON ({error}); write it as in {example}", param_hint=option) from None
    if not isinstance(value, kind):
        raise click.BadParameter(f"give a JSON {'array' if kind is list else 'object'}: {example}", param_hint=option)
    return value


@dataclass(frozen=True)
class Choice:
    """Which of a hook's events a command is about, and which hooks it leaves out."""

    due_now: bool
    excluded: frozenset[str]
    key: str | None
    args: list[Any] | None

    def events(self, cron: Scheduler, hook: str | None, now: int) -> Iterator[Event]:
        found = services_of(cron).store.events.find(
            hook, key=self.key, args=self.args, due_by=now if self.due_now else None
        )
        return (event for event in found if event.hook not in self.excluded)

    @property
    def narrows(self) -> bool:
        return self.key is not None or self.args is not None

    def target(self, cron: Scheduler, hooks: Sequence[str], everything: bool, ids: Sequence[int]) -> list[str]:
        """The hooks that were named to a command that acts on events, where a typo must not widen the choice."""
        if ids and (hooks or everything or self.due_now or self.excluded or self.narrows):
            raise click.UsageError("--id names events by itself: leave out the hooks and the other options")
        if not (hooks or everything or self.due_now or ids):
            raise click.UsageError("name a hook, or give --due-now, --all or --id")
        if everything and (hooks or self.due_now):
            raise click.UsageError("--all goes with neither a hook nor --due-now")
        # Also those that are excluded, or their events would be met under a former name.
        Renames(services_of(cron).store).adopt(services_of(cron).registry.hooks.values())
        return [services_of(cron).registry.name_of(hook) for hook in hooks]

    def check_excluded(self, cron: Scheduler, stored: Collection[str], outcome: str) -> None:
        """Refuses a misspelt name, which would exclude nothing."""
        registry = services_of(cron).registry
        for hook in sorted(self.excluded.difference(stored, registry.hooks, registry.renamed)):
            if hook and hook == hook.strip() and "," not in hook:
                raise fail(f"--exclude names {hook!r}, which is no hook here; {outcome}")


def choice_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a command the four options, as one argument called ``choice``."""

    @click.option("--due-now", is_flag=True, help="Only events that are due.")
    @click.option("--exclude", multiple=True, metavar="HOOK,HOOK", help="Leave these hooks out.")
    @click.option("--key", help="Only events with this key.")
    @click.option("--match-args", metavar="JSON", help="Only events with this array of arguments, or this one text.")
    @wraps(command)
    def with_choice(
        *args: Any, due_now: bool, exclude: Sequence[str], key: str | None, match_args: str | None, **kwargs: Any
    ) -> Any:
        # The whole text too, since a hook's name may hold a comma.
        names = [*exclude, *(name.strip() for names in exclude for name in names.split(","))]
        renamed = services_of(click.get_current_context().obj.cron).registry.renamed
        excluded = frozenset([*names, *(renamed[name] for name in names if name in renamed)])
        wanted = None
        if match_args is not None:
            is_array = match_args.lstrip().startswith("[")
            dump_arguments(wanted := read_json(match_args, list, "--match-args") if is_array else [match_args])
        choice = Choice(due_now, excluded, None if key is None else check_name(key, "key"), wanted)
        return command(*args, choice=choice, **kwargs)

    return with_choice
