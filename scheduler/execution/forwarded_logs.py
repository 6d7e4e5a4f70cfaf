"""Carries a child process's log records to the worker's handlers, where they would go from a thread."""

import json
import logging
import os
from collections.abc import Mapping
from contextlib import suppress

from scheduler.execution.current_run import CURRENT, CurrentRun


def _loggers() -> list[logging.Logger]:
    named = logging.root.manager.loggerDict.copy().values()
    return [logging.root, *(each for each in named if isinstance(each, logging.Logger))]


def log_levels() -> dict[str, int]:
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
            fields = {**vars(record), "msg": record.message, "args": None, "exc_info": None}
            line = json.dumps(fields, default=str, skipkeys=True).encode() + b"\n"
            while line:
                line = line[os.write(self._descriptor, line) :]
        except Exception:
            self.handleError(record)


class LogReceiver:
    """In the worker."""

    def __init__(self, run: CurrentRun) -> None:
        self._run = run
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
