"""Spawn on request: what the middleware and the frameworks share."""

import asyncio
import logging
import math
import os
import selectors
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Literal

from scheduler.app import Scheduler, services_of
from scheduler.domain.filtering import Queues, check_queues, parse_queues
from scheduler.domain.registry import HookFilter
from scheduler.domain.times import SECOND, Duration, parse_duration
from scheduler.errors import InvalidInput
from scheduler.services import Services
from scheduler.stopping.worker import catch_sigterm, this_worker
from scheduler.system.forks import threads_are_greenlets
from scheduler.system.logs import QuietLog, logger
from scheduler.system.platforms import require_posix

Spawn = Literal["thread", "process"]


class Spawner:
    """Turns requests, and this process's own events as they come due, into at most one pass each ``interval``.

    ``command`` is what ``spawn="process"`` runs; by default, ``hookcron tick`` on a module that holds ``cron``, or
    in a framework's ``program``.
    """

    def __init__(
        self,
        cron: Scheduler,
        *,
        spawn: Spawn = "thread",
        interval: Duration = 1,
        drain: Duration | None = None,
        command: Sequence[str] | None = None,
        queues: Queues | None = None,
        program: Callable[[], list[str]] | None = None,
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
        self._drain = None if drain is None else parse_duration(drain, "drain", allow_zero=True) / SECOND
        self._quiet = QuietLog()
        self._first_request = True
        self.enabled = not _disabled() and _threads_run()
        self._next_at = 0.0 if self.enabled else math.inf  # on the monotonic clock
        # When the pass starts that an earlier request came too soon for, or 0. Until then ``on_request`` adds nothing.
        self.owed_at = self._next_at
        if self.enabled:
            services_of(cron).dispatcher.keep_reminders(self.only)
        self._launch: Callable[[], None] | None = None
        if mode == "process" and self.enabled:
            require_posix('spawn="process"', "leave it out, or run hookcron work beside the site")
            from scheduler.web.spawn.command import tick_command
            from scheduler.web.spawn.launcher import Launcher

            tick = tick_command(cron, command, self.only.queues, program)
            self._launch = Launcher(cron, tick, self.only).launch_if_due

    def drain_at_sigterm(self) -> None:
        """For a WSGI app, as it loads. Its server may leave the signal unhandled."""
        if self.enabled and self._launch is None:
            catch_sigterm()

    def lend_loop(self) -> None:
        """For an ASGI app. A loop that still runs is not replaced, since async pools belong to it."""
        registry = services_of(self._cron).registry
        if registry.loop is None or not registry.loop.is_running():
            registry.loop = _running_loop()

    def on_request(self) -> None:
        """Call it after each request, so that a pass sees what the view scheduled. It does no I/O and never raises."""
        if monotonic() >= (next_at := self._next_at):
            self._start_pass()
        else:
            self.owed_at = next_at

    def _look(self) -> None:
        if monotonic() >= self._next_at and (self.owed_at or services_of(self._cron).dispatcher.wants_pass()):
            self._start_pass()

    def _start_pass(self) -> None:
        self._next_at, self.owed_at = monotonic() + self._interval, 0.0
        try:
            services = self._join_worker()
            if self._first_request:
                self._first_request = False
                self._warn_of_unknown_queue()
                _warn_if_driver_stalls_gevent(services.store.database.url.get_driver_name())
            services.dispatcher.trigger(self._launch, only=self.only, run_again_if_busy=True)
        except Exception as error:
            self._quiet.log("on_request", logging.ERROR, "a pass could not be started: %s", error, traceback=True)

    def _join_worker(self) -> Services:
        """From now on, this process finishes its runs before it ends."""
        services = services_of(self._cron)
        this_worker().serve(services, self._drain, self._look)
        return services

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
            self._next_at = self.owed_at = 0.0
            self._join_worker()

    async def shut_down(self) -> None:
        """Stops claiming, and waits for the runs in progress. A second call does not make the wait longer."""
        if not self.enabled:
            return
        self._next_at = math.inf
        services = self._join_worker()
        if _running_loop() is None:
            this_worker().finish(services)  # No run needs this loop, and the last request has been answered.
        else:
            await asyncio.to_thread(this_worker().finish, services)


def _running_loop() -> asyncio.AbstractEventLoop | None:
    """None under Trio."""
    with suppress(RuntimeError):
        return asyncio.get_running_loop()
    return None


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
