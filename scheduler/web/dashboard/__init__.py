"""The dashboard: pages rendered on the server, with no script and nothing from other hosts."""

from werkzeug.routing import Rule

from scheduler.web.dashboard import actions, lists, overview, signing_in, timeline
from scheduler.web.dashboard.page_context import page, stylesheet

# Hook names can hold slashes and any text, so they travel in the query and never in the path.
ROUTES = [
    Rule("/", endpoint=page(overview.overview), methods=["GET"], strict_slashes=False),
    Rule("/timeline", endpoint=page(timeline.timeline), methods=["GET"]),
    Rule("/events", endpoint=page(lists.events), methods=["GET"]),
    Rule("/runs", endpoint=page(lists.runs), methods=["GET"]),
    Rule("/runs/<number>", endpoint=page(lists.run), methods=["GET"]),
    Rule("/runs/<number>/retry", endpoint=page(actions.retry), methods=["POST"]),
    Rule("/events/<number>/run", endpoint=page(actions.run_now), methods=["POST"]),
    Rule("/events/<number>/cancel", endpoint=page(actions.cancel), methods=["POST"]),
    Rule("/pause", endpoint=page(actions.pause), methods=["POST"]),
    Rule("/resume", endpoint=page(actions.resume), methods=["POST"]),
    Rule("/sign-in", endpoint=page(signing_in.sign_in, public=True), methods=["GET", "POST"]),
    Rule("/sign-out", endpoint=page(signing_in.sign_out, public=True), methods=["POST"]),
    Rule("/dashboard.css", endpoint=stylesheet, methods=["GET"]),
]
