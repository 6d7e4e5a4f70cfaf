"""Middleware that lets a site's requests trigger its hooks."""

from collections.abc import Iterable
from time import monotonic
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from scheduler.app import Scheduler
from scheduler.times import Duration
from scheduler.web.spawning import Spawn, Spawner


class WSGIMiddleware:
    def __init__(
        self, app: WSGIApplication, cron: Scheduler, *, spawn: Spawn = "thread", interval: Duration = 1,
        drain: Duration = 5,
    ) -> None:  # fmt: skip
        self.app = app
        self._spawner = Spawner(cron, spawn=spawn, interval=interval, drain=drain)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if monotonic() >= self._spawner.next_at:
            self._spawner.poke()
        return self.app(environ, start_response)


class ASGIMiddleware:
    def __init__(
        self, app: Any, cron: Scheduler, *, spawn: Spawn = "thread", interval: Duration = 1, drain: Duration = 5
    ) -> None:
        self.app = app
        self._spawner = Spawner(cron, spawn=spawn, interval=interval, drain=drain)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if monotonic() >= self._spawner.next_at and scope["type"] != "lifespan":
            self._spawner.poke()
        await self.app(scope, receive, send)
