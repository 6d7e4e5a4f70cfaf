"""Triggers that ride on web requests, and the HTTP app. Only the app needs the extra ``web``."""

from scheduler.web.app import create_app
from scheduler.web.middleware import ASGIMiddleware, WSGIMiddleware

__all__ = ["ASGIMiddleware", "WSGIMiddleware", "create_app"]
