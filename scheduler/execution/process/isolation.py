"""What passes between a worker and the child process of an isolated run. scheduler/isolated_run.py is the child."""

import json
import logging
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any, NamedTuple

from scheduler.domain.callbacks import Callback
from scheduler.domain.model import Event
from scheduler.domain.settings import Settings
from scheduler.execution.current_run import CURRENT, CurrentRun
from scheduler.execution.run_state import Ending, RunState
from scheduler.system.forks import python_executable
from scheduler.system.importing import look_up

# The path comes first, since a web server may have added the folder that holds hookcron itself.
# The request is one line: the pipe has no end for as long as a fork of the worker has it open.
_BOOT = (
    "import json, sys; request = json.loads(sys.stdin.buffer.readline()); sys.path[:] = request['path']; "
    "from scheduler.isolated_run import main; main(request)"
)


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
    surroundings: dict[str, str | None]  # As Surroundings.sources
    keep_result: bool
    run_id: int
    origin_id: int | None
    event: dict[str, Any]  # Without its due_at, which start has, and its recurrence.
    start: dict[str, Any]
    url: str
    label: str
    table_prefix: str
    heartbeat: float
    log_levels: dict[str, int]
    log_descriptor: int
    ending_descriptor: int
    stopping_descriptor: int  # It can be read once the run is stopping.


def child_argv(run: RunState) -> list[str]:
    """Unbuffered and with a fault handler, so that a crash leaves its output and a traceback. The id is for ps."""
    flags = ["-P", "-u", "-X", "faulthandler", *["-O"] * sys.flags.optimize]
    return [python_executable(), *flags, "-c", _BOOT, f"hookcron run {run.id}"]


def dump_request(run: RunState, settings: Settings, logs: int, ending: int, stopping: int) -> bytes:
    database, hook = run.store.database, run.hook
    event = {each.name: getattr(run.event, each.name) for each in fields(Event)}
    del event["due_at"], event["recurrence"]
    request = Request(
        path=[os.path.abspath(entry) for entry in sys.path],
        argv=sys.argv,
        set_up=run.registry.child_set_up(),
        callbacks=[_name_of(callback) for callback in hook.callbacks],
        surroundings=run.registry.surroundings.sources,
        keep_result=hook.keep_result,
        run_id=run.id,
        origin_id=run.origin_id,
        event=event,
        start=run.start._asdict(),
        url=database.url.render_as_string(hide_password=False),
        label=database.label,
        table_prefix=settings.table_prefix,
        heartbeat=settings.heartbeat,
        log_levels=_log_levels(),
        log_descriptor=logs,
        ending_descriptor=ending,
        stopping_descriptor=stopping,
    )
    return json.dumps(request._asdict()).encode() + b"\n"


def dump_ending(ending: Ending, got_sigterm: bool) -> bytes:
    return json.dumps([ending._replace(exception=None), got_sigterm]).encode()


def load_ending(data: bytes) -> tuple[Ending | None, bool]:
    """The ending, or None if the child did not live to say, and whether SIGTERM came before the callbacks ended."""
    try:
        ending, got_sigterm = json.loads(data)
    except ValueError:
        return None, False
    return Ending(*ending), got_sigterm


def _name_of(callback: Callback) -> CallbackName:
    module, name = callback.function.__module__, callback.function.__qualname__
    as_registered = module in sys.modules and look_up(module, name) == callback.function
    return CallbackName(module, name, callback.app, as_registered)


# The child's log records go to the worker's handlers, as they would from a thread.


def _loggers() -> list[logging.Logger]:
    named = logging.root.manager.loggerDict.copy().values()
    return [logging.root, *(each for each in named if isinstance(each, logging.Logger))]


def _log_levels() -> dict[str, int]:
    return {each.name: each.level for each in _loggers() if each.level or each is logging.root}


def forward_logs(descriptor: int, levels: Mapping[str, int]) -> None:
    """In the child. The handlers that the app made on import are dropped, since the worker has the same ones."""
    for each in _loggers():
        each.handlers, each.propagate = [], True
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    logging.root.addHandler(_Forwarder(descriptor))


class _Forwarder(logging.Handler):
    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # It fills in the message and the traceback's text.
            values = {**vars(record), "msg": record.message, "args": None, "exc_info": None}
            line = json.dumps(values, default=str, skipkeys=True).encode() + b"\n"
            while line:
                line = line[os.write(self._descriptor, line) :]
        except Exception:
            self.handleError(record)


class LogReceiver:
    """In the worker."""

    def __init__(self, run: RunState) -> None:
        self._run = CurrentRun(run)
        self._unread = b""

    def add(self, data: bytes) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        token = CURRENT.set(self._run)  # For RunLogFilter.
        for line in lines:
            # Long records from several forks can interleave, and a filter may raise. Neither may end the run.
            with suppress(Exception):
                record = logging.makeLogRecord(json.loads(line))
                logging.getLogger(record.name).handle(record)
        CURRENT.reset(token)
