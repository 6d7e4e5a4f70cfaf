"""Spans, as the real SDK exports them."""

import asyncio
import json

import pytest
from opentelemetry import baggage, context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from scheduler import InvalidInput, Snooze, call, current_run
from scheduler.integrations.opentelemetry import instrument
from tests.cli.commands import write_app
from tests.integrations.sites import finish
from tests.support.waiting import wait_until


class Traces:
    def __init__(self):
        self.exporter, self.provider = InMemorySpanExporter(), TracerProvider()
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = self.provider.get_tracer("test").start_as_current_span

    def named(self, name):
        return [span for span in self.exporter.get_finished_spans() if span.name == name]


@pytest.fixture
def traces():
    return Traces()


@pytest.fixture
def cron(make_cron, sqlite_url, traces):
    cron = make_cron(sqlite_url, grace=30)
    for _ in range(2):
        instrument(cron, tracer_provider=traces.provider)
    return cron


def test_each_attempt_has_a_span_that_links_to_the_schedule(cron, traces):
    seen = []

    @cron.hook(retries=1, backoff=0)
    async def send(address):
        with traces.span("query"):
            seen.append(baggage.get_baggage("tenant"))
        if len(seen) == 1:
            raise KeyError("no such user")

    token = context.attach(baggage.set_baggage("tenant", "ada"))
    with traces.span("request") as request:
        event = cron.schedule(call(send, "private"), key="private")
    context.detach(token)
    with traces.span("another request"):
        cron.run_due()
        cron.run_due()

    (scheduled,), (first, second) = traces.named("schedule send"), traces.named("process send")
    shared = {
        "messaging.system": "hookcron",
        "messaging.destination.name": "send",
        "messaging.message.id": str(event.id),
    }
    assert (scheduled.kind, scheduled.parent) == (SpanKind.PRODUCER, request.get_span_context())
    assert scheduled.attributes == {
        **shared,
        "messaging.operation.name": "schedule",
        "messaging.operation.type": "send",
    }
    assert second.attributes == {
        **shared,
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "hookcron.run.id": cron.runs()[0].id,
        "hookcron.attempt": 2,
    }
    for span, query in zip((first, second), traces.named("query"), strict=True):
        assert (span.kind, span.parent, query.parent) == (SpanKind.CONSUMER, None, span.context)
        assert [link.context.span_id for link in span.links] == [scheduled.context.span_id]
        assert "private" not in span.to_json()
    assert (first.status.status_code, first.attributes["error.type"]) == (StatusCode.ERROR, "KeyError")
    assert [each.name for each in first.events] == ["exception"]
    assert (second.status.status_code, seen) == (StatusCode.UNSET, ["ada", "ada"])


def test_every_way_to_schedule_has_one_span(cron, traces):
    cron.hook("job")(lambda: None)
    asyncio.run(cron.aschedule("job"))
    cron.schedule_many(hook="job", events=[{}, {}])
    cron.schedule("job", every="daily")
    with pytest.raises(InvalidInput):
        cron.schedule("job", delay="soon")
    cron.run_due()
    awaited, many, _, refused = traces.named("schedule job")
    assert (many.attributes["messaging.batch.message_count"], refused.status.status_code) == (2, StatusCode.ERROR)
    links = [[link.context.span_id for link in span.links] for span in traces.named("process job")]
    assert links == [[awaited.context.span_id], [many.context.span_id], [many.context.span_id], []]


def test_a_timeout_is_an_error_and_a_snooze_is_none(cron, traces):
    @cron.hook(timeout=0.1)
    async def hangs():
        await asyncio.Event().wait()

    @cron.hook
    def snoozes():
        raise Snooze("1h")

    @cron.hook(timeout=0.1)
    def returns_late():
        wait_until(lambda: current_run().cancelled)

    for hook in (hangs, snoozes, returns_late):
        cron.schedule(hook)
    cron.run_due()
    statuses = [traces.named(f"process {name}")[0].status.status_code for name in ("hangs", "snoozes", "returns_late")]
    assert statuses == [StatusCode.ERROR, StatusCode.UNSET, StatusCode.ERROR]


def test_arguments_are_sent_when_asked(make_cron, sqlite_url, traces):
    cron = make_cron(sqlite_url)
    instrument(cron, arguments=True, tracer_provider=traces.provider)
    cron.hook("job")(lambda number, locale: None)
    cron.schedule("job", [1], {"locale": "de"})
    cron.run_due()
    attributes = traces.named("process job")[0].attributes
    assert (attributes["hookcron.args"], attributes["hookcron.kwargs"]) == ("[1]", '{"locale": "de"}')


def test_an_isolated_run_exports_its_span_before_it_exits(cron, traces, sqlite_url, spawn, tmp_path):
    source = """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export
        from scheduler.integrations.opentelemetry import instrument
        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(export.BatchSpanProcessor(export.ConsoleSpanExporter(out=open("spans", "a"))))
        instrument(cron)

        @cron.hook(isolate=True)
        def job(): ...
    """
    write_app(tmp_path, sqlite_url, source)
    cron.schedule("job")
    finish(spawn(["hookcron", "tick"]))
    span = json.loads((tmp_path / "spans").read_text())
    assert int(span["links"][0]["context"]["span_id"], 16) == traces.named("schedule job")[0].context.span_id
