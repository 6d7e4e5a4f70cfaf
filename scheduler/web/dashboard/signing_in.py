"""Signing in with the token, and out again."""

from werkzeug.wrappers import Response

from scheduler.web.dashboard import access
from scheduler.web.dashboard.visits import Visit


def sign_in(visit: Visit) -> Response:
    site = visit.site
    if visit.request.method != "POST" or site.token is None:
        return visit.redirect(visit.url("/"))
    if not access.is_token(site, visit.request.form.get("token", "")):
        response = visit.render("sign_in.html", 401, wrong=True)
        response.headers["WWW-Authenticate"] = "Bearer"
        return response
    response = visit.redirect(visit.url(visit.back))
    visit.set_cookie(response, access.SESSION_COOKIE, access.new_session(site.token), access.SESSION_SECONDS)
    return response


def sign_out(visit: Visit) -> Response:
    response = visit.redirect(visit.url("/"), "Signed out.")
    visit.set_cookie(response, access.SESSION_COOKIE, "", 0)
    return response
