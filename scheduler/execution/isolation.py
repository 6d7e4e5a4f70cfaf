"""What passes between a worker and the child process of an isolated run. scheduler/isolated_run.py is the child."""

import json
import os
import sys
from typing import Any, NamedTuple

from scheduler.domain.registry import Callback, Hook, Registry
from scheduler.domain.settings import Settings
from scheduler.execution.current_run import CurrentRun
from scheduler.execution.forwarded_logs import log_levels
from scheduler.execution.runner import Ending
from scheduler.system.forks import python_executable
from scheduler.system.importing import look_up

# The path comes first, since a web server may have added the folder that holds hookcron itself.
# The request is one line: the pipe has no end for as long as a fork of the worker has it open.
_BOOT = (
    "import json, sys; request = json.loads(sys.stdin.buffer.readline()); sys.path[:] = request['path']; "
    "from scheduler.isolated_run import main; main(request)"
)
_ENDING_FIELDS = ("status", "message", "may_retry", "snooze", "result")


class CallbackName(NamedTuple):
    module: str
    name: str
    app: str | None  # The module whose import registered it.
    as_registered: bool  # False if the name leads to something else, such as a decorator's wrapper.


class Request(NamedTuple):
    """It travels on standard input, where no other user can see the arguments or the store's password."""

    path: list[str]
    argv: list[str]
    set_up: tuple[str, str, str | None] | None
    callbacks: list[CallbackName]
    keep_result: bool
    run: dict[str, Any]
    url: str
    label: str
    table_prefix: str
    heartbeat: float
    log_levels: dict[str, int]
    log_descriptor: int
    ending_descriptor: int


def child_argv(run: CurrentRun) -> list[str]:
    """Unbuffered and with a fault handler, so that a crash leaves its output and a traceback. The id is for ps."""
    flags = ["-P", "-u", "-X", "faulthandler", *["-O"] * sys.flags.optimize]
    return [python_executable(), *flags, "-c", _BOOT, f"hookcron run {run.id}"]


def dump_request(registry: Registry, settings: Settings, hook: Hook, run: CurrentRun, logs: int, ending: int) -> bytes:
    database = run._store.database
    request = Request(
        path=[os.path.abspath(entry) for entry in sys.path],
        argv=sys.argv,
        set_up=registry.child_set_up(),
        callbacks=[_name_of(callback) for callback in hook.callbacks],
        keep_result=hook.keep_result,
        run={
            name: getattr(run, name)
            for name in ("id", "hook", "args", "kwargs", "key", "attempt", "missed", "_due_at", "_token")
        },
        url=database.url.render_as_string(hide_password=False),
        label=database.label,
        table_prefix=settings.table_prefix,
        heartbeat=settings.heartbeat,
        log_levels=log_levels(),
        log_descriptor=logs,
        ending_descriptor=ending,
    )
    return json.dumps(request._asdict()).encode() + b"\n"


def dump_ending(ending: Ending, got_sigterm: bool) -> bytes:
    fields = {name: getattr(ending, name) for name in _ENDING_FIELDS}
    return json.dumps({**fields, "got_sigterm": got_sigterm}).encode()


def load_ending(data: bytes) -> tuple[Ending | None, bool]:
    """The ending, or None if the child did not live to say, and whether SIGTERM came before the callbacks ended."""
    try:
        fields = json.loads(data)
    except ValueError:
        return None, False
    got_sigterm = fields.pop("got_sigterm")
    return Ending(**fields), got_sigterm


def _name_of(callback: Callback) -> CallbackName:
    module, name = callback.function.__module__, callback.function.__qualname__
    as_registered = module in sys.modules and look_up(module, name) == callback.function
    return CallbackName(module, name, callback.app, as_registered)
