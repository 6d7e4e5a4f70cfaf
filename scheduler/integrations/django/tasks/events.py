"""From an enqueued task to the fields of an event, and back."""

import inspect
import json
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import starmap
from typing import Any, NamedTuple

from django.conf import settings
from django.db.models import Model
from django.utils import timezone

from scheduler.domain.annotations import advice_for
from scheduler.domain.arguments import plain_arguments
from scheduler.domain.model import DEFAULT_PRIORITY, SECRET_DIGITS
from scheduler.errors import InvalidInput
from scheduler.integrations.django.tasks import catalog
from scheduler.integrations.django.tasks.interface import InvalidTask, InvalidTaskBackend, normalize_json, task_backends

# A keyword argument that no parameter can be named like. It carries what an event has no field for, and so follows the
# task through retries and exports.
_EXTRA = "django.tasks"


class Enqueued(NamedTuple):
    task: Any
    kwargs: dict[str, Any]
    enqueued_at: datetime
    secret: str  # Follows the event's id in the result's. Empty for a task that no ``enqueue`` of this release made.


def as_json(value: Any) -> Any:
    """As Django's backends store it: tuples become lists, and keys and choices plain text."""
    return json.loads(json.dumps(normalize_json(value)))


def to_event(task: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments for ``cron.schedule``."""
    defined, (args, kwargs) = catalog.by_name[task.module_path], _plain_arguments(task, args, kwargs)
    extra = {"secret": f"{secrets.randbelow(10**SECRET_DIGITS):0{SECRET_DIGITS}}"}
    if _EXTRA in kwargs:
        raise InvalidTask(f"The keyword argument {_EXTRA!r} is reserved.")
    hook, at = catalog.hook_name(task, task.queue_name), task.run_after
    if hook not in catalog.names_by_hook:  # QUEUES allows any name, and no worker could know them all.
        hook, extra["queue_name"] = task.module_path, task.queue_name
    if task.backend != defined.backend:
        extra["backend"] = task.backend
    if at is not None:
        at = _aware(at)
        extra["enqueued_at"] = _aware(timezone.now()).isoformat()
        extra["run_after"] = at.isoformat()
    return {
        "hook": hook,
        "args": args,
        "kwargs": {**kwargs, _EXTRA: extra},
        "at": at,
        "priority": DEFAULT_PRIORITY - int(task.priority),  # Django starts the higher number first.
    }


def _plain_arguments(task: Any, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """By a hook's rules where the annotation names a type that JSON lacks, and by Django's elsewhere."""
    annotations = catalog.annotations_of(task.func, task.takes_context)
    annotated = annotations.places(args, kwargs)

    def plain(place: int | str, value: Any) -> Any:
        if isinstance(value, Model):
            raise TypeError(f"Unsupported type: {type(value).__name__}{advice_for(value)}")
        return value if place in annotated else as_json(value)

    args, kwargs = list(starmap(plain, enumerate(args))), {name: plain(name, kwargs[name]) for name in kwargs}
    if annotated:
        args, kwargs = plain_arguments(args, kwargs, [annotations])
        annotations.restore(args, kwargs)  # What would fail the run fails the caller.
    return args, kwargs


def from_event(hook: str, kwargs: dict[str, Any], priority: int, first_due_at: datetime) -> Enqueued:
    task, kwargs, enqueued_at = catalog.task_of(hook), dict(kwargs), first_due_at
    extra = kwargs.pop(_EXTRA, {})
    changes = {
        "priority": max(-100, min(100, DEFAULT_PRIORITY - priority)),
        "queue_name": extra.get("queue_name") or hook.partition("@")[2] or task.queue_name,
        "backend": extra["backend"] if extra.get("backend") in task_backends else task.backend,
    }
    if "run_after" in extra:
        changes["run_after"] = site_time(datetime.fromisoformat(extra["run_after"]))
        enqueued_at = datetime.fromisoformat(extra["enqueued_at"])
    if any(getattr(task, name) != value for name, value in changes.items()):
        with suppress(InvalidTask, InvalidTaskBackend):  # Changed settings must not strand the event.
            task = replace(task, **changes)
    return Enqueued(task, kwargs, site_time(enqueued_at), extra.get("secret", ""))


def check_arguments(task: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raises InvalidInput unless an event's arguments fit the task as it is defined now."""
    own = {name: value for name, value in kwargs.items() if name != _EXTRA}
    try:
        inspect.signature(task.func, follow_wrapped=False).bind(*[None] * task.takes_context, *args, **own)
    except TypeError as error:
        raise InvalidInput(f"the arguments do not fit the task {task.module_path}: {error}") from None


def site_time(moment: datetime) -> datetime:
    """Naive where the site's own times are."""
    return moment if settings.USE_TZ else timezone.make_naive(moment, timezone.get_default_timezone())


def _aware(moment: datetime) -> datetime:
    return moment if timezone.is_aware(moment) else timezone.make_aware(moment, timezone.get_default_timezone())
