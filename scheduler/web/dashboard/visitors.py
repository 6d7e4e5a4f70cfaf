"""The way in to every page: the access check, signing in and out, the headers, and the pages for errors."""

import logging
from collections.abc import Callable

from werkzeug.exceptions import Forbidden, HTTPException, MethodNotAllowed, NotFound
from werkzeug.wrappers import Request, Response

from scheduler.errors import InvalidInput, SchedulerError
from scheduler.system.logs import QuietLog
from scheduler.web.dashboard import access, wording
from scheduler.web.dashboard.page_context import UTC_COOKIE, PageContext, parse_number
from scheduler.web.site import Site

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src data:; form-action 'self'; frame-ancestors 'none'; "
        "base-uri 'none'; script-src 'self'; connect-src 'self'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_quiet = QuietLog()


def page(view: Callable[..., Response], *, public: bool = False, only_looks: bool = False) -> Callable[..., Response]:
    """Makes a function of a PageContext into an endpoint of the site. A POST that ``only_looks`` counts as a GET."""

    def endpoint(site: Site, request: Request, **path: str) -> Response:
        ctx = PageContext(site, request)
        try:
            asked = access.like(request, REQUEST_METHOD="GET") if only_looks else request
            ctx.authorized = access.is_authorized(site, asked)
            if ctx.authorized or public:
                if request.method == "POST":
                    access.check_post(site, request)
                response = view(ctx, *(parse_number(text, "an id") for text in path.values()))
            else:
                response = _ask_to_sign_in(ctx)
        except HTTPException as error:
            if error.response is not None or error.code is None or error.code < 400:
                raise  # authorize() may send the visitor on to the host's own sign-in.
            response = _problem(ctx, error.code, error.name, error.description or "")
        except InvalidInput as error:
            response = _problem(ctx, 400, "That cannot be done", wording.sentence(str(error)))
        except SchedulerError as error:
            _quiet.log(type(error).__name__, logging.ERROR, "a dashboard page was answered with 503: %s", error)
            advice = "No job can start until it is back, and stored events wait. The server's log has the cause."
            response = _problem(ctx, 503, "The store is unavailable", advice)
        response.headers.update(_HEADERS)
        return response

    return endpoint


def wrong_address(site: Site, request: Request, code: int) -> Response:
    """For a browser that asks for what no route serves."""

    def explain(ctx: PageContext) -> Response:
        if code == 404:
            raise NotFound("The dashboard has no page at this address.")
        raise MethodNotAllowed(description="This address is not a page, so nothing was changed. Use the page's button.")

    return page(explain)(site, request)


def _ask_to_sign_in(ctx: PageContext, *, wrong: bool = False) -> Response:
    if ctx.site.token is None:
        what = "this button" if ctx.request.method == "POST" else "this dashboard"
        raise Forbidden(f"Sign in to the site with an account that may use {what}.")
    response = ctx.render("sign_in.html", 401, wrong=wrong)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _problem(ctx: PageContext, code: int, title: str, text: str) -> Response:
    back = "/" if code == 413 else ctx.back
    if code != 503 and ctx.request.method != "POST":
        back = "/"
    return ctx.render("problem.html", code, title=title, text=text, back=back, again=code == 503)


def sign_in(ctx: PageContext) -> Response:
    site = ctx.site
    if site.token is None or (ctx.request.method != "POST" and "back" not in ctx.request.args):
        return ctx.redirect(ctx.url("/"))
    if ctx.request.method != "POST":  # A viewer has followed the header's link.
        return ctx.render("sign_in.html", wrong=False)
    if not access.is_token(site, ctx.request.form.get("token", "")):
        return _ask_to_sign_in(ctx, wrong=True)
    response = ctx.redirect(ctx.url(ctx.back))
    ctx.set_cookie(response, access.SESSION_COOKIE, access.new_session(site.token), access.SESSION_SECONDS)
    return response


def sign_out(ctx: PageContext) -> Response:
    response = ctx.go_back("Signed out.")
    ctx.set_cookie(response, access.SESSION_COOKIE, "", 0)
    return response


def choose_zone(ctx: PageContext) -> Response:
    response = ctx.redirect(ctx.url(ctx.back))
    ctx.set_cookie(response, UTC_COOKIE, "1", None if "utc" in ctx.request.args else 0)
    return response
