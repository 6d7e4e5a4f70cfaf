"""What every command that runs hooks needs: logs, signal handling and exiting."""

import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import click

from scheduler.app import Scheduler, services_of
from scheduler.cli.output import Exit
from scheduler.errors import StoreUnavailable
from scheduler.stopping.shutdown import Shutdown
from scheduler.store.connection.session import Refused
from scheduler.system import platforms
from scheduler.system.logs import logger
from scheduler.system.signals import die_of, set_handler


def show_logs(level: int) -> None:
    """On standard error, unless the app has set logging up itself."""
    if not logger.hasHandlers():
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    if level < logging.WARNING:
        logger.setLevel(level)


@contextmanager
def running_hooks(cron: Scheduler) -> Iterator[None]:
    """A first SIGTERM or SIGINT stops the claiming, and a second the process. So does a stuck run, in effect."""
    dispatcher = services_of(cron).dispatcher
    shutdown = Shutdown(services_of(cron).store, services_of(cron).guard, dispatcher)

    def stop(number: int, frame: object) -> None:
        again = shutdown.has_begun
        shutdown.begin(f"a second signal, {signal.Signals(number).name}" if again else signal.Signals(number).name)
        if again:
            try:
                signal.signal(number, signal.SIG_DFL)
                shutdown.cut_off()
            finally:
                die_of(number)
        # Not through logging, which this signal may have interrupted in the middle of a line.
        os.write(2, b"stopping once the runs in progress have ended; signal again to stop at once\n")

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # What jobs print reaches a log as it happens.
    platforms.track_descendants()
    dispatcher.open()
    shutdown.stand_by()
    dispatcher.stuck_runs.process_can_exit = True
    in_main = threading.current_thread() is threading.main_thread()
    previous = {number: set_handler(number, stop) for number in platforms.STOP_SIGNALS} if in_main else {}
    try:
        yield
        services_of(cron).listeners.wait()
    finally:
        shutdown.is_over = True
        dispatcher.stuck_runs.process_can_exit = False
        for number, handler in previous.items():
            signal.signal(number, handler)


def check_store(cron: Scheduler, meanwhile: str) -> None:
    """Raises if the store is misconfigured. One that is only down may come back."""
    try:
        services_of(cron).store.ready()
    except Refused:
        raise
    except StoreUnavailable as error:
        logger.warning("%s: %s", meanwhile, error)


def leave(cron: Scheduler, status: Exit) -> None:
    if services_of(cron).dispatcher.stuck_runs:
        _end_with_descendants(cron)
    click.get_current_context().exit(
        int(Exit.STUCK if services_of(cron).dispatcher.stuck_runs.process_must_exit else status)
    )


def _end_with_descendants(cron: Scheduler) -> NoReturn:
    """A normal exit would wait for the stuck callback's threads, and leave its processes to run beside the retry.

    The callback must not see them die, or it would go on as if they had done their work. So on POSIX they are
    frozen, and killed by a program that replaces this one.
    """
    try:
        logging.shutdown()
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        platforms.exit_with_descendants(int(Exit.STUCK))
        from scheduler.execution.process import supervisor

        supervisor.adopt_orphans()
        with suppress(OSError):  # With no descriptor to spare they cannot be listed yet.
            supervisor.signal_descendants(signal.SIGSTOP, spare_wardens=True)
        with suppress(OSError):
            for descriptor in services_of(cron).guard.holder().liveness_descriptors():
                os.set_inheritable(descriptor, True)  # Or a takeover could come before they are killed.
            os.execv(sys.executable, [sys.executable, "-P", supervisor.__file__, supervisor.END, str(int(Exit.STUCK))])
        supervisor.kill_descendants()
    finally:
        os._exit(Exit.STUCK)
