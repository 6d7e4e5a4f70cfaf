"""The tasks that this process's code has defined, and their policies. A stored name is only ever looked up here."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, TypeVar, Unpack

from scheduler.domain import limits
from scheduler.domain.annotations import Annotations
from scheduler.domain.policies import Repetition, TaskPolicies, check_options
from scheduler.errors import ConfigurationError, InvalidInput

F = TypeVar("F", bound=Callable[..., Any])

SCHEDULE = tuple(Repetition.__annotations__)
_DJANGOS = {"priority": "priority", "queue": "queue_name"}

by_name: dict[str, Any] = {}
names_by_hook: dict[str, str] = {}


def hook_name(task: Any, queue: str) -> str:
    """A hook is in one queue, so a task has a further hook for each queue that ``using`` may send it to."""
    name: str = task.module_path
    return name if queue == by_name[name].queue_name else f"{name}@{queue}"


@cache
def annotations_of(function: Callable[..., Any], takes_context: bool) -> Annotations:
    """Of the parameters that ``enqueue`` fills."""
    return Annotations(partial(function, None) if takes_context else function)


def task_of(hook: str) -> Any:
    """The task as it was defined; None if the hook is not a task's."""
    return by_name[names_by_hook[hook]] if hook in names_by_hook else None


def policies(**given: Unpack[TaskPolicies]) -> Callable[[F], F]:
    """Gives a task the schedule and policies that ``cron.hook`` takes. It goes below ``@task``."""
    _check_names(given)

    def mark(function: F) -> F:
        if not inspect.isfunction(function):
            raise InvalidInput("@policies takes the function itself: put it below @task")
        vars(function)["hookcron_policies"] = getattr(function, "hookcron_policies", {}) | given
        return function

    return mark


def read_options(alias: str, options: Any) -> Mapping[str, Mapping[str, Any]]:
    """Policies by task name, from a backend's OPTIONS."""
    place = f'TASKS["{alias}"]["OPTIONS"]'
    if not isinstance(options, Mapping) or options.keys() - {"POLICIES"}:
        raise ConfigurationError(f'{place} takes only "POLICIES": the other settings go in HOOKCRON')
    by_task = options.get("POLICIES", {})
    if not isinstance(by_task, Mapping) or not all(isinstance(given, Mapping) for given in by_task.values()):
        raise ConfigurationError(f'{place}["POLICIES"] must look like {{"shop.tasks.send": {{"retries": 3}}}}')
    for name, given in by_task.items():
        try:
            _check_names(given)
        except InvalidInput as error:
            raise ConfigurationError(f'in {place}["POLICIES"]["{name}"], {error}') from None
    return by_task


def policies_of(function: Callable[..., Any], from_settings: Mapping[str, Any]) -> dict[str, Any]:
    """As arguments for ``cron.hook``. The settings have the last word."""
    stated = {**getattr(function, "hookcron_policies", {}), **from_settings}
    chosen = {name: value for name, value in stated.items() if value is not None}
    # Tasks run side by side, but whoever names a lock wants one holder.
    return {"concurrency": 1 if "lock_name" in chosen else limits.CONCURRENCY, **chosen}


def _check_names(given: Mapping[str, Any]) -> None:
    for name in given:
        if name in _DJANGOS:
            raise InvalidInput(f"{name} is Django's to set: write @task({_DJANGOS[name]}=...)")
    check_options(given, TaskPolicies, "policy")
