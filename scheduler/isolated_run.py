"""The child process of an isolated run: it imports the app, calls the callbacks and tells the worker how they ended."""

import io
import os
import signal
import sys
from importlib import import_module
from typing import Any, NoReturn

from scheduler.app import Scheduler, services_of
from scheduler.domain.registry import Callback, Hook
from scheduler.errors import ConfigurationError
from scheduler.execution.calling import call_hook, describe_error
from scheduler.execution.current_run import CurrentRun
from scheduler.execution.forwarded_logs import forward_logs
from scheduler.execution.isolation import CallbackName, Request, dump_ending
from scheduler.execution.runner import Ending, ending_of
from scheduler.services import Services
from scheduler.store import Store
from scheduler.system.importing import look_up
from scheduler.system.signals import set_handler


class Terminated(BaseException):
    """SIGTERM, raised in the callback so that its ``finally`` blocks run."""


class IsolatedRun(CurrentRun):
    """The worker watches the clock and the guard, and SIGTERM is how it says stop."""

    def __init__(self, store: Store, values: dict[str, Any]) -> None:
        vars(self).update(values)
        self._store, self._slots, self._deadline = store, (), None
        self._told = self._fenced = False
        self._ends_by_itself = False

    def _must_end(self) -> bool:
        self._ends_by_itself = True  # The callback reads ``cancelled``, or is a coroutine, which gets cancelled.
        return super()._must_end()

    def _on_sigterm(self, number: int, frame: object) -> None:
        first, self._cancel_requested = not self._cancel_requested, True
        if first and not self._ends_by_itself:
            raise Terminated("the process got SIGTERM")


def main(fields: dict[str, Any]) -> NoReturn:
    request = Request(**fields)
    sys.argv = request.argv
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    for descriptor in (request.log_descriptor, request.ending_descriptor):
        os.set_inheritable(descriptor, False)
    try:
        services, hook = _load(request)
    except (Exception, SystemExit) as error:
        why = str(error) if isinstance(error, ConfigurationError) else describe_error(error)
        _leave(request, Ending("failed", f"The child process could not load the hook: {why}", may_retry=True))
    forward_logs(request.log_descriptor, request.log_levels)
    run = IsolatedRun(services.store, request.run)
    set_handler(signal.SIGTERM, run._on_sigterm)
    raised = call_hook(services.registry, hook, run)
    run._ends_by_itself = True
    got_sigterm = run._cancel_requested  # One that comes later has cut no work short.
    _leave(request, ending_of(hook, run, raised), run, got_sigterm)


def _leave(request: Request, ending: Ending, run: CurrentRun | None = None, got_sigterm: bool = False) -> NoReturn:
    with open(request.ending_descriptor, "wb") as pipe:
        pipe.write(dump_ending(ending, got_sigterm))
    if run is not None:
        run._flush_report()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A thread that the callback left may keep the process alive.
    if isinstance(ending.exception, Terminated):
        signal.raise_signal(signal.SIGTERM)
    sys.exit(int(ending.status == "failed"))


def _load(request: Request) -> tuple[Services, Hook]:
    made = Services.made_for_isolated_run = []
    names = [CallbackName(*name) for name in request.callbacks]
    if request.set_up is not None:
        module, function, argument = request.set_up
        look_up(module, function)(argument)
    for name in names:
        _import_app(name.app)
        import_module(name.module)
    hook_name = request.run["hook"]
    services = _choose_services(request, [each for each in reversed(made) if hook_name in each.registry.hooks], made)
    registered = services.registry.hooks.get(hook_name, Hook(hook_name)).callbacks
    callbacks = tuple(_find_callback(name, registered) for name in names)
    return services, Hook(hook_name, callbacks, keep_result=request.keep_result)


def _import_app(module: str | None) -> None:
    try:
        if module is not None:
            import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:  # A server may have loaded the app from a file, under a name of its own.
            raise


def _choose_services(request: Request, knowing: list[Services], made: list[Services]) -> Services:
    """The app's own if it has them, since they carry its framework's set-up and its way to connect."""
    for services in knowing or reversed(made):
        if (services.store.database.label, services.settings.table_prefix) == (request.label, request.table_prefix):
            return services
    if knowing:
        raise ConfigurationError(
            f"once imported, the app uses the store at {knowing[0].store.database.label}, and the worker the one at "
            f"{request.label}: configure the Scheduler on import or in the environment"
        )
    beat = request.heartbeat
    return services_of(
        Scheduler(request.url, table_prefix=request.table_prefix, heartbeat=beat, lease=5 * beat, grace=2 * beat + 1)
    )


def _find_callback(name: CallbackName, registered: tuple[Callback, ...]) -> Callback:
    if name.as_registered and callable(function := look_up(name.module, name.name)):
        return Callback(function, 0, None)
    alike = [
        each
        for each in registered
        if (getattr(each.function, "__module__", None), getattr(each.function, "__qualname__", None)) == name[:2]
    ]
    if len(alike) != 1:
        raise ConfigurationError(
            f"importing {name.module} does not give the callback {name.name} as the worker has it: "
            "register it on import, under a name of its own, and restart the worker after a deploy"
        )
    return alike[0]
