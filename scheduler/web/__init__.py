"""Triggers that ride on web requests, and the HTTP app. Only the app needs the extra ``web``."""

from collections.abc import Callable
from typing import Any
from wsgiref.types import WSGIApplication

from scheduler.app import Scheduler
from scheduler.errors import ConfigurationError
from scheduler.web.middleware import ASGIMiddleware, WSGIMiddleware

__all__ = ["ASGIMiddleware", "WSGIMiddleware", "create_app"]


def create_app(
    cron: Scheduler, *, token: str | None = None, authorize: Callable[[Any], bool] | None = None
) -> WSGIApplication:
    """A mountable WSGI app: trigger, locks, health, metrics and the dashboard.

    ``authorize`` gets each dashboard request (a Werkzeug ``Request``), and lets it in by returning True.
    """
    try:
        from scheduler.web.router import Router
        from scheduler.web.site import Site
    except ModuleNotFoundError as error:
        raise ConfigurationError(f"the HTTP app needs {error.name}: install hookcron[web]") from None
    return Router(Site(cron, token, authorize))
