"""The buttons of a run."""

from typing import Any

from werkzeug.wrappers import Response

from scheduler.errors import InvalidInput
from scheduler.operations.reports.browsing import Browsing, version_of
from scheduler.operations.reports.occurrences import Occurrences
from scheduler.scheduling.manual_runs import ManualRuns
from scheduler.web.dashboard.page_context import PageContext
from scheduler.web.dashboard.starting import start
from scheduler.web.dashboard.wording import work


def retry(ctx: PageContext, run_id: int) -> Response:
    store, run, restart = ctx.services.store, _finished(ctx, run_id), "restart" in ctx.request.args
    with store.session() as session:
        ctx.read_time(session)
        occurrence = Occurrences(store, session).of([run])[run_id]
    if occurrence.latest.id != run_id:
        message = f"Run {run_id} has been retried already, as run {occurrence.latest.id}, so nothing was queued."
        return ctx.go_back(message, good=False)
    if (waiting := occurrence.waiting) is not None and not restart:
        message = f"A retry of run {run_id} is queued already, due {ctx.times.relative(waiting.due_at)}."
        offer = "Run it now", f"/events/{waiting.id}/run?version={version_of(waiting)}"
        return ctx.go_back(message, good=False, offer=offer)
    event = ctx.site.cron.retry(run_id, restart=restart)
    how = "goes on from the checkpoint of" if occurrence.has_checkpoint and not restart else "repeats"
    return start(ctx, run, f" It {how} run {run_id}.", key_paused=event.paused)


def dismiss(ctx: PageContext, run_id: int) -> Response:
    run = _finished(ctx, run_id)
    if not ManualRuns(ctx.services.store).dismiss([run_id]):
        return ctx.go_back(f"Run {run_id} is not a failure that is still open, so nothing was done.", good=False)
    return ctx.go_back(f"Dismissed run {run_id} of {work(run)}. It stays in the history.")


def cancel(ctx: PageContext, run_id: int) -> Response:
    if not ctx.services.following.cancel_run(run_id):
        return ctx.go_back(f"Run {run_id} has already ended.", good=False)
    return ctx.go_back(f"Run {run_id} was asked to stop. It will not be retried.")


def _finished(ctx: PageContext, run_id: int) -> Any:
    store = ctx.services.store
    run = store.read(lambda session: Browsing(store).run(session, run_id))
    if run is None or run.finished_at is None:
        raise InvalidInput(f"there is no run {run_id}" if run is None else f"run {run_id} has not ended")
    return run
