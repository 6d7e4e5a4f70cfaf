"""The tasks that this process's code has defined. A stored name is only ever looked up here."""

from typing import Any

by_name: dict[str, Any] = {}
names_by_hook: dict[str, str] = {}


def hook_name(task: Any, queue: str) -> str:
    """A hook is in one queue, so a task has a further hook for each queue that ``using`` may send it to."""
    name: str = task.module_path
    return name if queue == by_name[name].queue_name else f"{name}@{queue}"


def task_of(hook: str) -> Any:
    """The task as it was defined; None if the hook is not a task's."""
    return by_name[names_by_hook[hook]] if hook in names_by_hook else None
