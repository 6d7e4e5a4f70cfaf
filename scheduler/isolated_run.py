"""The child process of an isolated run: it imports the app, calls the callbacks and tells the worker how they ended."""

import io
import os
import select
import signal
import sys
from importlib import import_module
from typing import Any, NoReturn

from scheduler.app import Scheduler, services_of
from scheduler.domain.callbacks import Callback
from scheduler.domain.model import Event
from scheduler.domain.registry import Hook
from scheduler.domain.times import to_datetime
from scheduler.errors import ConfigurationError
from scheduler.execution.calling import call_hook, describe_error
from scheduler.execution.process.isolation import CallbackName, Request, dump_ending, forward_logs
from scheduler.execution.run_state import Ending, RunState
from scheduler.execution.watcher import Watcher
from scheduler.services import Services
from scheduler.store.claim_statements import RunStart
from scheduler.system.importing import look_up
from scheduler.system.signals import set_handler


class Terminated(BaseException):
    """SIGTERM, raised in the callback so that its ``finally`` blocks run."""


class _ChildRun(RunState):
    """The worker watches the clock and the guard, and SIGTERM is how it says stop."""

    watcher: Watcher
    ends_by_itself = False

    def set_progress(self, done: float, total: float | None, message: str | None) -> None:
        if self.progress is None:  # Until then the process has one thread, and so is safe to fork.
            self.watcher.watch(self, timeout=False)
        super().set_progress(done, total, message)

    def must_end(self) -> bool:
        self.ends_by_itself = True  # The callback reads ``cancelled``, or is a coroutine, which gets cancelled.
        return self.cancel_requested

    def on_sigterm(self, number: int, frame: object) -> None:
        first, self.cancel_requested = not self.cancel_requested, True
        if first and not self.ends_by_itself:
            raise Terminated("the process got SIGTERM")


def main(fields: dict[str, Any]) -> NoReturn:
    request = Request(**fields)
    sys.argv = request.argv
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    for descriptor in (request.log_descriptor, request.ending_descriptor, request.stopping_descriptor):
        os.set_inheritable(descriptor, False)
    try:
        services, hook = _load(request)
    except (Exception, SystemExit) as error:
        why = str(error) if isinstance(error, ConfigurationError) else describe_error(error)
        _leave(request, Ending("failed", f"The child process could not load the hook: {why}", may_retry=True))
    forward_logs(request.log_descriptor, request.log_levels)
    run = _make_run(request, services, hook)
    set_handler(signal.SIGTERM, run.on_sigterm)
    ending = call_hook(run)
    run.ends_by_itself = True
    got_sigterm = run.cancel_requested  # One that comes later has cut no work short.
    run.watcher.release(run)
    _leave(request, ending._replace(details=run.report()), got_sigterm)


def _make_run(request: Request, services: Services, hook: Hook) -> _ChildRun:
    def stopping() -> bool:
        poll = select.poll()
        poll.register(request.stopping_descriptor, select.POLLIN)
        return run.cancel_requested or bool(poll.poll(0))  # A service manager may send SIGTERM to us too.

    start = RunStart(**request.start)
    event = Event(**request.event, due_at=to_datetime(start.due_at), recurrence=None)
    store, registry = services.store, services.registry
    run = _ChildRun(store, registry, request.run_id, hook, event, start, (), request.origin_id, stopping, lambda: None)
    run.watcher = Watcher(store, services.settings, services.listeners, reads_cancels=False)
    return run


def _leave(request: Request, ending: Ending, got_sigterm: bool = False) -> NoReturn:
    with open(request.ending_descriptor, "wb") as pipe:
        pipe.write(dump_ending(ending, got_sigterm))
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
    for app in request.surroundings.values():
        _import_app(app)
    hook_name = request.event["hook"]
    services = _choose_services(request, [each for each in reversed(made) if hook_name in each.registry.hooks], made)
    if missing := request.surroundings.keys() - services.registry.surroundings.sources.keys():
        raise ConfigurationError(
            f"importing the app does not repeat the worker's cron.{min(missing)}: register it on import"
        )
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
        return Callback(function)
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
