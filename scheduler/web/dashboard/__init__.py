"""The dashboard: pages rendered on the server, which need no script and nothing from other hosts."""

from functools import partial

from werkzeug.routing import Rule

from scheduler.web.dashboard import actions, bulk, filters, hook, lists, overview, timeline, visitors
from scheduler.web.dashboard.actions import remembered
from scheduler.web.dashboard.static_files import NAMES, static_file
from scheduler.web.dashboard.visitors import page

# Hook names can hold slashes and any text, so they travel in the query and never in the path.
ROUTES = [
    Rule("/", endpoint=page(overview.overview), methods=["GET"], strict_slashes=False),
    Rule("/hook", endpoint=page(hook.hook), methods=["GET"]),
    Rule("/timeline", endpoint=page(timeline.timeline), methods=["GET"]),
    Rule("/events", endpoint=page(lists.events), methods=["GET"]),
    Rule("/runs", endpoint=page(lists.runs), methods=["GET"]),
    Rule("/runs/<number>", endpoint=page(lists.run), methods=["GET"]),
    Rule("/runs/<number>/retry", endpoint=page(remembered(actions.retry)), methods=["POST"]),
    Rule("/runs/<number>/cancel", endpoint=page(remembered(actions.cancel_run)), methods=["POST"]),
    Rule("/runs/<number>/dismiss", endpoint=page(remembered(actions.dismiss)), methods=["POST"]),
    Rule("/runs/search", endpoint=page(filters.search, only_looks=True), methods=["POST"]),
    Rule("/runs/retry", endpoint=page(remembered(bulk.retry)), methods=["GET", "POST"]),
    Rule("/runs/dismiss", endpoint=page(remembered(bulk.dismiss)), methods=["GET", "POST"]),
    Rule("/events/search", endpoint=page(filters.search, only_looks=True), methods=["POST"]),
    Rule("/events/cancel", endpoint=page(remembered(bulk.cancel)), methods=["GET", "POST"]),
    Rule("/events/<number>/restore", endpoint=page(remembered(actions.restore)), methods=["POST"]),
    Rule("/events/<number>/run", endpoint=page(remembered(actions.run_now)), methods=["POST"]),
    Rule("/events/<number>/cancel", endpoint=page(remembered(actions.cancel_event)), methods=["POST"]),
    Rule("/pause", endpoint=page(actions.pause), methods=["POST"]),
    Rule("/resume", endpoint=page(actions.resume), methods=["POST"]),
    Rule("/sign-in", endpoint=page(visitors.sign_in, public=True), methods=["GET", "POST"]),
    Rule("/sign-out", endpoint=page(visitors.sign_out, public=True), methods=["POST"]),
    Rule("/zone", endpoint=page(visitors.choose_zone), methods=["GET"]),
    Rule("/dashboard.css", endpoint=partial(static_file, name="dashboard.css"), methods=["GET"]),
    *(Rule(f"/assets/<version>/{name}", endpoint=partial(static_file, name=name), methods=["GET"]) for name in NAMES),
]
