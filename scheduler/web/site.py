"""What every endpoint is given: the scheduler, and who may use it."""

import hmac
import threading
import time
from collections.abc import Callable

from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Unauthorized
from werkzeug.wrappers import Request

from scheduler.app import Scheduler, services_of
from scheduler.domain.model import Health
from scheduler.domain.settings import check_token
from scheduler.errors import ConfigurationError
from scheduler.system.forks import PerProcess


class HealthCache:
    """One check at a time, so that a flood of requests takes one connection and leaves the rest to runs."""

    def __init__(self, cron: Scheduler) -> None:
        self._cron = cron
        self._mutex = threading.Lock()
        self._last: tuple[Health, float] | None = None  # and when its check ended

    def get(self, seconds: float) -> Health:
        """The result of a check that ended at most so long before this call."""
        clock = services_of(self._cron).settings.clock or time.monotonic
        asked_at = clock()
        with self._mutex:
            if self._last is None or not asked_at - seconds < self._last[1] <= clock():
                self._last = self._cron.health(), clock()
            return self._last[0]


class Site:
    def __init__(self, cron: Scheduler, token: str | None, authorize: Callable[[Request], bool] | None) -> None:
        if token is not None and not isinstance(token, str):
            raise ConfigurationError(f"token must be text, not {type(token).__name__}")
        if authorize is not None and not callable(authorize):
            raise ConfigurationError("authorize must be a function that takes the request and returns True or False")
        self.cron = cron
        self.health = PerProcess(lambda: HealthCache(cron))
        # A token that was read from a file often ends in a newline, which no header can carry.
        token = (token or "").strip()
        self.token = check_token(token) if token else None
        self.authorize = authorize
        if self.token is None and authorize is None:
            raise ConfigurationError("create_app needs a token that is not empty, or an authorize function")

    def has_token(self, request: Request) -> bool:
        scheme, _, given = request.headers.get("Authorization", "").strip().partition(" ")
        if self.token is None or scheme.lower() != "bearer":
            return False
        # WSGI hands a header's bytes over as Latin-1.
        return hmac.compare_digest(given.encode("latin-1", "replace").strip(), self.token.encode())

    def require_token(self, request: Request) -> None:
        if not self.has_token(request):
            raise Unauthorized(
                "send the token in the header Authorization: Bearer <token>", www_authenticate=WWWAuthenticate("Bearer")
            )
