"""The routes for programs: the lock endpoint, the trigger, health for uptime monitors, and metrics for Prometheus."""

import json
from dataclasses import asdict

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from werkzeug.exceptions import BadRequest, ServiceUnavailable
from werkzeug.routing import Rule
from werkzeug.wrappers import Request, Response

from scheduler.app import services_of
from scheduler.domain.names import check_name
from scheduler.domain.times import SECOND, parse_duration, refusal, to_datetime
from scheduler.operations.health import report
from scheduler.stopping.worker import this_worker
from scheduler.store.endpoint_locks import EndpointLocks, Grant
from scheduler.web.metrics import StoreCollector
from scheduler.web.site import Site

_DEFAULT_TIMEOUT = "300"
_HEALTH_CACHED_SECONDS = 1
_WAIT = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "": False}


def acquire(site: Site, request: Request) -> Response:
    site.require_token(request)
    return _answer(*_locks(site).acquire(_key(request), request.remote_addr or "unknown", _timeout(request)))


def renew(site: Site, request: Request) -> Response:
    site.require_token(request)
    return _answer(*_locks(site).renew(_key(request), _owner(request), _timeout(request)))


def release(site: Site, request: Request) -> Response:
    site.require_token(request)
    return _answer(*_locks(site).release(_key(request), _owner(request)))


def tick(site: Site, request: Request) -> Response:
    site.require_token(request)
    given, budget = request.values.get("wait", ""), request.values.get("budget")
    wait = _WAIT.get(given.strip().lower())
    if wait is None:
        raise refusal("wait", given, "is neither 1 nor 0")
    if budget is not None and given.strip() and not wait:
        raise refusal("wait", given, "does not go with a budget, which is time to wait: leave one of them out")
    seconds = None if budget is None else parse_duration(budget, "budget", allow_zero=True) / SECOND
    dispatcher, only = services_of(site.cron).dispatcher, services_of(site.cron).registry.for_requests
    if dispatcher.stopped:
        raise ServiceUnavailable("the scheduler has been stopped")
    this_worker().serve(services_of(site.cron))
    if wait or seconds is not None:
        summary = dispatcher.run_due(only=only, budget=seconds)
        return json_response({"ran": summary.ran, **asdict(summary)})
    dispatcher.trigger(only=only, run_again_if_busy=True)
    return json_response({"accepted": True}, 202)


def health(site: Site, request: Request) -> Response:
    """Anybody may know whether all is well. Findings name hooks and hosts, so they need the token."""
    trusted = site.has_token(request)
    checked = site.health.get().get(0 if trusted else _HEALTH_CACHED_SECONDS)
    return json_response(report(checked) if trusted else {"ok": checked.ok}, 200 if checked.ok else 503)


def metrics(site: Site, request: Request) -> Response:
    site.require_token(request)
    registry = CollectorRegistry()
    registry.register(StoreCollector(services_of(site.cron)))
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    return Response(encode(registry), headers={"Cache-Control": "no-store"}, content_type=content_type)


def json_response(data: object, status: int = 200) -> Response:
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return Response(json.dumps(data) + "\n", status, headers, mimetype="application/json")


def _locks(site: Site) -> EndpointLocks:
    return EndpointLocks(services_of(site.cron).store)


def _answer(done: bool, grant: Grant | None) -> Response:
    if grant is None:
        return json_response({"released": True}) if done else json_response({"error": "nobody holds this lock"}, 404)
    expiry = to_datetime(grant.expires_at).isoformat()
    if done:
        return json_response({"owner": grant.owner, "expires_at": expiry})
    return json_response({"error": "somebody else holds this lock", "host": grant.host, "expires_at": expiry}, 409)


def _field(request: Request, name: str, default: str | None = None) -> str:
    values = set(request.form.getlist(name))
    if len(values) > 1:
        raise BadRequest(f"{name} is given more than once")
    if values:
        return values.pop()
    if name in request.args or default is None:
        raise BadRequest(f"{name} is missing from the body, which must be form-encoded")
    return default


def _key(request: Request) -> str:
    return check_name(_field(request, "lock_key"), "lock_key")


def _owner(request: Request) -> str:
    if owner := _field(request, "owner").strip():
        return owner
    raise BadRequest("owner is empty")


def _timeout(request: Request) -> int:
    given = _field(request, "timeout", _DEFAULT_TIMEOUT)
    try:
        seconds = float(given)
    except ValueError:
        raise refusal("timeout", given, "is not a number of seconds") from None
    return parse_duration(seconds, "timeout")


ROUTES = [
    Rule("/lock/acquire", endpoint=acquire, methods=["POST"]),
    Rule("/lock/renew", endpoint=renew, methods=["POST"]),
    Rule("/lock/release", endpoint=release, methods=["POST"]),
    Rule("/tick", endpoint=tick, methods=["GET", "POST"]),
    Rule("/health", endpoint=health, methods=["GET"], strict_slashes=False),
    Rule("/metrics", endpoint=metrics, methods=["GET"], strict_slashes=False),
]
