"""Events and runs, searchable and paged, and the page of one run."""

from typing import Any

from werkzeug.exceptions import NotFound
from werkzeug.wrappers import Response

from scheduler import limits
from scheduler.errors import InvalidInput
from scheduler.model import DEFAULT_PRIORITY, STATUSES, parse_status
from scheduler.store.reports.browsing import Browsing
from scheduler.store.reports.waiting import Waiting
from scheduler.times import MINUTE
from scheduler.web.dashboard.page_context import PageContext

_USUAL_PAGE = 50


def events(ctx: PageContext) -> Response:
    store, filters = ctx.services.store, _filters(ctx)
    due_at, event_id = ctx.number("due", -(2**63)), ctx.number("after")
    after = None if due_at is None or event_id is None else (due_at, event_id)
    with store.session() as session:
        ctx.read_time(session)
        hooks, names = store.hooks.read(session), _names(ctx, Browsing(store).hook_names(session))
        waiting = Waiting(store, session)
        page = Browsing(store).events(
            session, hook=filters["hook"], words=filters["q"].split(), after=after, size=filters["size"] or _USUAL_PAGE
        )
    rest = page.rest
    return ctx.render(
        "events.html",
        page=page,
        filters=filters,
        names=names,
        is_first=after is None,
        paused={name for name, row in hooks.items() if row.paused},
        waiting=waiting,
        default_priority=DEFAULT_PRIORITY,
        late_after=ctx.services.settings.late_after,
        more=rest and type(rest.due_at) is int and ctx.url("/events", **filters, due=rest.due_at, after=rest.id),
    )


def runs(ctx: PageContext) -> Response:
    store, filters, before = ctx.services.store, _filters(ctx), ctx.number("before")
    status = ctx.request.args.get("status", "").strip()
    filters["status"] = parse_status(status[:40]) if status else None
    browsing = Browsing(store)
    with store.session() as session:
        ctx.read_time(session)
        names = _names(ctx, browsing.hook_names(session))
        page = browsing.runs(
            session,
            hook=filters["hook"],
            status=filters["status"],
            words=filters["q"].split(),
            before=before,
            size=filters["size"] or _USUAL_PAGE,
        )
    return ctx.render(
        "runs.html",
        page=page,
        filters=filters,
        names=names,
        statuses=STATUSES,
        is_first=before is None,
        more=page.rest and ctx.url("/runs", **filters, before=page.rest.id),
    )


def run(ctx: PageContext, run_id: int) -> Response:
    browsing = Browsing(ctx.services.store)
    with ctx.services.store.session() as session:
        ctx.read_time(session)
        row = browsing.run(session, run_id)
        if row is None:
            raise NotFound(f"There is no run {run_id}. Old runs are pruned.")
        previous, following = browsing.neighbours(session, row)
        comes_back = row.status == "snoozed" or (row.retry_delay is not None and row.status != "succeeded")
        retry_due = browsing.retry_due(session, row) if comes_back else None
    until = row.started_at + 30 * MINUTE if type(row.started_at) is int else None
    return ctx.render(
        "run.html",
        run=row,
        default_priority=DEFAULT_PRIORITY,
        previous=previous,
        following=following,
        retry_due=retry_due,
        in_timeline=ctx.url("/timeline", span="1h", until=until, hook=row.hook),
    )


def _filters(ctx: PageContext) -> dict[str, Any]:
    text = " ".join(ctx.request.args.get("q", "").split())
    if len(text) > limits.SEARCH_LENGTH or text.count(" ") >= limits.SEARCH_WORDS:
        raise InvalidInput(f"a search is limited to {limits.SEARCH_WORDS} words and {limits.SEARCH_LENGTH} characters")
    if "\0" in text:
        raise InvalidInput("a search cannot hold NUL")
    return {"q": text, "hook": ctx.hook(), "size": ctx.number("size", 1, limits.PAGE_SIZE)}


def _names(ctx: PageContext, stored: set[str]) -> list[str]:
    return sorted(filter(None, {*stored, *ctx.services.registry.hooks, ctx.hook()}))
