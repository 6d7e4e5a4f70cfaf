"""The installed app, which imports every ``hooks.py``."""

from importlib import import_module

from django.apps import AppConfig
from django.conf import settings
from django.core import checks
from django.utils.module_loading import autodiscover_modules, module_has_submodule

from scheduler.app import services_of
from scheduler.integrations.django.checks import check_settings
from scheduler.integrations.django.project import cron


class HookCronConfig(AppConfig):
    name = "scheduler.integrations.django"
    label = "hookcron"
    verbose_name = "hookcron"

    def ready(self) -> None:
        services_of(cron)
        checks.register(check_settings)
        autodiscover_modules("hooks")
        # A new project has no app yet, and the package that startproject makes is not one.
        urls = getattr(settings, "ROOT_URLCONF", None)
        project = urls.partition(".")[0] if isinstance(urls, str) and "." in urls else None
        if project and module_has_submodule(import_module(project), "hooks"):
            import_module(f"{project}.hooks")
