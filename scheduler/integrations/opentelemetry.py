"""Traces: a span for each ``schedule`` and one for each run, which links to it."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any
from weakref import WeakSet

from scheduler import Call, ConfigurationError, CurrentRun, Event, Scheduler, Snooze
from scheduler.app import services_of

try:
    from opentelemetry import context, propagate, trace
except ImportError:
    raise ConfigurationError("tracing needs OpenTelemetry: install hookcron[opentelemetry]") from None

# The schedule's trace context and baggage, as the propagators write them.
_headers: ContextVar[dict[str, str]] = ContextVar("hookcron_opentelemetry")
_instrumented: WeakSet[Scheduler] = WeakSet()


def instrument(
    cron: Scheduler, *, arguments: bool = False, tracer_provider: trace.TracerProvider | None = None
) -> None:
    """With ``arguments``, a run's span holds its arguments. A second call changes nothing."""
    if cron in _instrumented:
        return
    _instrumented.add(cron)
    tracer = trace.get_tracer("hookcron", tracer_provider=tracer_provider)
    cron.carry(_headers)
    for method in ("schedule", "schedule_many"):  # The async ones and Django's enqueue call these.
        setattr(cron, method, _traced(getattr(cron, method), cron, tracer))

    @cron.around
    def hookcron_opentelemetry(run: CurrentRun) -> Iterator[None]:
        attributes = _attributes("process", "process", run.hook)
        attributes |= {"messaging.message.id": str(run.event_id), "hookcron.run.id": run.id}
        attributes |= {"hookcron.attempt": run.attempt}
        if arguments:
            attributes |= {"hookcron.args": json.dumps(run.args), "hookcron.kwargs": json.dumps(run.kwargs)}
        origin = propagate.extract(_headers.get({}))
        scheduled = trace.get_current_span(origin).get_span_context()
        links = [trace.Link(scheduled)] if scheduled.is_valid else []
        # A run may come days later, so it starts a trace of its own, and keeps only the baggage.
        root = trace.set_span_in_context(trace.INVALID_SPAN, origin)
        span = tracer.start_span(f"process {run.hook}", root, trace.SpanKind.CONSUMER, attributes, links)
        with _current(span, root):
            yield
            if run.cancelled:
                _fail(span, "cancelled", "The run timed out, was cancelled or lost its guard.")


def _traced(schedule: Callable[..., Any], cron: Scheduler, tracer: trace.Tracer) -> Callable[..., Any]:
    @wraps(schedule)
    def traced(hook: Any, *args: Any, **options: Any) -> Any:
        name = services_of(cron).registry.name_of(hook.function if isinstance(hook, Call) else hook)
        attributes = _attributes("schedule", "send", name)
        span = tracer.start_span(f"schedule {name}", kind=trace.SpanKind.PRODUCER, attributes=attributes)
        with _current(span):
            headers: dict[str, str] = {}
            propagate.inject(headers)
            token = _headers.set(headers)
            try:
                stored = schedule(hook, *args, **options)
            finally:
                _headers.reset(token)
            if isinstance(stored, Event):
                span.set_attribute("messaging.message.id", str(stored.id))
            else:
                span.set_attribute("messaging.batch.message_count", stored)
            return stored

    return traced


def _attributes(operation: str, kind: str, hook: str) -> dict[str, Any]:
    return {
        "messaging.system": "hookcron",
        "messaging.operation.name": operation,
        "messaging.operation.type": kind,
        "messaging.destination.name": hook,
    }


@contextmanager
def _current(span: trace.Span, within: context.Context | None = None) -> Iterator[None]:
    """The library's own block takes a snooze for a failure, and a cancelled coroutine for none."""
    token = context.attach(trace.set_span_in_context(span, within))
    try:
        yield
    except Snooze:
        span.set_attribute("hookcron.snoozed", True)
        raise
    except BaseException as error:
        span.record_exception(error)
        _fail(span, type(error).__qualname__, str(error))
        raise
    finally:
        context.detach(token)
        span.end()


def _fail(span: trace.Span, kind: str, description: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(trace.StatusCode.ERROR, description)
