"""The first page: what is wrong, then where each hook stands."""

from typing import Any, NamedTuple

from werkzeug.wrappers import Response

from scheduler.domain.recurrence import Recurrence
from scheduler.operations.health import inspect
from scheduler.operations.reports.browsing import Browsing
from scheduler.operations.reports.groups import newest_groups
from scheduler.operations.reports.overview import Count, HookSummary, readable_recurrence
from scheduler.operations.reports.waiting import Waiting
from scheduler.store.leases import Lease
from scheduler.store.runs import load_progress
from scheduler.web.dashboard.page_context import PageContext

_HOOKS = 200


class Row(NamedTuple):
    hook: HookSummary
    schedule: Recurrence | None
    event: Any  # the event that "Run now" means, unless that is ambiguous
    holders: list[Lease]


def overview(ctx: PageContext) -> Response:
    services, skip = ctx.services, ctx.number("skip") or 0
    health, summary = inspect(services.store, services.registry, services.settings, brief=True)
    with services.store.session() as session:
        ctx.read_time(session)
        waiting, paused_keys = Waiting(services.store, session), Browsing(services.store).count_paused_keys(session)
        declared = {event.hook: event for event in Browsing(services.store).declared_events(session)}
        shown = list(summary.hooks.values())[skip : skip + _HOOKS]
        ids = [hook.next_event.id for hook in shown if hook.next_event and hook.pending == 1]
        only = {event.id: event for event in Browsing(services.store).these_events(session, ids)}
        progress = services.store.run_details.progress(session, [run.id for hook in shown for run in hook.open_runs])
        groups = newest_groups(services.store, session)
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
        rows=rows,
        groups=groups,
        progress={run_id: load_progress(stored) for run_id, stored in progress.items()},
        waiting=waiting,
        paused_keys=paused_keys,
        hooks=len(summary.hooks),
        skip=skip,
        page=_HOOKS,
        late_after=services.settings.late_after,
    )
