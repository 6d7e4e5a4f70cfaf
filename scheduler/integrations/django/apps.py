"""The installed app, which imports every app's ``hooks.py``."""

from django.apps import AppConfig
from django.utils.module_loading import autodiscover_modules

from scheduler.integrations.django.project import cron


class HookCronConfig(AppConfig):
    name = "scheduler.integrations.django"
    label = "hookcron"
    verbose_name = "hookcron"

    def ready(self) -> None:
        cron._core  # noqa: B018  A wrong setting stops the start, whether or not there are hooks.
        autodiscover_modules("hooks")
