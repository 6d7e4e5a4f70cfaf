"""The WSGI app behind ``create_app``: it routes requests and turns errors into responses."""

import logging
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

from werkzeug.exceptions import HTTPException, RequestEntityTooLarge
from werkzeug.routing import Map, Rule
from werkzeug.wrappers import Request, Response

from scheduler.domain import limits
from scheduler.errors import InvalidInput, SchedulerError
from scheduler.system.logs import QuietLog
from scheduler.web import api, dashboard
from scheduler.web.api import json_response
from scheduler.web.dashboard.visitors import wrong_address
from scheduler.web.site import Site

# Each endpoint is a function (site, request, **values) -> Response.
ROUTES: list[Rule] = [*api.ROUTES, *dashboard.ROUTES]


class Router:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._routes = Map([rule.empty() for rule in ROUTES])
        self._quiet = QuietLog()

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        request = Request(environ)
        request.max_content_length = limits.REQUEST_BYTES
        return self._answer(request)(environ, start_response)

    def _explain(self, request: Request, code: int) -> Response | HTTPException:
        try:
            return wrong_address(self._site, request, code)
        except HTTPException as error:  # authorize() sends the visitor on to the host's own sign-in.
            return error

    def _answer(self, request: Request) -> Response | HTTPException:
        try:
            if (request.content_length or 0) > limits.REQUEST_BYTES:
                raise RequestEntityTooLarge
            endpoint, values = self._routes.bind_to_environ(request.environ).match()
            answer: Response = endpoint(self._site, request, **values)
            return answer
        except RequestEntityTooLarge:
            return json_response(
                {"error": f"the request is larger than the limit of {limits.REQUEST_BYTES} bytes"}, 413
            )
        except HTTPException as error:
            if error.response is not None or error.code is None or error.code < 400:
                return error
            is_browser = request.accept_mimetypes.best_match(["application/json", "text/html"]) == "text/html"
            if error.code in (404, 405) and is_browser:
                return self._explain(request, error.code)
            answer = json_response({"error": error.description}, error.code)
            answer.headers.extend([header for header in error.get_headers() if header[0] != "Content-Type"])
            return answer
        except InvalidInput as error:
            return json_response({"error": str(error)}, 400)
        except SchedulerError as error:
            # The cause names hosts and users, so it goes to the log and not to whoever asked.
            self._quiet.log(type(error).__name__, logging.ERROR, "a request was answered with 503: %s", error)
            return json_response({"error": "the store is unavailable; the server's log says why"}, 503)
