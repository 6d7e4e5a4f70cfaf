"""What every command that runs hooks needs: logs, signals and a way out."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import click

from scheduler.app import Scheduler
from scheduler.cli.exits import Exit
from scheduler.logs import logger

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def show_logs(level: int) -> None:
    """On standard error, unless the app has set logging up itself."""
    if not logger.hasHandlers():
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    if level < logging.WARNING:
        logger.setLevel(level)


@contextmanager
def running_hooks(cron: Scheduler) -> Iterator[None]:
    """A first SIGTERM or SIGINT stops the claiming, and a second the process. So does a stuck run, in effect."""
    dispatcher = cron._core.dispatcher

    def stop(number: int, frame: object) -> None:
        dispatcher.stop()
        # Not through logging, which this signal may have interrupted in the middle of a line.
        os.write(2, b"stopping once the runs in progress have ended; signal again to stop at once\n")
        for each in _SIGNALS:
            signal.signal(each, signal.SIG_DFL)

    dispatcher.open()
    dispatcher.stops_when_stuck = True
    in_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, stop) for number in _SIGNALS} if in_main else {}
    try:
        yield
        cron._core.listeners.wait()
    finally:
        dispatcher.stops_when_stuck = False
        for number, handler in previous.items():
            signal.signal(number, handler)


def leave(cron: Scheduler, status: Exit) -> None:
    if cron._core.dispatcher.has_stuck_run:
        # A normal exit would wait for any thread that the stuck callback has started.
        logging.shutdown()
        sys.stdout.flush()
        os._exit(Exit.STUCK)
    click.get_current_context().exit(int(Exit.STUCK if cron._core.dispatcher.stopped_for_stuck else status))
