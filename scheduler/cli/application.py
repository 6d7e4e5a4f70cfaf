"""Finds the user's Scheduler."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, wraps
from typing import Any

import click

from scheduler.app import Scheduler, services_of
from scheduler.cli.output import printable
from scheduler.domain.names import split_app
from scheduler.errors import ConfigurationError, StoreUnavailable
from scheduler.store.connection.urls import url_in_environment
from scheduler.system.platforms import require_posix


class Application:
    """Imports nothing until a command needs the Scheduler, so that ``--help`` works anywhere."""

    def __init__(self, source: str | Scheduler) -> None:
        self._source = source

    @cached_property
    def cron(self) -> Scheduler:
        return load_app(self._source) if isinstance(self._source, str) else self._source

    def is_missing(self) -> bool:
        """Whether there is no such module. One that fails to import is not missing: its settings may differ."""
        if not isinstance(self._source, str):
            return False
        _search_working_directory()
        found = importlib.util.find_spec(split_app(self._source)[0])
        return found is None or found.origin is None  # A plain folder of that name holds no app.


class CrontabApplication(Application):
    """``source`` is the file's path."""

    def __init__(self, source: str, command: str | None) -> None:
        super().__init__(source)
        self._command = command

    @cached_property
    def cron(self) -> Scheduler:
        require_posix("--crontab", "write its lines as hooks, with @cron.hook(crontab=...)")
        from scheduler.crontab.app import CrontabApp

        app = CrontabApp(str(self._source))
        if self._command != "migrate":  # Reading the store would migrate it.
            with suppress(StoreUnavailable):  # The command meets the same trouble, and reports it.
                app.learn_names()
        # check has a report of its own, and cron would mail a tick's warnings every minute.
        shown = {"check": (), "tick": ("error",)}.get(self._command or "", ("error", "warning"))
        for finding in services_of(app.cron).registry.findings:
            if finding.severity in shown:
                click.echo(printable(finding.message), err=True)
        return app.cron

    def is_missing(self) -> bool:
        return False


def pass_cron(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a command the Scheduler as its first argument."""

    @wraps(command)
    def with_cron(*args: Any, **kwargs: Any) -> Any:
        return command(click.get_current_context().obj.cron, *args, **kwargs)

    return with_cron


def pass_cron_or_store(command: Callable[..., Any]) -> Callable[..., Any]:
    """As ``pass_cron``, for a command that needs no hooks: where there is no app, HOOKCRON_URL is enough."""

    @wraps(command)
    def with_cron(*args: Any, **kwargs: Any) -> Any:
        context = click.get_current_context()
        named = context.find_root().get_parameter_source("app") is not click.core.ParameterSource.DEFAULT
        if named or not url_in_environment() or not context.obj.is_missing():
            return command(context.obj.cron, *args, **kwargs)
        return command(Scheduler(), *args, **kwargs)

    return with_cron


def _search_working_directory() -> None:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())


def load_app(spec: str) -> Scheduler:
    module_name, name = split_app(spec)
    if module_name.startswith("."):
        raise ConfigurationError(
            f"the app {spec!r} is outside the working directory: run the command in the folder that it is "
            "imported from, or put that folder on PYTHONPATH, and give the module's name"
        )
    _search_working_directory()
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise ConfigurationError(f"cannot import the app {module_name!r}: {_why(error, module_name)}") from None
    cron = getattr(module, name, None)
    if not isinstance(cron, Scheduler):
        others = [f"{module_name}:{key}" for key, value in vars(module).items() if isinstance(value, Scheduler)]
        fix = f"try --app {others[0]}" if others else f"add {name} = Scheduler() to it"
        raise ConfigurationError(f"{module_name} has no Scheduler called {name!r}: {fix}")
    return cron


def _why(error: BaseException, module_name: str) -> str:
    if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
        if os.path.exists("manage.py"):
            return "in a Django project, the command is python manage.py hookcron"
        return f"it is not in {os.getcwd()} or installed; name yours with --app MODULE[:NAME] or HOOKCRON_APP"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"
