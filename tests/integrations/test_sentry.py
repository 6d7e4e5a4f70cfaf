"""Events, as the real SDK hands them to its transport. The SDK patches its whole process, so each test starts one."""

import json
import textwrap

import pytest

from tests.cli.commands import write_app
from tests.integrations.sites import finish

SET_UP = """
import asyncio, logging, os, threading, time
import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration
from scheduler import Snooze, current_run
from scheduler.integrations.sentry import instrument

class ToFile(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        for item in envelope:
            if item.type in ("event", "check_in"):
                with open("events", "ab", buffering=0) as file:
                    file.write(item.get_bytes() + b"\\n")

sentry_sdk.init(
    "http://key@127.0.0.1/1",
    transport=ToFile,
    auto_enabling_integrations=False,
    integrations=[LoggingIntegration(event_level=logging.ERROR)],
)
"""
IN_A_REQUEST = """
import sentry_sdk
from jobs import cron
sentry_sdk.set_user({"email": "visitor"})
sentry_sdk.get_current_scope().set_tag("url", "visitor")
sentry_sdk.add_breadcrumb(message="visitor")
cron.run_due()
cron.run_due()
"""


@pytest.fixture
def cron(make_cron, sqlite_url):
    return make_cron(sqlite_url)


@pytest.fixture
def events_of(sqlite_url, spawn, tmp_path):
    def run(source):
        write_app(tmp_path, sqlite_url, SET_UP + textwrap.dedent(source), grace=30)
        (tmp_path / "request.py").write_text(IN_A_REQUEST)
        finish(spawn(["python", "request.py"]))
        return [json.loads(line) for line in (tmp_path / "events").read_text().splitlines()]

    return run


def test_each_failure_is_one_event_with_nothing_of_the_request_or_the_arguments(cron, events_of):
    source = """
        instrument(cron)
        instrument(cron)

        @cron.hook(retries=1, backoff=0)
        def plain(value):
            sentry_sdk.set_tag(f"attempt{current_run().attempt}", "own")
            raise KeyError
        @cron.hook
        async def awaited(value): raise KeyError
        @cron.hook(isolate=True)
        def isolated(value): raise KeyError
        @cron.hook(isolate=True)
        def dies(value): os._exit(3)
        @cron.hook(timeout=0.2)
        async def hangs(value): await asyncio.Event().wait()
        @cron.hook(timeout=0.2)
        def raises_late(value):
            while not current_run().cancelled: time.sleep(0.01)
            raise KeyError
        cron.command("program", ["false"])
        @cron.hook
        def snoozes(value): raise Snooze("1h")
        @cron.hook
        def cancelled(value):
            cron.cancel_run(current_run().id)
            raise KeyError
    """
    with_frames, without = ["awaited", "isolated", "plain"], ["dies", "hangs", "program", "raises_late"]
    for hook in [*with_frames, *without, "snoozes", "cancelled"]:
        cron.schedule(hook, ["confidential"])
    events = events_of(source)
    failed = [run for run in cron.runs() if run.status in ("failed", "timed_out")]
    assert sorted(run.hook for run in failed) == sorted([*with_frames, *without, "plain"])
    tags = [(event["tags"]["hook"], event["tags"]["run"], event["tags"]["attempt"]) for event in events]
    assert sorted(tags) == sorted((run.hook, str(run.id), str(run.attempt)) for run in failed)
    for event in events:
        hook = event["tags"]["hook"]
        assert "visitor" not in json.dumps(event)
        assert "confidential" not in json.dumps(event)
        if hook in with_frames:
            assert event["exception"]["values"][-1]["stacktrace"]["frames"][-1]["function"] == hook
        else:
            assert hook in event["message"]
            assert event["extra"]["error"]
    retried = [
        sorted(event["tags"].keys() - {"hook", "run", "attempt"})
        for event in events
        if event["tags"]["hook"] == "plain"
    ]
    assert retried == [["attempt1"], ["attempt2"]]


def test_an_error_in_one_of_our_threads_has_nothing_of_the_request_that_started_it(cron, events_of):
    source = """
        cron.hook("job", every="daily")(lambda: None)
        cron.on("succeeded")(lambda run: 1 / 0)
    """
    (event,) = events_of(source)
    assert "visitor" not in json.dumps(event)


def test_a_crash_is_reported_by_the_process_that_finds_it_with_arguments_if_asked(cron, events_of, spawn, sqlite_url):
    cron.schedule("job", [42])
    dying = f"""
        import os, scheduler
        cron = scheduler.Scheduler({sqlite_url!r})
        cron.hook("job")(lambda number: os._exit(0))
        cron.run_due()
    """
    finish(spawn(textwrap.dedent(dying)))
    source = """
        instrument(cron, arguments=True)
        cron.hook("job")(lambda number: None)
        while not cron.runs(status="crashed"):
            cron.run_due()
            time.sleep(0.05)
    """
    (event,) = events_of(source)
    assert (event["message"], event["contexts"]["arguments"]["args"]) == ("A run of job crashed", [42])


def test_declared_schedules_check_in_on_request(cron, events_of):
    source = """
        instrument(cron, check_ins=True)
        cron.hook("hourly", every="hourly")(lambda *args: None)
        cron.command("Nightly backup", ["false"], crontab="@daily", timezone="Europe/Paris")
        cron.hook("undeclared")(lambda: None)
    """
    cron.schedule("hourly", ["not the schedule's"])
    cron.schedule("Nightly backup")
    cron.schedule("undeclared")
    check_ins = sorted(
        (each for each in events_of(source) if "monitor_slug" in each), key=lambda each: each["monitor_slug"]
    )
    assert [each["status"] for each in check_ins] == ["in_progress", "ok", "in_progress", "error"]
    assert [check_ins[0]["check_in_id"], check_ins[2]["check_in_id"]] == [
        each["check_in_id"] for each in check_ins[1::2]
    ]
    assert "visitor" not in json.dumps(check_ins)
    assert "vars" not in json.dumps(check_ins)
    hourly, nightly = check_ins[1::2]
    assert hourly["monitor_slug"] == "hourly"
    assert hourly["monitor_config"] == {"schedule": {"type": "interval", "value": 60, "unit": "minute"}}
    assert nightly["monitor_slug"].startswith("nightly-backup-")
    assert nightly["monitor_config"] == {
        "schedule": {"type": "crontab", "value": "0 0 * * *"},
        "timezone": "Europe/Paris",
    }


def test_a_thread_of_the_callbacks_works_though_both_wrap_its_start(cron, events_of):
    source = """
        instrument(cron)

        @cron.hook
        def job():
            thread = threading.Thread(target=sentry_sdk.capture_message, args=["from the thread"])
            thread.start()
            thread.join()
    """
    cron.schedule("job")
    assert [(event.get("message"), event["tags"]["hook"]) for event in events_of(source)] == [
        ("from the thread", "job")
    ]
