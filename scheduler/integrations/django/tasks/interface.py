"""Django's task interface: ``django.tasks`` from Django 6 on, and the package django-tasks before."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import django

_BUILT_IN = django.VERSION >= (6, 0)
_PACKAGE = "django.tasks" if _BUILT_IN else "django_tasks"
if find_spec(_PACKAGE) is None:
    raise ImportError(f"Django {django.get_version()} has no tasks of its own: install django-tasks")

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
TaskResultDoesNotExist: Any = _exceptions.TaskResultDoesNotExist
