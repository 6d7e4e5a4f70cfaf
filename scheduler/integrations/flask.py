"""hookcron as a Flask extension."""

import inspect
import os
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

import click
import sqlalchemy as sa
from flask import Flask
from flask.cli import ScriptInfo

from scheduler.app import Scheduler, reconfigured, services_of, set_services
from scheduler.errors import ConfigurationError, InvalidInput
from scheduler.integrations import options
from scheduler.store.connection.urls import url_in_environment
from scheduler.system.importing import SetUp, module_being_imported
from scheduler.web.spawn.spawner import Spawner

_PREFIX = "HOOKCRON_"


class HookCron(Scheduler):
    """A Scheduler whose runs have an app context. It serves one app at a time: the last that it was given."""

    def __init__(self, app: Flask | None = None, **settings: Any) -> None:
        if app is not None and not isinstance(app, Flask):
            raise InvalidInput("HookCron's first argument is the Flask app: pass a store as url=")
        super().__init__(**settings)
        services = services_of(self)
        self._given = services.options
        self._app: Flask | None = None
        services.registry.contexts.append(self._app_context)
        services.registry.framework_transaction = self._require_store  # Asked before each schedule and cancel.
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask) -> None:
        """Reads the ``HOOKCRON_*`` configuration, lets requests trigger the hooks, and adds ``flask hookcron``."""
        if "hookcron" in app.extensions:
            raise ConfigurationError("this app already has a HookCron: call init_app once for each app")
        read = _read_config(app)
        chosen = {**self._given, **options.pick(read, options.SCHEDULER)}
        former = services_of(self)
        try:
            if not former.is_sandbox:
                chosen |= _default_store(app) if chosen["url"] is None else {}
                set_services(self, reconfigured(former, **chosen))
                former.close(0)
            spawner = Spawner(self, **options.pick(read, options.SPAWNER), program=partial(_program, app))
        except InvalidInput as error:
            raise ConfigurationError(f"in the app's HOOKCRON_ configuration, {error}") from None
        self._app = app
        registry, set_up = services_of(self).registry, _set_up_in_progress()
        registry.under_test = lambda: app.testing or services_of(self).is_sandbox
        registry.child_set_up = lambda: (
            set_up or SetUp(__name__, load_app.__name__, _import_name(app, "a hook has isolate=True"))
        )
        spawner.drain_at_sigterm()
        inner = app.wsgi_app

        def wsgi_app(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
            try:
                return inner(environ, start_response)
            finally:
                # After the view, so that a pass sees what it scheduled. Tests often set TESTING late.
                if not app.testing:
                    spawner.on_request()

        app.wsgi_app = wsgi_app  # type: ignore[method-assign]
        app.extensions["hookcron"] = self
        app.cli.add_command(self._command())

    def _require_store(self) -> None:
        """Until init_app the store would be a file in the working directory, which the app never reads."""
        if services_of(self).options["url"] is None and not url_in_environment():
            raise ConfigurationError("this HookCron has no app yet: call your app factory first, or use flask hookcron")

    def _app_context(self) -> AbstractContextManager[object]:
        self._require_store()
        return nullcontext() if self._app is None else self._app.app_context()

    def _command(self) -> click.Command:
        @click.command(
            "hookcron",
            add_help_option=False,
            context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False},
        )
        @click.argument("args", nargs=-1, type=click.UNPROCESSED)
        def command(args: tuple[str, ...]) -> None:
            """Run and manage scheduled hooks."""
            from scheduler.cli import main
            from scheduler.cli.application import Application

            main(args, prog_name="flask hookcron", obj=Application(self))

        return command


def _read_config(app: Flask) -> dict[str, Any]:
    given = {key.removeprefix(_PREFIX): value for key, value in app.config.items() if key.startswith(_PREFIX)}
    if "TIMEZONE" in given:
        raise ConfigurationError("HOOKCRON_TIMEZONE would come after hooks have used it: write HookCron(timezone=...)")
    return options.read_options(given, (*options.SCHEDULER, *options.SPAWNER), _PREFIX + "{}")


def load_app(import_name: str | None) -> None:
    """In an isolated run's process, as the flask command would."""
    ScriptInfo(import_name).load_app()


def _set_up_in_progress() -> SetUp | None:
    """What is making the app just now, if a child process can do the same: the flask command, or an import."""
    context = click.get_current_context(silent=True)
    if context is not None and (info := context.find_object(ScriptInfo)) is not None and info.create_app is None:
        return SetUp(__name__, load_app.__name__, info.app_import_path)
    module = module_being_imported()
    return None if module is None else SetUp("importlib", "import_module", module)


def _program(app: Flask) -> list[str]:
    return ["flask", "--app", _import_name(app, 'HOOKCRON_SPAWN is "process"'), "hookcron"]


def _import_name(app: Flask, need: str) -> str:
    """How the flask command finds this app in a child process."""
    if stated := os.environ.get("FLASK_APP", "").strip():
        return stated
    module = {} if app.import_name == "__main__" else getattr(sys.modules.get(app.import_name), "__dict__", {})
    for name, value in module.copy().items():
        if value is app:
            return f"{app.import_name}:{name}"
    for name in {"create_app", "make_app"} & module.keys():
        with suppress(TypeError):
            inspect.signature(module[name]).bind()
            return f"{app.import_name}:{name}()"
    raise ConfigurationError(
        f"{need}, but a child cannot get this app from {app.import_name!r}: "
        "set FLASK_APP as for the flask command, such as FLASK_APP=wsgi:app"
    )


def _default_store(app: Flask) -> dict[str, Any]:
    if url := url_in_environment():
        return {"url": url}
    if app.config.get("SQLALCHEMY_DATABASE_URI"):
        if "sqlalchemy" not in app.extensions:
            raise ConfigurationError(
                "the store would be in Flask-SQLAlchemy's database: call db.init_app(app) first, or set HOOKCRON_URL"
            )
        with app.app_context():
            engine = app.extensions["sqlalchemy"].engine
        if engine.dialect.name != "sqlite":  # That has one writer, so the store gets a file of its own.
            return {"url": engine}
    if app.testing:
        return options.throwaway_store()
    started_elsewhere = app.import_name == "__main__" and os.path.realpath(app.root_path) != os.path.realpath(".")
    if started_elsewhere and app.instance_path == os.path.abspath("instance"):
        raise ConfigurationError(
            "Flask puts a script's instance folder in the working directory, where this app would get a second store: "
            f"start it in {app.root_path}, or set HOOKCRON_URL"
        )
    os.makedirs(app.instance_path, exist_ok=True)
    return {"url": sa.URL.create("sqlite", database=os.path.join(app.instance_path, "hookcron.db"))}
