"""One action on everything that a filter matches. Only the rows that the question counted change."""

import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from werkzeug.exceptions import Forbidden
from werkzeug.wrappers import Response

from scheduler.errors import InvalidInput
from scheduler.operations.reports.browsing import version_of
from scheduler.operations.reports.scans import Page
from scheduler.scheduling.manual_runs import ManualRuns
from scheduler.scheduling.retries import Retries
from scheduler.store.connection.session import Session
from scheduler.store.dialects.base import chunks
from scheduler.web.dashboard.filters import read_filter
from scheduler.web.dashboard.page_context import PageContext, parse_number
from scheduler.web.dashboard.starting import start_pass, this_process
from scheduler.web.dashboard.wording import count

AT_ONCE = 2000  # Their ids must fit into one request.
_SEARCH_SECONDS = 5
_IN_ONE_COMMIT = 100


def retry(ctx: PageContext) -> Response:
    if ctx.request.method != "POST":
        return _ask_about_runs(ctx, "Retry")
    retried = Retries(ctx.store).retry_failures(chosen := _chosen(ctx))
    if retried:
        start_pass(ctx)
    return _report(ctx, "Retried", "failure", retried, len(chosen), _why_retries_wait(ctx, chosen) if retried else "")


def dismiss(ctx: PageContext) -> Response:
    if ctx.request.method != "POST":
        return _ask_about_runs(ctx, "Dismiss")
    dismissed = ManualRuns(ctx.store).dismiss(chosen := _chosen(ctx))
    return _report(ctx, "Dismissed", "failure", dismissed, len(chosen))


def cancel(ctx: PageContext) -> Response:
    store = ctx.store
    if ctx.request.method != "POST":
        search = partial(ctx.browsing.events, wanted=read_filter(ctx))
        rows, more = _matches(
            ctx, lambda session, last: search(session, after=last and (last.due_at, last.id), size=AT_ONCE)
        )
        recurring = sum(row.recurrence is not None for row in rows)
        note = "This cannot be undone." + (f" It includes {count(recurring, 'recurring event')}." if recurring else "")
        return _ask(ctx, "Cancel", "event", rows, more, [f"{row.id}.{version_of(row)}" for row in rows], note)
    chosen = _chosen(ctx)

    def remove(session: Session, ids: list[int]) -> int:
        rows = filter(None, (ManualRuns(store).lock_event(session, event_id) for event_id in ids))
        return store.cancellations.cancel_events(session, [row.id for row in rows if version_of(row) == chosen[row.id]])

    cancelled = sum(store.write(partial(remove, ids=list(some))) for some in chunks(sorted(chosen), _IN_ONE_COMMIT))
    return _report(ctx, "Cancelled", "event", cancelled, len(chosen))


def _ask_about_runs(ctx: PageContext, verb: str) -> Response:
    search = partial(ctx.browsing.runs, wanted=read_filter(ctx)._replace(given_up=True))
    rows, more = _matches(ctx, lambda session, last: search(session, before=last and last.id, size=AT_ONCE))
    note = "They stay in the history, and health stops counting them."
    if verb == "Retry":
        note = "Each gets another attempt, from its checkpoint if it has one. "
        note += "Otherwise the occurrences of one recurring event share theirs, unless its hook has catch_up."
        note += _why_retries_wait(ctx, [row.id for row in rows]) or f" {this_process(ctx)}"
    return _ask(ctx, verb, "failure", rows, more, [str(row.id) for row in rows], note)


def _matches(ctx: PageContext, page_after: Callable[[Session, Any], Page]) -> tuple[list[Any], bool]:
    """Also returns whether more may match."""
    if not ctx.may_press(ctx.url(ctx.request.path)):
        raise Forbidden("Your account may view this dashboard, but not use its buttons.")
    deadline = time.monotonic() + _SEARCH_SECONDS
    with ctx.session() as session:
        page = page_after(session, None)
        rows = page.rows
        while page.rest is not None and len(rows) < AT_ONCE and time.monotonic() < deadline:
            rows += (page := page_after(session, page.rest)).rows
    return rows[:AT_ONCE], page.rest is not None or len(rows) > AT_ONCE


def _ask(ctx: PageContext, verb: str, noun: str, rows: list[Any], more: bool, names: list[str], note: str) -> Response:
    return ctx.render("bulk.html", verb=verb, noun=noun, rows=rows, more=more, chosen=" ".join(names), note=note)


def _why_retries_wait(ctx: PageContext, run_ids: Collection[int]) -> str:
    registry = ctx.services.registry
    runs = list(ctx.browsing.these_runs(run_ids))
    served = registry.for_requests.apply(registry.hooks)
    waiting = {
        "Paused, so waiting until you resume the hook or the key": [run for run in runs if not run.unpaused],
        "Waiting for a trigger in another process": [run for run in runs if run.unpaused and run.hook not in served],
    }
    return "".join(f" {reason}: {len(some):,}." for reason, some in waiting.items() if some)


def _chosen(ctx: PageContext) -> dict[int, str]:
    """The version of each row, by its id."""
    names = [name.partition(".") for name in ctx.request.form.get("chosen", "").split()]
    if not 0 < len(names) <= AT_ONCE:
        raise InvalidInput(f"the form must name from 1 to {AT_ONCE:,} rows")
    return {parse_number(number, "an id"): version for number, _, version in names}


def _report(ctx: PageContext, verb: str, noun: str, done: int, chosen: int, waits: str = "") -> Response:
    left = f" Left out: {chosen - done:,} that had changed since you were asked." if done < chosen else ""
    return ctx.go_back(f"{verb} {count(done, noun)}.{waits}{left}", good=not (waits or left))
