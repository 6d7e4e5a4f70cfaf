"""Events and runs, searchable and paged, and the page of one run."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from werkzeug.exceptions import NotFound
from werkzeug.wrappers import Response

from scheduler.domain.model import DEFAULT_PRIORITY, STATUSES
from scheduler.domain.times import MINUTE
from scheduler.operations.reports.occurrences import Occurrences
from scheduler.operations.reports.scans import Page
from scheduler.operations.reports.search import Filter
from scheduler.operations.reports.tracebacks import exception_message, without_our_frames
from scheduler.operations.reports.waiting import Waiting
from scheduler.store.runs import load_progress
from scheduler.web.dashboard.filters import GIVEN_UP, query_of, read_filter
from scheduler.web.dashboard.page_context import PageContext, parse_number
from scheduler.web.dashboard.run_text import last_line, line_with
from scheduler.web.dashboard.starting import who_runs

_USUAL_PAGE = 50
_MOVED_UP = 50  # Their ids travel in the address,
_PAGES_BACK = 20  # and so does the start of each earlier page.
_FIRST_PAGE = "first"
_QUOTED = 300  # characters of an error or of output, in a row
_NEARBY_ATTEMPTS = 100  # A run that snoozes can have any number.


class PageLinks(NamedTuple):
    first: str | None
    previous: str | None
    following: str | None


class Notes(NamedTuple):
    """What a run's row quotes."""

    error: str
    last_line: str  # of its output
    match: str | None  # another line of either, which the search found


def events(ctx: PageContext) -> Response:
    store, wanted = ctx.store, read_filter(ctx)._replace(status=None, given_up=False)
    filters, due_at, event_id = query_of(ctx, wanted), ctx.number("due", -(2**63)), ctx.number("after")
    after = None if due_at is None or event_id is None else (due_at, event_id)
    with ctx.session() as session:
        hooks, names = store.hooks.read(session), _names(ctx, ctx.browsing.hook_names(session))
        waiting = Waiting(store, session)
        search = partial(ctx.browsing.events, session, after=after)
        page, seen = _best_first(ctx, search, wanted, filters["size"] or _USUAL_PAGE, after is None)
        places = ctx.browsing.places_matched(session, store.tables.events, wanted.words, _ids(page))
    rest = page.rest and type(page.rest.due_at) is int and (page.rest.due_at, page.rest.id)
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
        places=places,
        pages=_page_links(ctx, filters, seen, ("due", "after"), after, rest),
    )


def runs(ctx: PageContext) -> Response:
    store, wanted, before = ctx.store, read_filter(ctx), ctx.number("before")
    browsing, filters = ctx.browsing, query_of(ctx, wanted)
    with ctx.session() as session:
        names = _names(ctx, browsing.hook_names(session))
        search = partial(browsing.runs, session, before=before)
        page, seen = _best_first(ctx, search, wanted, filters["size"] or _USUAL_PAGE, before is None)
        occurrences = Occurrences(store, session).of(page.rows)
        progress = ctx.browsing.progress(session, [run.id for run in page.rows if run.finished_at is None])
        silent = ctx.silent_holders(session)
        places = browsing.places_matched(session, store.tables.runs, wanted.words, _ids(page))
        outputs = browsing.outputs(session, _ids(page), whole=[n for n in places if "output" in places[n]])
    return ctx.render(
        "runs.html",
        progress=progress,
        page=page,
        filters=filters,
        names=names,
        statuses=[*STATUSES, GIVEN_UP],
        occurrences=occurrences,
        is_first=before is None,
        silent=silent,
        quoted=_QUOTED,
        places=places,
        notes={run.id: _notes(run, outputs.get(run.id, ""), places.get(run.id, ()), wanted) for run in page.rows},
        pages=_page_links(ctx, filters, seen, ("before",), before and [before], page.rest and [page.rest.id]),
    )


def run(ctx: PageContext, run_id: int) -> Response:
    store = ctx.store
    with ctx.session() as session:
        row, occurrences = ctx.browsing.run(session, run_id), Occurrences(store, session)
        if row is None:
            raise NotFound(f"There is no run {run_id}. Old runs are pruned.")
        occurrence = occurrences.of([row])[run_id]
        attempts, in_all = occurrences.runs_with(row, _NEARBY_ATTEMPTS)
        neighbours, group = occurrences.neighbours(row), store.groups.of_summary(session, run_id)
        details, silent = store.run_details.get(session, run_id), ctx.silent_holders(session)
    until = row.started_at + 30 * MINUTE if type(row.started_at) is int else None
    return ctx.render(
        "run.html",
        run=row,
        default_priority=DEFAULT_PRIORITY,
        occurrence=occurrence,
        attempts=attempts,
        in_all=in_all,
        neighbours=neighbours,
        group=group,
        details=details,
        silent=silent,
        error=row.error and without_our_frames(row.error),
        progress=details and load_progress(details.progress),
        who_runs=who_runs(ctx, row.hook),
        in_timeline=ctx.url("/timeline", span="1h", until=until, hook=row.hook),
    )


def _best_first(
    ctx: PageContext, search: Callable[..., Page], wanted: Filter, size: int, is_first: bool
) -> tuple[Page, str]:
    """The best matches go to the top of the first page. Also returns their ids, for later pages to skip."""
    seen = [parse_number(each, "seen") for each in ctx.request.args.get("seen", "").split(".")[:_MOVED_UP] if each]
    best: list[Any] = []
    for narrower in wanted.best_matches() if is_first else ():
        if room := min(size, _MOVED_UP) - len(best):
            best += search(wanted=narrower._replace(skip=[row.id for row in best]), size=room).rows
            seen = [row.id for row in best]
    page = search(wanted=wanted._replace(skip=seen), size=max(size - len(best), 1))
    return page._replace(rows=best + page.rows), ".".join(map(str, seen))


def _page_links(
    ctx: PageContext, filters: dict[str, Any], seen: str, names: Sequence[str], this: Any, following: Any
) -> PageLinks:
    """A page starts at the values of the parameters ``names``. ``this`` and ``following`` are such values, or false."""

    def spelled(start: Any) -> str:
        return ".".join(map(str, start)) if start else _FIRST_PAGE

    def link(start: str, earlier: Sequence[str] = ()) -> str:
        if start == _FIRST_PAGE:
            return ctx.url(ctx.request.path, **filters)
        values = dict(zip(names, start.split("."), strict=False))
        return ctx.url(ctx.request.path, **filters, **values, seen=seen, trail="_".join(earlier[-_PAGES_BACK:]))

    trail = [start for start in ctx.request.args.get("trail", "").split("_") if start]
    return PageLinks(
        link(_FIRST_PAGE) if this else None,
        link(trail[-1], trail[:-1]) if this and trail else None,
        link(spelled(following), [*trail, spelled(this)]) if following else None,
    )


def _notes(run: Any, output: str, places: Collection[str], wanted: Filter) -> Notes:
    error, printed = exception_message(run.error or ""), last_line(output) or ""
    quoted = f"{error[:_QUOTED]}\n{printed[:_QUOTED]}".lower()
    texts = [text for place, text in (("error", str(run.error)), ("output", output)) if place in places]
    lines = (line_with(word.text, text) for word in wanted.words if word.text.lower() not in quoted for text in texts)
    return Notes(error, printed, next(filter(None, lines), None))


def _ids(page: Page) -> list[int]:
    return [row.id for row in page.rows]


def _names(ctx: PageContext, stored: set[str]) -> list[str]:
    return sorted(filter(None, {*stored, *ctx.services.registry.hooks, ctx.hook()}))
