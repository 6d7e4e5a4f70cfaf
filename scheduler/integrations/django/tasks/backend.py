"""The backend, which makes hooks of the tasks that are defined, and events of those that are enqueued."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

from django.apps import apps
from django.core import checks
from django.utils.crypto import constant_time_compare

from scheduler.app import services_of
from scheduler.domain.model import event_id_of
from scheduler.domain.names import suggestion
from scheduler.errors import ConfigurationError, InvalidInput
from scheduler.integrations.django.eager import postponed_runs
from scheduler.integrations.django.project import APP, cron
from scheduler.integrations.django.tasks import catalog, results, running
from scheduler.integrations.django.tasks.events import check_arguments, to_event
from scheduler.integrations.django.tasks.interface import (
    BaseTaskBackend,
    InvalidTask,
    InvalidTaskBackend,
    Task,
    TaskResultDoesNotExist,
    refuse_old_django_tasks,
    signals,
    task_backends,
)

# Results that the store does not show yet, by id. Only its open transaction keeps one alive.
_uncommitted: WeakValueDictionary[str, Callable[[], Any]] = WeakValueDictionary()


_TASK_FIELDS = frozenset(field.name for field in fields(Task))


class TaskWithPolicies(Task):  # type: ignore[misc]
    """``@task`` passes the options that it does not know to this class, from Django 6.1 and django-tasks 0.12 on."""

    def __init__(self, **given: Any) -> None:
        if stated := {name: given.pop(name) for name in given.keys() - _TASK_FIELDS}:
            catalog.policies(**stated)(given["func"])
        super().__init__(**given)


class Backend(BaseTaskBackend):  # type: ignore[misc]
    task_class = TaskWithPolicies
    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        if "django_tasks" in sys.modules:  # An app may use it on Django 6 too.
            refuse_old_django_tasks()
        if isinstance(params.get("QUEUES"), str):
            raise ConfigurationError(f'TASKS["{alias}"]["QUEUES"] must be a list of names, not text')
        super().__init__(alias, params)
        self.policies = catalog.read_options(alias, self.options)

    def validate_task(self, task: Any) -> None:
        """Django calls this for each ``Task`` that is made, so it is where tasks become known."""
        super().validate_task(task)
        if task.name == "<lambda>":
            raise InvalidTask("A task is known by its function's name, and a lambda has none.")
        _define(task)

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        self.validate_task(task)
        with postponed_runs():
            event = cron.schedule(**to_event(task, args, kwargs))
            result = replace(results.waiting_result(event.id, event), task=task)
            if (transaction := services_of(cron).registry.framework_transaction()) is not None:
                kept = _uncommitted[result.id] = lambda: results.waiting_result(event.id, event)
                transaction.keep(kept)
            signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        text = str(result_id)
        uncommitted = _uncommitted.get(text)  # First, since it is dropped just after the commit.
        try:
            event_id = event_id_of(text)
        except InvalidInput:
            raise TaskResultDoesNotExist(result_id) from None
        if (result := results.read_result(event_id)) is None and uncommitted is None:
            services_of(cron).registry.move_outboxes()
            result = results.read_result(event_id)
        if result is not None and constant_time_compare(result.id, text):
            return result
        if uncommitted is None:
            raise TaskResultDoesNotExist(result_id)
        return uncommitted()

    def check(self, **kwargs: Any) -> Iterator[checks.CheckMessage]:
        if not apps.is_installed(APP):
            yield checks.Error(f'tasks cannot run: add "{APP}" to INSTALLED_APPS', id="hookcron.E002")
            return
        for name in self.policies:
            if name not in catalog.by_name:
                hint = suggestion(str(name), catalog.by_name)
                yield checks.Warning(f"POLICIES names {name!r}, which is no known task{hint}", id="hookcron.W003")


def register_tasks(modules: Iterable[ModuleType]) -> None:
    """Once the apps are loaded. ``modules`` may hold other backends' tasks, which ``using`` can send here."""
    for status in running.ENDS_FROM_OUTSIDE:
        cron.on(status)(running.report_end)
    found = [each for module in modules for each in vars(module).values() if issubclass(type(each), Task)]
    for task in [*catalog.by_name.values(), *found]:
        _define(task)


def _define(task: Any) -> None:
    known = catalog.by_name.get(task.module_path)
    if known is None or known.func is not task.func:
        catalog.by_name[task.module_path] = known = task
    # A task that is defined before the apps load gets its hooks from ``register_tasks``.
    if apps.apps_ready and catalog.hook_name(known, task.queue_name) not in catalog.names_by_hook:
        _add_hooks(known)


def _add_hooks(task: Any) -> None:
    name, ours = task.module_path, list(_our_backends())
    from_settings = {policy: value for backend in ours for policy, value in backend.policies.get(name, {}).items()}
    chosen = catalog.policies_of(task.func, from_settings)
    callback = running.run_async_task if inspect.iscoroutinefunction(task.func) else running.run_task
    for queue in [task.queue_name, *sorted({queue for backend in ours for queue in backend.queues})]:
        if (hook := catalog.hook_name(task, queue)) not in catalog.names_by_hook:
            try:
                if hook == name and chosen.keys() & catalog.SCHEDULE:
                    _check_needs_no_arguments(task)
                options = chosen if hook == name else _in_another_queue(name, queue, chosen)
                cron.hook(hook, queue=queue, keep_result=True, **options)(callback)
            except InvalidInput as error:
                raise InvalidTask(f"Task {name}: {error}") from None
            registry = services_of(cron).registry
            registry.argument_checks[hook] = partial(check_arguments, task)
            for known_as in (hook, *registry.hooks[hook].formerly):
                catalog.names_by_hook[known_as] = name


def _our_backends() -> Iterator[Backend]:
    for alias in task_backends:
        with suppress(InvalidTaskBackend):  # Only whoever uses that alias needs it.
            if isinstance(backend := task_backends[alias], Backend):
                yield backend


def _in_another_queue(name: str, queue: str, chosen: dict[str, Any]) -> dict[str, Any]:
    """The policies of a task's hook for that queue. It has the same lock, so that one concurrency covers all queues."""
    formerly = [f"{old}@{queue}" for old in services_of(cron).registry.hooks[name].formerly]
    shared = {policy: value for policy, value in chosen.items() if policy not in (*catalog.SCHEDULE, "catch_up")}
    return {"lock_name": name, **shared, "formerly": formerly or None}


def _check_needs_no_arguments(task: Any) -> None:
    try:
        inspect.signature(task.func).bind(*[None] * task.takes_context)
    except TypeError as error:
        raise InvalidInput(f"a schedule passes no arguments, and it is {error}") from None
