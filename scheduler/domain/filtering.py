"""From the hooks and queues that a trigger names to a HookFilter. A misspelt name would silently run nothing."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from scheduler.domain.names import check_name, suggestion
from scheduler.domain.registry import DEFAULT_QUEUE, Function, HookFilter, Registry
from scheduler.errors import InvalidInput

Hooks: TypeAlias = str | Function | Iterable[str | Function]
Queues: TypeAlias = str | Iterable[str]


def parse_filter(registry: Registry, hooks: Hooks | None, queues: Queues | None) -> HookFilter:
    only = HookFilter(None if hooks is None else _parse_hooks(registry, hooks), parse_queues(queues))
    check_queues(registry, only)
    for name in sorted(only.hooks or ()):
        if not only.admits(hook := registry.hooks[name]):
            raise InvalidInput(f"hook {name!r} is in the queue {hook.queue!r}: name that queue too, or none")
    return only


def parse_queues(queues: Queues | None) -> frozenset[str] | None:
    """Text may list several, with commas, as an option or an environment variable does."""
    if queues is None:
        return None
    given = (text for each in _listed(queues) for text in (_split(each) if isinstance(each, str) else [each]))
    return frozenset(check_name(name, "queue") for name in given)


def check_queues(registry: Registry, only: HookFilter) -> None:
    known = {DEFAULT_QUEUE, *(hook.queue for hook in registry.hooks.values())}
    if unknown := (only.queues or frozenset()) - known:
        name = min(unknown)
        raise InvalidInput(
            f"no hook is in the queue {name!r}{suggestion(name, known)}; the queues are {', '.join(sorted(known))}"
        )


def unknown_hook(registry: Registry, name: str) -> str:
    return f"the app has no hook {name!r}{suggestion(name, registry.hooks)}"


def _parse_hooks(registry: Registry, hooks: Hooks) -> frozenset[str]:
    names = set()
    for each in _listed(hooks):
        # A hook's own name may hold a comma.
        for hook in _split(each) if isinstance(each, str) and each not in registry.hooks else [each]:
            if (name := registry.name_of(hook)) not in registry.hooks:
                raise InvalidInput(unknown_hook(registry, name))
            names.add(name)
    return frozenset(names)


def _listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]


def _split(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()] or [""]
