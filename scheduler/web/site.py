"""The WSGI app behind ``create_app``: it routes, checks the token and turns errors into answers."""

import hmac
import logging
from collections.abc import Callable, Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge, Unauthorized
from werkzeug.routing import Map, Rule
from werkzeug.wrappers import Request, Response

from scheduler import limits
from scheduler.app import Scheduler
from scheduler.errors import ConfigurationError, InvalidInput, SchedulerError
from scheduler.logs import QuietLog
from scheduler.web import api, dashboard, monitoring
from scheduler.web.answers import json_answer

# Each endpoint is a function (site, request, **values) -> Response.
ROUTES: list[Rule] = [*api.ROUTES, *monitoring.ROUTES, *dashboard.ROUTES]


class Site:
    def __init__(self, cron: Scheduler, token: str | None, authorize: Callable[[Request], bool] | None) -> None:
        if token is not None and not isinstance(token, str):
            raise ConfigurationError(f"token must be text, not {type(token).__name__}")
        if authorize is not None and not callable(authorize):
            raise ConfigurationError("authorize must be a function that takes the request and returns True or False")
        self.cron = cron
        # A token that was read from a file often ends in a newline, which no header can carry.
        self.token = (token or "").strip() or None
        self.authorize = authorize
        if self.token is None and authorize is None:
            raise ConfigurationError("create_app needs a token that is not empty, or an authorize function")
        self._routes = Map([rule.empty() for rule in ROUTES])
        self._quiet = QuietLog()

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

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        request = Request(environ)
        request.max_content_length = limits.REQUEST_BYTES
        return self._answer(request)(environ, start_response)

    def _answer(self, request: Request) -> Response | HTTPException:
        try:
            if (request.content_length or 0) > limits.REQUEST_BYTES:
                raise RequestEntityTooLarge
            endpoint, values = self._routes.bind_to_environ(request.environ).match()
            answer: Response = endpoint(self, request, **values)
            return answer
        except RequestEntityTooLarge:
            return json_answer({"error": f"the request is larger than the limit of {limits.REQUEST_BYTES} bytes"}, 413)
        except HTTPException as error:
            if error.response is not None or error.code is None or error.code < 400:
                return error
            answer = json_answer({"error": error.description}, error.code)
            answer.headers.extend([header for header in error.get_headers() if header[0] != "Content-Type"])
            return answer
        except InvalidInput as error:
            return json_answer({"error": str(error)}, 400)
        except SchedulerError as error:
            # The cause names hosts and users, so it goes to the log and not to whoever asked.
            self._quiet.log(type(error).__name__, logging.ERROR, "a request was answered with 503: %s", error)
            return json_answer({"error": "the store is unavailable; the server's log says why"}, 503)
