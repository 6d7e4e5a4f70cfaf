"""The installed app, which imports every ``hooks.py`` and, for the task backend, every ``tasks.py``."""

import difflib
import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from django.apps import AppConfig, apps
from django.conf import settings
from django.core import checks
from django.utils.module_loading import import_string, module_has_submodule

from scheduler.app import services_of
from scheduler.errors import ConfigurationError
from scheduler.integrations.django.middleware import project_spawner
from scheduler.integrations.django.project import APP, cron, under_test


class HookCronConfig(AppConfig):
    name = APP
    label = "hookcron"
    verbose_name = "hookcron"
    default_auto_field = "django.db.models.AutoField"

    def ready(self) -> None:
        services_of(cron)
        checks.register(check_settings)
        _import_from_apps("hooks")
        if _is_task_backend():
            from scheduler.integrations.django.tasks.backend import register_tasks

            register_tasks(_import_from_apps("tasks"))


def check_settings(**_: Any) -> list[checks.CheckMessage]:
    """Mistakes that would otherwise show only on a web server, or never."""
    found: list[checks.CheckMessage] = [
        checks.Warning(f"the setting {name} is not read: did you mean HOOKCRON?", id="hookcron.W001")
        for name in difflib.get_close_matches("HOOKCRON", dir(settings), cutoff=0.85)
        if name != "HOOKCRON"
    ]
    if not under_test():
        try:
            project_spawner()
        except ConfigurationError as error:
            found.append(checks.Error(str(error), id="hookcron.E001"))
    return found


def _import_from_apps(name: str) -> list[ModuleType]:
    packages = [app.name for app in apps.get_app_configs()]
    # A new project has no app yet, and the package that startproject makes is not one.
    urls = getattr(settings, "ROOT_URLCONF", None)
    if isinstance(urls, str) and "." in urls:
        packages.append(urls.partition(".")[0])
    return [import_module(f"{each}.{name}") for each in packages if module_has_submodule(import_module(each), name)]


def _is_task_backend() -> bool:
    """Whether TASKS names our backend or a subclass. On other sites, ``tasks.py`` is somebody else's to import."""
    backends = getattr(settings, "TASKS", None)
    for params in backends.values() if isinstance(backends, dict) else ():
        path = params.get("BACKEND", "") if isinstance(params, dict) else ""
        try:
            import_string(path)
        except ImportError:
            if path.startswith(APP):  # Django's own check reports the others.
                raise
    return f"{APP}.tasks.backend" in sys.modules
