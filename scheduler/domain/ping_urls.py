"""A monitor's URL, and each monitor's form of a ping. Whoever knows the URL can forge pings, so no message has it."""

import re
import uuid
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

from scheduler.domain.model import Status
from scheduler.errors import InvalidInput


class _Monitor(NamedTuple):
    address: str  # A pattern for the host and the path. Most monitors can be self-hosted, so the path has to tell.
    parameter: str | None  # The one that carries the signal. None adds the signal to the path.
    start: str | None
    success: str
    failure: str
    run_parameter: str | None  # The one that pairs a start with its end.


_UPTIME_KUMA = _Monitor(r".*/api/push/[^/]+", "status", None, "up", "down", None)
_SENTRY = _Monitor(r".*/api/\d+/cron/[^/]+/[^/]+", "status", "in_progress", "ok", "error", "check_in_id")
_CRONITOR = _Monitor(r"(.*\.)?cronitor\.link/.*|[^/]*/p/[^/]+/[^/]+", "state", "run", "complete", "fail", "series")
_HEALTHCHECKS = _Monitor(r".*", None, "/start", "", "/fail", "rid")
_MONITORS = (_UPTIME_KUMA, _SENTRY, _CRONITOR, _HEALTHCHECKS)


def check_ping_url(given: object) -> str:
    url = given.strip() if isinstance(given, str) else ""
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        sound = False
    if not sound or not (url.isascii() and url.isprintable()) or " " in url:
        raise InvalidInput("ping must be an http:// or https:// URL, with spaces and non-ASCII letters percent-encoded")
    if parts.username is not None:
        raise InvalidInput("ping cannot hold a user name or password: use the URL that has the secret in its path")
    return url


def ping_url(url: str, status: Status, run_id: int) -> str | None:
    """What to request when a run reaches this status. None if the monitor has no word for it.

    A snooze counts as a success: a monitor takes a start that never ends for a failure.
    """
    parts = urlsplit(url)
    path = parts.path.rstrip("/")
    monitor = next(each for each in _MONITORS if re.fullmatch(each.address, f"{parts.hostname}{path}"))
    signals = {"running": monitor.start, "succeeded": monitor.success, "snoozed": monitor.success}
    if (signal := signals.get(status, monitor.failure)) is None:
        return None
    ours = {} if monitor.parameter is None else {monitor.parameter: signal}
    if monitor is _UPTIME_KUMA:
        ours["msg"] = status  # The URL that Kuma hands out says msg=OK.
    if monitor.run_parameter is not None:
        # Derived, since another process than the run's own reports a crash.
        ours[monitor.run_parameter] = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{url}#{run_id}"))
    kept = [pair for pair in parts.query.split("&") if pair and pair.partition("=")[0] not in ours]
    path = path + signal if monitor.parameter is None and signal else parts.path
    return parts._replace(path=path, query="&".join([*kept, urlencode(ours)])).geturl()
