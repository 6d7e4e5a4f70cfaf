"""The link between the viewer's time zone and UTC."""

from werkzeug.wrappers import Response

from scheduler.web.dashboard.page_context import UTC_COOKIE, PageContext


def choose(ctx: PageContext) -> Response:
    response = ctx.redirect(ctx.url(ctx.back))
    ctx.set_cookie(response, UTC_COOKIE, "1", None if "utc" in ctx.request.args else 0)
    return response
