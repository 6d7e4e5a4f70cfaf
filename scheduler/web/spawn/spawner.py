"""Spawn on request: what the middleware and the frameworks share."""

import logging
import math
import os
import selectors
import sys
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Literal

from scheduler.app import Scheduler, services_of
from scheduler.domain.filtering import Queues, check_queues, parse_queues
from scheduler.domain.registry import HookFilter
from scheduler.domain.times import SECOND, Duration, parse_duration
from scheduler.errors import InvalidInput
from scheduler.system.forks import threads_are_greenlets
from scheduler.system.logs import QuietLog, logger
from scheduler.system.platforms import require_posix
from scheduler.web.spawn.worker_exit import at_exit, catch_sigterm

Spawn = Literal["thread", "process"]


class Spawner:
    """Turns requests into at most one pass each ``interval``, in the background.

    ``command`` is what ``spawn="process"`` runs; by default, ``hookcron tick`` on a module that holds ``cron``.
    """

    def __init__(
        self,
        cron: Scheduler,
        *,
        spawn: Spawn = "thread",
        interval: Duration = 1,
        drain: Duration = 5,
        command: Sequence[str] | None = None,
        queues: Queues | None = None,
    ) -> None:
        if not isinstance(cron, Scheduler):
            raise InvalidInput(f"cron must be a Scheduler, not {type(cron).__name__}")
        mode = str(spawn).strip().lower()
        if mode not in ("thread", "process"):
            raise InvalidInput(f"spawn must be 'thread' or 'process', not {spawn!r}")
        self.only = HookFilter(queues=parse_queues(queues))
        if self.only.queues == frozenset():
            raise InvalidInput("queues is empty: to have requests trigger nothing, set HOOKCRON_DISABLE=1")
        services_of(cron).registry.for_requests = self.only
        self._cron = cron
        self._interval = parse_duration(interval, "interval") / SECOND
        self._drain = parse_duration(drain, "drain", allow_zero=True) / SECOND
        self._quiet = QuietLog()
        self._first_request = True
        self.enabled = not _disabled() and _threads_run()
        # On the monotonic clock. The middleware compares it itself, to spare each request a call.
        self.next_at = 0.0 if self.enabled else math.inf
        self._launch: Callable[[], None] | None = None
        if mode == "process" and self.enabled:
            require_posix('spawn="process"', "leave it out, or run hookcron work beside the site")
            from scheduler.web.spawn.command import tick_command
            from scheduler.web.spawn.launcher import Launcher

            self._launch = Launcher(cron, tick_command(cron, command, self.only.queues), self.only).launch_if_due

    def drain_at_sigterm(self) -> None:
        """For a WSGI app, as it loads. Its server may leave the signal unhandled."""
        if self.enabled and self._launch is None:
            catch_sigterm()

    def on_request(self) -> None:
        """Call it on each request. It does no I/O and never raises."""
        now = monotonic()
        if now < self.next_at:
            return
        self.next_at = now + self._interval
        try:
            if self._first_request:
                self._first_request = False
                # Exit handlers run last to first, so this late one precedes those that close the app's pools.
                at_exit(self.shut_down)
                self._warn_of_unknown_queue()
                _warn_if_driver_stalls_gevent(services_of(self._cron).store.database.url.get_driver_name())
            services_of(self._cron).dispatcher.trigger(self._launch, only=self.only)
        except Exception as error:
            self._quiet.log("on_request", logging.ERROR, "a pass could not be started: %s", error, traceback=True)

    def _warn_of_unknown_queue(self) -> None:
        """At the first request, since hooks may be registered after the middleware is made."""
        try:
            check_queues(services_of(self._cron).registry, self.only)
        except InvalidInput as error:
            logger.error("in the middleware's queues, %s", error)

    def open(self) -> None:
        """Undoes ``shut_down``."""
        if self.enabled:
            services_of(self._cron).dispatcher.open()
            self.next_at = 0.0

    def shut_down(self) -> None:
        """Stops claiming, and gives the runs in progress ``drain`` to finish. A second call does nothing."""
        if self.next_at == math.inf:
            return
        self.next_at = math.inf
        if not services_of(self._cron).stop(self._drain):
            logger.warning(
                "this worker (pid %d) is stopping and a run has outlasted drain=%g; unless it ends first, it will be "
                "recorded as crashed. For long jobs use spawn='process' or hookcron work",
                os.getpid(),
                self._drain,
            )
        services_of(self._cron).listeners.wait_for_pings()


def _disabled() -> bool:
    value = os.environ.get("HOOKCRON_DISABLE", "").strip().lower()
    if value in ("1", "true", "t", "yes", "y", "on"):
        return True
    if value not in ("", "0", "false", "f", "no", "n", "off"):
        logger.warning("HOOKCRON_DISABLE=%r is neither 1 nor 0, so requests still trigger hooks", value)
    return False


def _threads_run() -> bool:
    """A thread that stalls between requests would keep its hook from every other trigger, so none is started."""
    if getattr(sys.modules.get("uwsgi"), "has_threads", True):
        return True
    logger.critical(
        "uWSGI is running without threads, so requests will trigger NO hooks. Start it with --enable-threads "
        "(enable-threads = true), or set HOOKCRON_DISABLE=1 and run hookcron tick or hookcron work"
    )
    return False


def _warn_if_driver_stalls_gevent(driver: str) -> None:
    """Under gevent a pass is a greenlet, so pages wait whenever its driver does. Known only once a worker runs."""
    if not threads_are_greenlets():
        return
    psycopgs = getattr(sys.modules.get("psycopg.waiting"), "DefaultSelector", selectors.DefaultSelector)
    if driver == "psycopg" and psycopgs is not selectors.DefaultSelector:
        logger.warning(
            "psycopg was imported before gevent patched this process, so pages will wait when the store is slow. "
            "Drop --preload, or begin gunicorn.conf.py with: from gevent import monkey; monkey.patch_all()"
        )
    elif driver == "mysqldb":
        logger.warning("mysqlclient blocks gevent, so pages will wait when the store is slow: use mysql+pymysql://")
