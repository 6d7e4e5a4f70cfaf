"""What a visitor's cookies say: that they have signed in with the token, and whether they want times in UTC."""

from werkzeug.wrappers import Response

from scheduler.web.dashboard import access
from scheduler.web.dashboard.page_context import UTC_COOKIE, PageContext


def sign_in(ctx: PageContext) -> Response:
    site = ctx.site
    if site.token is None or (ctx.request.method != "POST" and "back" not in ctx.request.args):
        return ctx.redirect(ctx.url("/"))
    if ctx.request.method != "POST":  # A viewer has followed the header's link.
        return ctx.render("sign_in.html", wrong=False)
    if not access.is_token(site, ctx.request.form.get("token", "")):
        response = ctx.render("sign_in.html", 401, wrong=True)
        response.headers["WWW-Authenticate"] = "Bearer"
        return response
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
