"""Events and runs, searchable and paged, and the page of one run."""

from collections.abc import Callable
from functools import partial
from typing import Any

from werkzeug.exceptions import NotFound
from werkzeug.wrappers import Response

from scheduler.domain.model import DEFAULT_PRIORITY, FAILURES, STATUSES
from scheduler.domain.times import MINUTE
from scheduler.operations.reports.attempts import Attempts
from scheduler.operations.reports.browsing import Browsing, Filter, Page
from scheduler.operations.reports.waiting import Waiting
from scheduler.store.connection.session import Session
from scheduler.store.failures import Failures
from scheduler.store.runs import load_progress
from scheduler.web.dashboard.filters import GIVEN_UP, query_of, read_filter
from scheduler.web.dashboard.page_context import PageContext, parse_number
from scheduler.web.dashboard.starting import who_runs

_USUAL_PAGE = 50
_MOVED_UP = 50  # Their ids travel in the address.


def events(ctx: PageContext) -> Response:
    store, wanted = ctx.services.store, read_filter(ctx)._replace(status=None, given_up=False)
    filters, due_at, event_id = query_of(ctx, wanted), ctx.number("due", -(2**63)), ctx.number("after")
    after = None if due_at is None or event_id is None else (due_at, event_id)
    with store.session() as session:
        ctx.read_time(session)
        hooks, names = store.hooks.read(session), _names(ctx, Browsing(store).hook_names(session))
        waiting = Waiting(store, session)
        search = partial(Browsing(store).events, session, after=after)
        page, seen = _exact_first(ctx, search, wanted, filters["size"] or _USUAL_PAGE, after is None)
    rest = page.rest
    more = (
        rest and type(rest.due_at) is int and ctx.url("/events", **filters, due=rest.due_at, after=rest.id, seen=seen)
    )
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
        more=more,
    )


def runs(ctx: PageContext) -> Response:
    store, wanted, before = ctx.services.store, read_filter(ctx), ctx.number("before")
    browsing, filters = Browsing(store), query_of(ctx, wanted)
    with store.session() as session:
        ctx.read_time(session)
        names = _names(ctx, browsing.hook_names(session))
        search = partial(browsing.runs, session, before=before)
        page, seen = _exact_first(ctx, search, wanted, filters["size"] or _USUAL_PAGE, before is None)
        queued, states = _follow_ups(ctx, session, page.rows)
        progress = store.run_details.progress(session, [run.id for run in page.rows if run.finished_at is None])
    return ctx.render(
        "runs.html",
        progress={run_id: load_progress(stored) for run_id, stored in progress.items()},
        page=page,
        filters=filters,
        names=names,
        statuses=[*STATUSES, GIVEN_UP],
        queued=queued,
        states=states,
        is_first=before is None,
        more=page.rest and ctx.url("/runs", **filters, before=page.rest.id, seen=seen),
    )


def run(ctx: PageContext, run_id: int) -> Response:
    store = ctx.services.store
    with store.session() as session:
        ctx.read_time(session)
        row, attempts = Browsing(store).run(session, run_id), Attempts(store, session)
        if row is None:
            raise NotFound(f"There is no run {run_id}. Old runs are pruned.")
        queued, states = _follow_ups(ctx, session, [row])
        details = store.run_details.get(session, run_id)
        related = {"Previous attempt": attempts.before(row), "Next attempt": attempts.after(row)}
        for label, other in zip(("Previous run", "Next run"), attempts.neighbours(row), strict=True):
            if other not in related.values():
                related[label] = other
    until = row.started_at + 30 * MINUTE if type(row.started_at) is int else None
    return ctx.render(
        "run.html",
        run=row,
        default_priority=DEFAULT_PRIORITY,
        related=related,
        details=details,
        progress=details and load_progress(details.progress),
        queued=queued.get(run_id),
        state=states.get(run_id),
        who_runs=who_runs(ctx, row.hook),
        in_timeline=ctx.url("/timeline", span="1h", until=until, hook=row.hook),
    )


def _follow_ups(ctx: PageContext, session: Session, rows: list[Any]) -> tuple[dict[int, Any], dict[int, str]]:
    """The queued retries of these runs, and what has become of each failure."""
    store, attempts = ctx.services.store, Attempts(ctx.services.store, session)
    ended = [run for run in rows if run.finished_at is not None]
    queued = attempts.queued([run.id for run in ended if run.status != "succeeded" or len(rows) == 1])
    failed = [run for run in ended if run.status in FAILURES or run.verdict == GIVEN_UP]
    succeeded = {*Failures(store).later_successes(session, [run.id for run in failed]), *attempts.made_good(failed)}

    def state(run: Any) -> str:
        if run.id in queued:
            return "retry_queued"
        if run.id in succeeded or run.resolution == "superseded":
            return "resolved"
        return str(run.resolution or (GIVEN_UP if run.verdict == GIVEN_UP else "not_last_attempt"))

    return queued, {run.id: state(run) for run in failed}


def _exact_first(
    ctx: PageContext, search: Callable[..., Page], wanted: Filter, size: int, is_first: bool
) -> tuple[Page, str]:
    """Whole matches of a number go to the top of the first page. Also returns their ids, for later pages to skip."""
    seen = [parse_number(each, "seen") for each in ctx.request.args.get("seen", "").split(".")[:_MOVED_UP] if each]
    exact = []
    if is_first and wanted.numbers:
        found = search(wanted=wanted._replace(exact=True), size=min(size, _MOVED_UP))
        exact, seen = found.rows, [row.id for row in found.rows]
    page = search(wanted=wanted._replace(skip=tuple(seen)), size=max(size - len(exact), 1))
    return page._replace(rows=exact + page.rows), ".".join(map(str, seen))


def _names(ctx: PageContext, stored: set[str]) -> list[str]:
    return sorted(filter(None, {*stored, *ctx.services.registry.hooks, ctx.hook()}))
