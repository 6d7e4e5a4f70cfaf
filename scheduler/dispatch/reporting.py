"""Tells the log, the listeners and the pass how a run is doing."""

import logging

from scheduler.dispatch.lane import ActiveRun
from scheduler.dispatch.passes import Outcome
from scheduler.domain.times import SECOND
from scheduler.execution.notifications import Listeners
from scheduler.system.logs import logger


def report_start(run: ActiveRun, listeners: Listeners) -> None:
    if logger.isEnabledFor(logging.INFO):
        start = run.claim.start
        _log(run, logging.INFO, "started", ", %.3f s late", max(0, start.started_at - start.due_at) / SECOND)
    listeners.notify("running", run.id, run.hook.name)


def report_end(run: ActiveRun) -> None:
    status = run.ending.status
    if status == "expired":
        extra = {"run_id": run.id, "hook": run.hook.name}
        logger.warning("run %d of %r expired. %s", run.id, run.hook.name, run.expiry, extra=extra)
    elif status == "cancelled":
        _log(run, logging.WARNING, "was cancelled", " after %.3f s", run.seconds)
    elif status == "failed" and run.ending.exit_code and run.hook.command and not run.hook.command.logs_exit_status:
        _log(run, logging.INFO, status, " after %.3f s", run.seconds)
    elif status not in ("succeeded", "snoozed"):
        _log(run, logging.ERROR, status, " after %.3f s", run.seconds)
    elif logger.isEnabledFor(logging.INFO):
        _log(run, logging.INFO, status, " after %.3f s", run.seconds)


def report_finish(run: ActiveRun, lost: Exception | None, listeners: Listeners) -> None:
    """Once its end is recorded, or has been ``lost`` for this reason."""
    current_pass, status = run.current_pass, run.ending.status
    try:
        if lost is None:
            if not run.stuck:
                current_pass.counts[status] += 1
            if not run.ending.announced:
                listeners.notify(status, run.id, run.hook.name)
        else:
            current_pass.note_failure(f"run {run.id} of {run.hook.name!r} {status}, but counts as crashed", lost)
            current_pass.crashed.add(run.id)
            status = "crashed"
        if current_pass.on_outcome is not None:
            current_pass.on_outcome(Outcome(run.id, run.hook.name, status, run.seconds))
    except Exception as error:  # Other events are claimed by now, and must run.
        current_pass.note_failure(f"run {run.id} could not be reported", error)


def _log(run: ActiveRun, level: int, what: str, when: str, seconds: float) -> None:
    start, extra = run.claim.start, {"run_id": run.id, "hook": run.hook.name}
    values = run.id, start.hook, what, start.host, start.pid, seconds
    logger.log(level, "run %d of %r %s on %s (pid %d)" + when, *values, exc_info=run.ending.exception, extra=extra)
