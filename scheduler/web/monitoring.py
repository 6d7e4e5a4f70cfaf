"""``/health`` for uptime monitors, and ``/metrics`` for Prometheus."""

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from werkzeug.routing import Rule
from werkzeug.wrappers import Request, Response

from scheduler.app import services_of
from scheduler.operations.health import report
from scheduler.web.metrics import StoreCollector
from scheduler.web.responses import json_response
from scheduler.web.site import Site

_CACHED_SECONDS = 1


def health(site: Site, request: Request) -> Response:
    """Anybody may know whether all is well. Findings name hooks and hosts, so they need the token."""
    trusted = site.has_token(request)
    checked = site.health.get().get(0 if trusted else _CACHED_SECONDS)
    return json_response(report(checked) if trusted else {"ok": checked.ok}, 200 if checked.ok else 503)


def metrics(site: Site, request: Request) -> Response:
    site.require_token(request)
    registry = CollectorRegistry()
    registry.register(StoreCollector(services_of(site.cron)))
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    return Response(encode(registry), headers={"Cache-Control": "no-store"}, content_type=content_type)


ROUTES = [
    Rule("/health", endpoint=health, methods=["GET"], strict_slashes=False),
    Rule("/metrics", endpoint=metrics, methods=["GET"], strict_slashes=False),
]
