"""The first page: what is wrong, then where each hook stands."""

from typing import NamedTuple

from werkzeug.wrappers import Response

from scheduler.health import inspect
from scheduler.recurrence import Recurrence
from scheduler.store.leases import Lease
from scheduler.store.reports.browsing import Browsing
from scheduler.store.reports.overview import HookSummary, readable_recurrence
from scheduler.store.reports.waiting import Waiting
from scheduler.web.dashboard.page_context import PageContext

_HOOKS = 200


class Row(NamedTuple):
    hook: HookSummary
    schedule: Recurrence | None
    event_id: int | None  # the event that "Run now" means, unless that is ambiguous
    holders: list[Lease]


def overview(ctx: PageContext) -> Response:
    services, skip = ctx.services, ctx.number("skip") or 0
    health, summary = inspect(services.store, services.registry, services.settings)
    with services.store.session() as session:
        ctx.read_time(session)
        waiting = Waiting(services.store, session)
        declared = {event.hook: event for event in Browsing(services.store).declared_events(session)}
    rows = []
    for hook in list(summary.hooks.values())[skip : skip + _HOOKS]:
        known, first = services.registry.hooks.get(hook.name), hook.next_event
        if hook.name in declared:
            event_id, schedule = declared[hook.name].id, readable_recurrence(declared[hook.name].recurrence)
        elif first is not None:
            event_id, schedule = first.id if hook.pending == 1 else None, first.recurrence
        else:
            event_id, schedule = None, known.schedule if known else None
        rows.append(Row(hook, schedule, event_id, [lease for lease in summary.leases if lease.name == hook.lock_name]))
    return ctx.render(
        "overview.html",
        findings=health.findings,
        rows=rows,
        waiting=waiting,
        hooks=len(summary.hooks),
        skip=skip,
        page=_HOOKS,
        late_after=services.settings.late_after,
    )
