"""System checks, for mistakes that would otherwise show only on a web server, or never."""

import difflib
from typing import Any

from django.conf import settings
from django.core import checks

from scheduler.errors import ConfigurationError
from scheduler.integrations.django.middleware import project_spawner
from scheduler.integrations.django.project import read_settings, under_test


def check_settings(**_: Any) -> list[checks.CheckMessage]:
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


def check_permissions(**_: Any) -> list[checks.CheckMessage]:
    if read_settings().get("permissions"):
        return []
    message = "any staff account may operate the scheduler's dashboard and read every job's arguments"
    hint = 'Set HOOKCRON["PERMISSIONS"] = True, run migrate, and assign the permissions in the admin.'
    return [checks.Warning(message, hint, id="hookcron.W002")]
