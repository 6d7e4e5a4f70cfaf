"""A backend for Django's tasks. Each task is a hook, and each ``enqueue`` an event."""

from typing import TYPE_CHECKING, Any

from scheduler.integrations.django.tasks.catalog import policies

if TYPE_CHECKING:
    from scheduler.integrations.django.tasks.backend import Backend

__all__ = ["Backend", "policies"]


def __getattr__(name: str) -> Any:
    # Celery and others import every app's ``tasks``, also on sites that have no task interface.
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from scheduler.integrations.django.tasks.backend import Backend

    return Backend
