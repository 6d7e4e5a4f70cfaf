"""A process with runs in the background, from requests or ``cron.start()``: it finishes them before it ends."""

import atexit
import importlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from scheduler.services import Services
from scheduler.stopping.servers import Gunicorn, Uvicorn
from scheduler.stopping.shutdown import Shutdown
from scheduler.system.forks import PerProcess, start_thread
from scheduler.system.logs import logger
from scheduler.system.signals import die_of, set_handler

# Unless the server ends the wait sooner. A hung job must not hold a worker for ever.
_DRAIN_SECONDS = 3600
# When a quick stop was asked for, or a development server is reloading.
_HURRIED_SECONDS = 5
_LOOK_SECONDS = 0.1


@dataclass
class _App:
    """One Scheduler's part in the worker."""

    services: Services
    shutdown: Shutdown
    is_served: bool = False  # Otherwise it has only been started, and its program may outlive a server or main thread.
    drain: float | None = None
    look: Callable[[], None] = lambda: None


class Worker:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._apps: dict[Services, _App] = {}
        self._mutex = threading.Lock()
        self._has_joined_server = False
        self._is_watching = False
        self._leave: Callable[[], object] | None = None  # What to do once the runs have ended.
        self._is_leaving = False
        self._gunicorn: Gunicorn | None = None
        self._uvicorn: Uvicorn | None = None

    def serve(self, services: Services, drain: float | None = None, look: Callable[[], None] | None = None) -> None:
        """Call it before a request starts runs. ``look`` is called ten times a second from then on."""
        if not services.is_sandbox:
            app = self._join(services)
            app.is_served = True
            if look is not None:
                app.drain, app.look = drain, look

    def start(self, services: Services, seconds: float) -> None:
        """For ``cron.start()``."""
        services.start(seconds)
        if not services.is_sandbox and services.made_for_isolated_run is None:
            catch_sigterm()
            self._join(services)

    def forget(self, services: Services) -> None:
        """Lets a closed, idle Scheduler be freed. If it is started or served again, it joins again."""
        if services not in self._apps or not (services.dispatcher.wait(0) and services.listeners.has_sent_pings()):
            return
        with self._mutex:
            if self._leave is None and services.dispatcher.stopped and (app := self._apps.get(services)):
                app.shutdown.is_over = True
                self._apps = {key: other for key, other in self._apps.items() if other is not app}

    def _join(self, services: Services) -> _App:
        with self._mutex:
            if not self._has_joined_server:
                self._has_joined_server = True
                self._join_server()
            app = self._apps.get(services)
            if app is None or (app.shutdown.is_over and not services.dispatcher.stopped):
                app = _App(services, Shutdown(services.store, services.guard, services.dispatcher))
                self._apps = {**self._apps, services: app}  # Replaced whole, since other threads read it.
            self._start_watching()
            return app

    def _start_watching(self) -> None:
        if not self._is_watching:
            start_thread("worker", self._watch)
            self._is_watching = True

    def _join_server(self) -> None:
        self._gunicorn, self._uvicorn = Gunicorn.find(self), Uvicorn.find(self)
        # Exit handlers run last to first, so these late ones precede those that close the app's pools.
        atexit.register(self.at_exit, only_served=True)
        # Executors stop taking work before atexit's handlers run, from handlers of this other kind.
        with suppress(AttributeError, ImportError, RuntimeError):
            for kind in ("thread", "process"):
                importlib.import_module(f"concurrent.futures.{kind}")
            threading._register_atexit(self.at_exit, only_served=True)  # type: ignore[attr-defined]
        from multiprocessing import parent_process, util

        if parent_process() is not None:  # Granian's workers are such children, which end with os._exit().
            util.Finalize(None, self.at_exit, exitpriority=100)

    # Stopping

    def begin(self, cause: str, *, hurry: bool = False, only_served: bool = False) -> None:
        """Safe in a signal handler. ``only_served`` if the program may go on without its server."""
        for app in self._apps.values():
            if app.is_served or not only_served:
                self._begin(app, cause, hurry=hurry)

    def _begin(self, app: _App, cause: str, *, hurry: bool = False) -> None:
        usual = _HURRIED_SECONDS if hurry else _DRAIN_SECONDS
        # After cron.stop(), the app has already waited for as long as it cared to.
        if app.services.dispatcher.stopped and not app.shutdown.has_begun:
            usual = _HURRIED_SECONDS if app.is_served else 0
        app.shutdown.begin(cause, usual if app.drain is None else app.drain)

    def _ending(self) -> list[_App]:
        return [app for app in self._apps.values() if app.is_served or app.shutdown.has_begun]

    def wait(self) -> None:
        for app in self._ending():
            self._wait(app)

    def _wait(self, app: _App) -> None:
        if not app.shutdown.is_over:
            app.services.dispatcher.stop_polling()
            if not app.services.dispatcher.wait(_LOOK_SECONDS):
                logger.warning("this worker (pid %d) will stop once its runs have ended", self._pid)
                with suppress(RuntimeError):  # Python 3.12 starts no thread while it exits.
                    app.shutdown.stand_by()
            try:
                app.shutdown.wait(self._gunicorn.keep_alive if self._gunicorn else lambda: None)
            except BaseException:  # A second Ctrl-C
                self.cut_off()
                raise
        app.services.listeners.wait_for_pings()

    def cut_off(self) -> None:
        for app in self._ending():
            if not app.shutdown.is_over:
                app.shutdown.cut_off()

    def finish(self, services: Services) -> None:
        """For one Scheduler, at the end of its app's lifespan."""
        if (app := self._apps.get(services)) is not None:
            if not app.shutdown.has_begun:
                self._begin(app, "its server")
            self._wait(app)

    def may_recycle(self, leave: Callable[[], object]) -> bool:
        """At its request limit, a worker starts no more runs, and serves pages until those in progress have ended."""
        if self._leave is None and (self._gunicorn is None or self._gunicorn.would_replace()):
            self.begin("its request limit")
            self._leave = leave
            with self._mutex:
                self._start_watching()
        return self._leave is not None and all(app.shutdown.is_over for app in self._apps.values())

    def terminate(self, number: int) -> None:
        """In place of the signal's default action. Pages are served while the runs finish."""
        self.begin(signal.Signals(number).name)
        self._leave = lambda: die_of(number)
        if not self._is_watching:
            self._wait_and_leave()

    def at_exit(self, *, only_served: bool = False) -> None:
        if os.getpid() != self._pid:  # A forked child inherits exit handlers.
            return
        is_reloader = "RUN_MAIN" in os.environ or "WERKZEUG_RUN_MAIN" in os.environ
        for app in self._ending() if only_served else self._apps.values():
            if not app.shutdown.has_begun:
                self._begin(app, "its server" if app.is_served else "its program", hurry=is_reloader)
            loop = app.services.registry.loop
            if loop and not (loop.is_running() or loop.is_closed() or app.services.dispatcher.wait(0)):
                with suppress(RuntimeError):  # With no lifespan, a server stops its loop under the async runs.
                    start_thread("loop", loop.run_forever)
        self.wait()

    def _watch(self) -> None:
        """Ends with the last Scheduler that is in use."""
        while True:
            if self._gunicorn is not None:
                self._gunicorn.look()
            # uvicorn may come after an app that calls start() on import.
            self._uvicorn = self._uvicorn or Uvicorn.find(self)
            for app in self._apps.values():
                if not app.services.dispatcher.stopped:
                    app.look()
                if app.shutdown.has_begun and not app.shutdown.is_over:
                    with suppress(RuntimeError):
                        app.shutdown.stand_by()
            if self._leave is not None and not self._is_leaving:
                self._is_leaving = True
                with suppress(RuntimeError):
                    start_thread("leave", self._wait_and_leave)
            with self._mutex:
                if (self._leave is None or self._is_leaving) and all(map(_is_done, self._apps.values())):
                    self._is_watching = False
                    return
            time.sleep(_LOOK_SECONDS)

    def _wait_and_leave(self) -> None:
        try:
            self.wait()
        finally:
            if self._leave is not None:
                self._leave()


def _is_done(app: _App) -> bool:
    return app.shutdown.is_over if app.shutdown.has_begun else app.services.dispatcher.stopped


this_worker = PerProcess(Worker).get
# On import, so that it follows the program's own exit handlers, which may call cron.stop() or tell a job to end.
atexit.register(lambda: this_worker().at_exit())


def catch_sigterm() -> None:
    """Where nothing handles it, as under waitress. It works only in the main thread, so call it as the app loads."""
    handled_in_c = "uwsgi" in sys.modules or "mod_wsgi" in sys.modules  # Python cannot see their handlers.
    in_main = threading.current_thread() is threading.main_thread()
    if in_main and not handled_in_c and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        set_handler(signal.SIGTERM, _terminate)


def _terminate(number: int, frame: object) -> None:
    if signal.getsignal(number) is _terminate:
        signal.signal(number, signal.SIG_DFL)
        this_worker().terminate(number)
    else:  # A later handler has passed the signal on, and ends the process in its own way.
        this_worker().begin(signal.Signals(number).name)
