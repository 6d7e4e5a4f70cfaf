"""The buttons of a run."""

from typing import Any

from werkzeug.wrappers import Response

from scheduler.errors import InvalidInput
from scheduler.operations.reports.attempts import Attempts
from scheduler.operations.reports.browsing import Browsing, version_of
from scheduler.scheduling.manual_runs import ManualRuns
from scheduler.web.dashboard.page_context import PageContext
from scheduler.web.dashboard.starting import REPEATED, start
from scheduler.web.dashboard.wording import work


def retry(ctx: PageContext, run_id: int) -> Response:
    store, manual, run = ctx.services.store, ManualRuns(ctx.services.store), _finished(ctx, run_id)
    with store.session() as session:
        ctx.read_time(session)
        queued = Attempts(store, session).queued([run_id]).get(run_id)
    if queued is not None:
        message = f"A retry of run {run_id} is queued already, due {ctx.times.relative(queued.due_at)}."
        offer = "Run it now", f"/events/{queued.id}/run?version={version_of(queued)}"
        return ctx.go_back(message, good=False, offer=offer)
    if run.resolution == "retried" and "again" not in ctx.request.args:
        return ctx.go_back(f"Run {run_id} has been retried already, so it is not queued a second time.", good=False)
    with manual.once("retry", run_id, ctx.form_shown_at()) as first:
        if not first:
            return ctx.go_back(REPEATED)
        ctx.site.cron.retry(run_id)
    return start(ctx, run, f" It repeats run {run_id}.")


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
