"""Django's task interface: ``django.tasks`` from Django 6 on, and the package django-tasks before."""

import re
from functools import cache
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import django

from scheduler.errors import ConfigurationError

_BUILT_IN = django.VERSION >= (6, 0)
_PACKAGE = "django.tasks" if _BUILT_IN else "django_tasks"
if find_spec(_PACKAGE) is None:
    raise ImportError(f"Django {django.get_version()} has no tasks of its own: install django-tasks")


@cache
def refuse_old_django_tasks() -> None:
    """Before 0.12 its tasks and results have other fields."""
    installed = version("django-tasks")
    if [int(number) for number in re.findall("[0-9]+", installed)[:2]] < [0, 12]:
        raise ConfigurationError(
            f"hookcron's task backend needs django-tasks 0.12 or later, and {installed} is installed: upgrade it, "
            "with any package that pins it, such as Wagtail, or name another backend in TASKS"
        )


if not _BUILT_IN:
    refuse_old_django_tasks()
import_module(f"{_PACKAGE}.checks")  # django-tasks registers them only as an installed app, which it need not be.
_base, _exceptions = import_module(f"{_PACKAGE}.base"), import_module(f"{_PACKAGE}.exceptions")

signals: Any = import_module(f"{_PACKAGE}.signals")
task_backends: Any = import_module(_PACKAGE).task_backends
normalize_json: Any = import_module("django.utils.json" if _BUILT_IN else "django_tasks.utils").normalize_json
BaseTaskBackend: Any = import_module(f"{_PACKAGE}.backends.base").BaseTaskBackend
Task: Any = _base.Task
TaskContext: Any = _base.TaskContext
TaskError: Any = _base.TaskError
TaskResult: Any = _base.TaskResult
TaskResultStatus: Any = _base.TaskResultStatus
InvalidTask: Any = _exceptions.InvalidTask if _BUILT_IN else _exceptions.InvalidTaskError
InvalidTaskBackend: Any = _exceptions.InvalidTaskBackend if _BUILT_IN else _exceptions.InvalidTaskBackendError
TaskResultDoesNotExist: Any = _exceptions.TaskResultDoesNotExist
