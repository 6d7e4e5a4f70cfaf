"""The command line knows what the rules of an event's life offer."""

import pytest

from scheduler import GiveUp
from tests.cli.commands import hookcron, listed
from tests.life.jobs import Job


@pytest.fixture
def cron(make_cron, sqlite_url, clock):
    return make_cron(sqlite_url, clock=clock)


@pytest.mark.parametrize("command", ["runs", "failures"])
@pytest.mark.parametrize(("options", "resumed_from"), [([], 600), (["--restart"], None)])
def test_a_retry_resumes_unless_it_restarts(cron, clock, command, options, resumed_from):
    cron.hook("newsletter", retries=5)(job := Job(GiveUp("no use"), checkpoint=600))
    cron.schedule("newsletter")
    cron.run_due()
    clock.advance(60)
    hookcron(cron, command, "retry", "1", *options)
    job.error = None
    cron.run_due()
    assert job.resumed_from == [None, resumed_from]
    same = {"occurrence_id": 1, "scheduled_for": "2025-06-15T15:06:40+00:00"}
    assert listed(cron, "runs", "list", "--fields=verdict,occurrence_id,scheduled_for") == [
        {"verdict": "succeeded", **same},
        {"verdict": "given_up", **same},
    ]


def test_a_run_that_cannot_be_retried_does_not_stop_the_others(cron):
    cron.hook("job")(Job())
    cron.schedule("job", key="k")
    cron.run_due()
    cron.retry(1)
    cron.run_due()
    cron.pause("job", key="k")
    result = hookcron(cron, "runs", "retry", "1", "2", status=2)
    assert "Run 2 of 'job' is due again" in result.stdout
    assert "latest run is 2" in result.stderr
    assert "the key 'k' is paused" in result.stderr


def test_one_key_is_paused_and_resumed(cron):
    cron.hook("report")(job := Job())
    cron.schedule_many("report", [{"args": [key], "key": key} for key in "ab"])
    assert hookcron(cron, "pause", "report", "--key=a").stderr == ""
    assert "no pending event with this key" in hookcron(cron, "pause", "report", "--key=typo").stderr
    hookcron(cron, "pause", "report", "--key=", status=2)
    hookcron(cron, "resume", "report", "--key=", status=2)
    assert listed(cron, "event", "list", "--fields=paused,waits_for") == [
        {"paused": True, "waits_for": "key"},
        {"paused": False, "waits_for": None},
    ]
    assert "2 paused keys" in hookcron(cron, "resume", "report").stderr
    assert "1 event not run here: paused" in hookcron(cron, "event", "run", "report", status=75).stderr
    assert "was not paused" in hookcron(cron, "resume", "report", "--key=b").stdout
    assert "Resumed the key 'a'" in hookcron(cron, "resume", "report", "--key=a").stdout
    cron.run_due()
    assert job.done == [("b",), ("a",)]


def test_a_schedule_that_waits_for_its_retry_says_so(cron, clock):
    cron.hook("sync", every="1m", retries=1, backoff=["1h"])(Job(OSError(), checkpoint=1))
    cron.run_due()
    clock.advance(60)
    assert listed(cron, "event", "list", "--field=waits_for") == ["attempt", None]


def test_a_debounce_has_a_limit(cron, clock):
    save, began = ["event", "schedule", "index", "+5m", "--max-delay=6m"], clock()
    assert "--if-exists=replace" in hookcron(cron, *save, "--key=k", status=2).stderr
    for _ in range(2):
        hookcron(cron, *save, "--key=k", "--if-exists=replace")
        clock.advance(240)
    assert [event.due_at.timestamp() for event in cron.events()] == [began + 360]


@pytest.mark.parametrize("name", ["digest", "newsletter"])
def test_either_name_of_a_renamed_hook_serves(cron, make_cron, sqlite_url, clock, name):
    old = make_cron(sqlite_url, clock=clock)
    cron.hook("newsletter", formerly="digest")(Job(OSError()))
    old.schedule("digest")
    hookcron(cron, "event", "delete", "--all", "--exclude", name)
    assert listed(cron, "event", "list", "--hook", name, "--field=hook") == ["newsletter"]
    hookcron(cron, "event", "run", name, status=1)
    for kind in ("runs", "failures"):
        assert listed(cron, kind, "list", "--hook", name, "--field=hook") == ["newsletter"]
    for verb in ("delete", "unschedule"):
        old.schedule("digest")
        assert hookcron(cron, "event", verb, name).stderr == ""
    assert cron.events() == []


def test_groups_show_their_progress(cron, clock):
    cron.hook("invoice")(lambda divisor: 1 / divisor)
    cron.schedule_many("invoice", [{"args": [1]}, {"args": [0]}, {"args": [1], "delay": 60}], then="summary")
    cron.schedule_many("other", [{}], then="summary")
    cron.run_due()
    counts = ("groups", "list", "--hook=invoice", "--fields=then,total,pending,succeeded,failed")
    assert listed(cron, *counts) == [{"then": "summary", "total": 3, "pending": 1, "succeeded": 1, "failed": 1}]
    clock.advance(60)
    cron.run_due()
    cron.run_due()
    assert listed(cron, *counts) == []
    assert [group["succeeded"] for group in listed(cron, *counts, "--all")] == [2]


def test_failures_are_listed_with_their_time_and_error(cron):
    cron.hook("sync")(Job(OSError("no route\nto host")))
    cron.schedule("sync", key="k")
    cron.run_due()
    assert listed(cron, "failures", "list") == [
        {
            "id": 1,
            "hook": "sync",
            "key": "k",
            "finished_at": "2025-06-15T15:06:40+00:00",
            "error": "OSError: no route to host",
        }
    ]
    cron.pause("sync")
    assert "resume: 1" in hookcron(cron, "failures", "retry", "--all").stderr


def test_dismissing_all_failures_clears_the_check_until_a_hook_fails_again(cron, clock):
    cron.hook("sync", every="1m")(Job(OSError()))
    cron.hook("mail")(Job(OSError()))
    for _ in range(3):
        cron.schedule("mail", key="k")
        cron.run_due()
        clock.advance(60)
    cron.run_due()
    assert hookcron(cron, "check", status=1).stdout.count("did not succeed") == 2
    assert hookcron(cron, "failures", "dismiss", "--all").stdout == "Dismissed 7 failures.\n"
    assert listed(cron, "failures", "list") == [] and cron.health().findings == ()
    hookcron(cron, "check")
    clock.advance(60)
    cron.run_due()
    assert hookcron(cron, "check", status=1).stdout.count("did not succeed") == 1
