"""The entry for MIDDLEWARE, under WSGI and ASGI."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.conf import settings
from django.core.exceptions import MiddlewareNotUsed

from scheduler.app import services_of
from scheduler.errors import ConfigurationError, InvalidInput
from scheduler.integrations import options
from scheduler.integrations.django.project import cron, read_settings, under_test
from scheduler.web.spawn.spawner import Spawner


class Middleware:
    """Lets requests trigger the hooks. It comes after the view, so that a pass sees what the view scheduled."""

    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[Any], Any]) -> None:
        if under_test():
            raise MiddlewareNotUsed("hookcron spawns nothing in tests")
        self._get_response = get_response
        self._spawner = project_spawner()
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)
        else:
            self._spawner.drain_at_sigterm()

    def __call__(self, request: Any) -> Any:
        if self._is_async:
            return self._call_async(request)
        response = self._get_response(request)
        self._spawner.on_request()
        return response

    async def _call_async(self, request: Any) -> Any:
        if hasattr(request, "scope"):  # Under WSGI a loop lasts for only one request.
            self._spawner.lend_loop()
        response = await self._get_response(request)
        self._spawner.on_request()
        return response


def with_lifespan(django: Callable[..., Awaitable[None]]) -> Callable[..., Awaitable[None]]:
    """Django ignores an ASGI server's lifespan. Async runs need it to finish under a server that closes its loop."""

    async def application(scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "lifespan":
            await django(scope, receive, send)
            return
        await receive()
        services_of(cron).registry.loop = asyncio.get_running_loop()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        if not under_test():
            await project_spawner().shut_down()
        await send({"type": "lifespan.shutdown.complete"})

    return application


def _program() -> list[str]:
    if not (module := getattr(settings, "SETTINGS_MODULE", None)):
        raise ConfigurationError(
            'SPAWN is "process", but a child cannot import settings that were made by settings.configure(): '
            'move them to a module, or set HOOKCRON["COMMAND"]'
        )
    return ["django", "hookcron", f"--settings={module}"]


@cache
def project_spawner() -> Spawner:
    try:
        return Spawner(cron, **options.pick(read_settings(), options.SPAWNER), program=_program)
    except InvalidInput as error:
        raise ConfigurationError(f"in the setting HOOKCRON, {error}") from None
