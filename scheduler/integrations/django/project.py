"""The project's one Scheduler, and the settings that it is made from."""

import os
import sys
from importlib import import_module
from typing import Any

import django
import sqlalchemy as sa
from django.apps import apps
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections
from django.utils.module_loading import import_string

from scheduler.app import Scheduler, reconfigured, services_of
from scheduler.domain.surroundings import FrameworkTransaction
from scheduler.errors import ConfigurationError, InvalidInput
from scheduler.integrations import options
from scheduler.integrations.django import outbox
from scheduler.integrations.django.databases import store_for
from scheduler.integrations.django.eager import EagerTransaction
from scheduler.integrations.django.private_names import has_test_environment
from scheduler.integrations.django.querysets import remaining_rows
from scheduler.integrations.django.run_connections import run_connections
from scheduler.integrations.django.transactions import open_transaction
from scheduler.services import Services
from scheduler.store.connection.urls import url_in_environment
from scheduler.system.importing import SetUp
from scheduler.system.logs import logger

APP = "scheduler.integrations.django"
_SWITCHES = ("eager", "permissions")
_KEYS = (*options.SCHEDULER, *options.SPAWNER, *_SWITCHES, "database", "token")


def read_settings() -> dict[str, Any]:
    given = getattr(settings, "HOOKCRON", {})
    if not isinstance(given, dict):
        raise ConfigurationError(f'HOOKCRON must be a dict, such as {{"URL": ...}}, not {type(given).__name__}')
    read = options.read_options(given, _KEYS, 'HOOKCRON["{}"]')
    for key in (name.upper() for name in _KEYS if name not in read):
        if getattr(settings, f"HOOKCRON_{key}", None):
            raise ConfigurationError(f'the setting HOOKCRON_{key} is not read: write HOOKCRON = {{"{key}": ...}}')
    if getattr(settings, "HOOKCRON_DISABLE", False) and "HOOKCRON_DISABLE" not in os.environ:
        raise ConfigurationError("the setting HOOKCRON_DISABLE is not read: set HOOKCRON_DISABLE=1 in the environment")
    for name in _SWITCHES:
        if not isinstance(read.get(name, False), bool):
            raise ConfigurationError(f'HOOKCRON["{name.upper()}"] must be True or False, not {read[name]!r}')
    if "database" in read and str(read["database"]) not in settings.DATABASES:
        raise ConfigurationError(
            f'HOOKCRON["DATABASE"] is {read["database"]!r}, but DATABASES has only {", ".join(settings.DATABASES)}'
        )
    return read


def under_test() -> bool:
    """Every runner sets up Django's test environment. The two usual ones are known sooner, while the apps load."""
    return has_test_environment() or _TEST_COMMAND or _under_pytest_django()


def _under_pytest_django() -> bool:
    """A live site may import the plugin, so pytest has to be running too, which it tells from 8.2 on."""
    if "pytest_django.plugin" not in sys.modules:
        return False
    return "PYTEST_VERSION" in os.environ or getattr(sys.modules.get("pytest"), "version_tuple", ()) < (8, 2)


_TEST_COMMAND = sys.argv[1:2] == ["test"] and os.path.basename(sys.argv[0]) in (
    "manage.py",
    "django-admin",
    "__main__.py",
)


def _options_for_tests() -> dict[str, Any]:
    chosen, read = options.throwaway_store(), read_settings()
    # SQLite's test database is in memory, where a second thread gets "table is locked" instead of waiting.
    if "threads" not in read and any(connections[alias].vendor == "sqlite" for alias in connections):
        chosen["threads"] = 1
    return chosen


class _ProjectScheduler(Scheduler):
    """Set up at first use, so that ``cron`` can be imported before the settings can be read."""

    def __init__(self) -> None:
        self._current: Services | None = None
        self._isolated_in: int | None = None

    @property
    def _services(self) -> Services:
        if self._current is None:
            self._current = self._set_up()
        # By pid, so that each process of a parallel test run has a store of its own.
        if under_test() and self._isolated_in != os.getpid():
            self._isolated_in = os.getpid()
            self._current = reconfigured(self._current, **_options_for_tests())
        return self._current

    @_services.setter
    def _services(self, services: Services) -> None:
        self._current = services

    def _set_up(self) -> Services:
        if not apps.loading:
            raise ConfigurationError("Django is not set up: use manage.py hookcron, or call django.setup() first")
        if not any(entry.startswith(APP) for entry in settings.INSTALLED_APPS):
            raise ConfigurationError(f'no hooks.py would be found: add "{APP}" to INSTALLED_APPS')
        read = read_settings()
        alias = read.get("database", DEFAULT_DB_ALIAS)
        chosen = {"timezone": settings.TIME_ZONE or "UTC", **options.pick(read, options.SCHEDULER)}
        if under_test():
            chosen |= _options_for_tests()
            self._isolated_in = os.getpid()
        elif "url" not in chosen:
            chosen["url"] = url_in_environment() or store_for(alias)
        try:
            services = services_of(Scheduler(**chosen))
        except InvalidInput as error:
            raise ConfigurationError(f"in the setting HOOKCRON, {error}") from None
        services.registry.contexts.append(run_connections)
        services.registry.framework_transaction = lambda: _transaction_to_follow(alias)
        # A site's only database needs no outbox if it holds the store, and then passes need not look for one.
        if not (isinstance(chosen["url"], sa.Engine) and "url" not in read and len(settings.DATABASES) == 1):
            services.registry.refresh = services.registry.move_outboxes = _move_outboxes
        services.registry.remaining = remaining_rows
        services.registry.under_test = under_test
        services.registry.child_set_up = lambda: SetUp(__name__, set_up_child.__name__, settings.SETTINGS_MODULE)
        return services


def set_up_child(settings_module: str | None) -> None:
    """In an isolated run's process. With no module, the app calls ``settings.configure`` when it is imported."""
    if settings_module:
        os.environ["DJANGO_SETTINGS_MODULE"] = settings_module
        django.setup()
        import_site()


def import_site() -> None:
    """Imports what a web server does by its first request, since tasks and hooks may be defined there."""
    try:
        for path in settings.MIDDLEWARE:
            import_string(path)
        if isinstance(urls := getattr(settings, "ROOT_URLCONF", None), str):
            import_module(urls)
    except Exception:  # A broken page must not stop the jobs that are defined elsewhere.
        logger.exception("the site's middleware or URLs cannot be imported, so tasks that they define will wait")


def _move_outboxes() -> None:
    if apps.ready and not under_test():
        outbox.move_leftovers(services_of(cron))


def _transaction_to_follow(alias: str) -> FrameworkTransaction | None:
    services = services_of(cron)
    transaction = open_transaction(alias, services)
    # Read each time, so that a test can override it.
    return EagerTransaction(services, transaction) if under_test() and read_settings().get("eager") else transaction


cron: Scheduler = _ProjectScheduler()
