"""Error reports: one Sentry event for each run that fails, and on request check-ins for declared schedules."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

from scheduler import ConfigurationError, CurrentRun, Run, Scheduler, Snooze
from scheduler.app import services_of
from scheduler.domain.model import FAILURES
from scheduler.domain.recurrence import Recurrence
from scheduler.domain.recurrence.crontab import Crontab
from scheduler.domain.recurrence.interval import Interval
from scheduler.system.logs import logger

try:
    import sentry_sdk
    from sentry_sdk.crons import capture_checkin
    from sentry_sdk.scope import add_global_event_processor
except ImportError:
    raise ConfigurationError("error reports need Sentry's SDK: install hookcron[sentry]") from None

# A note on the exception. It is stored with the traceback, and so reaches the worker from an isolated run too.
_REPORTED = "hookcron passed this error to Sentry."
_CHECK_INS = {"running": "in_progress", "succeeded": "ok", "snoozed": "ok"}
_SLUG_LENGTH = 50
_instrumented: WeakSet[Scheduler] = WeakSet()


def instrument(cron: Scheduler, *, arguments: bool = False, check_ins: bool = False) -> None:
    """With ``arguments``, events hold the run's arguments and local variables. A second call changes nothing."""
    if cron in _instrumented:
        return
    _instrumented.add(cron)
    add_global_event_processor(partial(_drop_logged_failure, cron))

    @cron.around
    def hookcron_sentry(run: CurrentRun) -> Iterator[None]:
        with _scope_of(run, arguments):
            try:
                yield
            except BaseException as error:
                # A run that was told to stop may end as cancelled, or has been reported at its timeout.
                if not (isinstance(error, Snooze) or run.cancelled):
                    sentry_sdk.capture_exception(error)
                    error.add_note(_REPORTED)
                raise

    @cron.on(*FAILURES)
    def report_other_failure(run: Run) -> None:
        """A timeout, a crash or a command's failure, which no callback's exception tells of."""
        if _REPORTED not in (run.error or ""):
            with _scope_of(run, arguments) as scope:
                scope.set_extra("error", run.error)
                scope.fingerprint = ["hookcron", run.hook, run.status]
                message = f"A run of {run.hook} {run.status.replace('_', ' ')}"
                # Given no threads, the SDK adds this listener's stack, with the run among its variables.
                sentry_sdk.capture_event({"message": message, "level": "error", "threads": {"values": []}})

    if check_ins:
        cron.on("running", "succeeded", "snoozed", "cancelled", *FAILURES)(partial(_check_in, cron))


@contextmanager
def _scope_of(run: Run | CurrentRun, arguments: bool) -> Iterator[sentry_sdk.Scope]:
    """It starts empty, since a run and a listener inherit no context variables."""
    with sentry_sdk.isolation_scope() as scope:
        scope.set_transaction_name(run.hook, "task")
        scope.set_tags({"hook": run.hook, "run": str(run.id), "attempt": str(run.attempt)})
        if arguments:
            scope.set_context("arguments", {"args": run.args, "kwargs": run.kwargs})
        else:
            scope.add_event_processor(_drop_local_variables)
        yield scope


def _drop_local_variables(event: Any, hint: Any) -> Any:
    """A callback's arguments are among them."""
    for kind in ("exception", "threads"):
        for value in event.get(kind, {}).get("values", ()):
            for frame in (value.get("stacktrace") or {}).get("frames", ()):
                frame.pop("vars", None)
    return event


def _drop_logged_failure(cron: Scheduler, event: Any, hint: Any) -> Any:
    """Sentry's logging integration would make a second event of hookcron's own line about the run."""
    record = hint.get("log_record")
    is_ours = record is not None and record.name == logger.name
    return None if is_ours and getattr(record, "hook", None) in services_of(cron).registry.hooks else event


def _check_in(cron: Scheduler, run: Run) -> None:
    hook = services_of(cron).registry.hooks.get(run.hook)
    if hook is None or hook.schedule is None or run.args or run.kwargs or run.key is not None:
        return
    ended = run.status != "running" and run.finished_at
    capture_checkin(
        monitor_slug=_slug(run.hook),
        check_in_id=_digest(f"{run.hook} {run.id} {run.started_at.timestamp()}")[:32],
        status=_CHECK_INS.get(run.status, "error"),
        duration=(ended - run.started_at).total_seconds() if ended else None,
        monitor_config=_monitor(hook.schedule),
    )


def _monitor(schedule: Recurrence) -> Any:
    """None for a schedule that Sentry cannot express."""
    if isinstance(schedule, Crontab):
        return {"schedule": {"type": "crontab", "value": schedule.fields}, "timezone": schedule.timezone.key}
    if isinstance(schedule, Interval):
        return {"schedule": {"type": "interval", "value": -int(-schedule.seconds // 60), "unit": "minute"}}
    return None


def _slug(hook: str) -> str:
    """A name that had to change gets a digest, so that two hooks never share a monitor."""
    slug = re.sub(r"[^a-z0-9_-]+", "-", hook.lower())
    if slug == hook and len(slug) <= _SLUG_LENGTH:
        return slug
    return f"{slug[: _SLUG_LENGTH - 9].strip('-')}-{_digest(hook)[:8]}".lstrip("-")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
