"""The first page: what is wrong, then where each hook stands."""

from typing import Any, NamedTuple

from werkzeug.wrappers import Response

from scheduler.domain.recurrence import Recurrence
from scheduler.operations.health import inspect
from scheduler.operations.reports.overview import Count, HookSummary, newest_groups, readable_recurrence
from scheduler.operations.reports.waiting import Waiting
from scheduler.store.leases import Lease
from scheduler.web.dashboard.page_context import PageContext

_HOOKS = 200


class Row(NamedTuple):
    hook: HookSummary
    schedule: Recurrence | None
    event: Any  # the event that "Run now" means, unless that is ambiguous
    holders: list[Lease]


def overview(ctx: PageContext) -> Response:
    services, skip = ctx.services, ctx.number("skip") or 0
    health, summary = inspect(ctx.store, services.registry, services.settings, brief=True)
    with ctx.session() as session:
        waiting, paused_keys = Waiting(ctx.store, session), ctx.browsing.count_paused_keys(session)
        declared = {event.hook: event for event in ctx.browsing.declared_events(session)}
        shown = list(summary.hooks.values())[skip : skip + _HOOKS]
        ids = [hook.next_event.id for hook in shown if hook.next_event and hook.pending == 1]
        only = {event.id: event for event in ctx.browsing.these_events(session, ids)}
        progress = ctx.browsing.progress(session, [run.id for hook in shown for run in hook.open_runs])
        groups = newest_groups(ctx.store, session)
    rows = []
    for hook in shown:
        known, first = services.registry.hooks.get(hook.name), hook.next_event
        if hook.name in declared:
            event, schedule = declared[hook.name], readable_recurrence(declared[hook.name].recurrence)
        elif first is not None:
            event, schedule = only.get(first.id), first.recurrence
        else:
            event, schedule = None, known.schedule if known else None
        rows.append(Row(hook, schedule, event, [lease for lease in summary.leases if lease.name == hook.lock_name]))
    given_up = summary.given_up.values()
    return ctx.render(
        "overview.html",
        findings=health.findings,
        given_up=Count(sum(each.number for each in given_up), any(each.more for each in given_up)),
        checked_briefly=summary.checked_briefly,
        rows=rows,
        groups=groups,
        progress=progress,
        waiting=waiting,
        paused_keys=paused_keys,
        hooks=len(summary.hooks),
        skip=skip,
        page=_HOOKS,
        late_after=services.settings.late_after,
    )
