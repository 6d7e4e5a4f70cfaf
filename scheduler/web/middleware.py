"""Middleware that lets a site's requests trigger its hooks. A request only compares a clock."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from time import monotonic
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from scheduler.app import Scheduler
from scheduler.domain.filtering import Queues
from scheduler.domain.times import Duration
from scheduler.system.logs import logger
from scheduler.web.spawn.spawner import Spawn, Spawner


class WSGIMiddleware:
    """Starts a pass in the background at most once each ``interval``. A worker that stops finishes its runs first.

    They get as long as the server allows, up to an hour, or ``drain`` if that is given.
    """

    def __init__(
        self,
        app: WSGIApplication,
        cron: Scheduler,
        *,
        spawn: Spawn = "thread",
        interval: Duration = 1,
        drain: Duration | None = None,
        command: Sequence[str] | None = None,
        queues: Queues | None = None,
    ) -> None:
        self.app = app
        self._spawner = Spawner(cron, spawn=spawn, interval=interval, drain=drain, command=command, queues=queues)
        self._spawner.drain_at_sigterm()

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        try:
            return self.app(environ, start_response)
        finally:
            if monotonic() >= self._spawner.owed_at:
                self._spawner.on_request()


class ASGIMiddleware:
    """As ``WSGIMiddleware``. It also lends the app's loop to async hooks, and drains at the lifespan's shutdown."""

    def __init__(
        self,
        app: Callable[..., Awaitable[None]],
        cron: Scheduler,
        *,
        spawn: Spawn = "thread",
        interval: Duration = 1,
        drain: Duration | None = None,
        command: Sequence[str] | None = None,
        queues: Queues | None = None,
    ) -> None:
        self.app = app
        self._is_new = True
        self._spawner = Spawner(cron, spawn=spawn, interval=interval, drain=drain, command=command, queues=queues)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http" or self._is_new:
            if scope["type"] == "lifespan":
                await self._observe_lifespan(scope, receive, send)
                return
            self._is_new = False
            if self._spawner.enabled:  # A server may have no lifespan, and the first view may start runs itself.
                self._spawner.lend_loop()
            if scope["type"] == "websocket":  # It may stay open for hours.
                self._spawner.on_request()
        try:
            await self.app(scope, receive, send)
        finally:
            if monotonic() >= self._spawner.owed_at:
                self._spawner.lend_loop()
                self._spawner.on_request()

    async def _observe_lifespan(self, scope: Any, receive: Any, send: Any) -> None:
        async def observe() -> Any:
            message = await receive()
            if message["type"] == "lifespan.startup":
                self._spawner.lend_loop()
                self._spawner.open()
            elif message["type"] == "lifespan.shutdown":
                # Before the app gets the message and closes the pools that the runs are using.
                try:
                    await self._spawner.shut_down()
                except Exception:
                    logger.exception("the runs in progress could not be waited for")
            return message

        await self.app(scope, observe, send)
