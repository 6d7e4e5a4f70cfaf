import time

import pytest

from tests.support.health import Gated, found


def test_late_events_are_named_until_a_trigger_comes(cron, clock):
    cron.hook("digest", every="1m")(print)
    cron.hook("yearly")(print)
    cron.schedule("yearly", delay="365 days")
    cron.run_due()
    clock.advance(299)
    assert found(cron) == []

    clock.advance(301)
    assert found(cron) == [("late", "digest", "error"), ("no_trigger", None, "warning")]
    assert not cron.health().ok
    assert "hookcron tick" in cron.health().findings[0].advice

    cron.run_due()
    assert found(cron) == []


def test_stopped_triggers_are_only_a_warning_while_nothing_is_late(local, clock):
    local.hook("digest", every="daily")(print)
    local.run_due()
    clock.advance(3600)
    assert found(local) == [("no_trigger", None, "warning")]
    assert local.health().ok


def test_a_paused_hook_is_no_alarm(local, clock):
    local.hook("digest", every="1m")(print)
    local.run_due()
    local.pause("digest")
    clock.advance(3600)
    local.run_due()
    assert found(local) == []
    local.resume("digest")
    assert found(local) == [("late", "digest", "error")]


def test_hooks_behind_a_healthy_run_are_no_alarm(cron, clock):
    job = Gated()
    cron.hook("import", lock_name="catalogue")(job)
    cron.hook("export", lock_name="catalogue")(print)
    cron.schedule("import")
    with job.running(cron):
        cron.schedule("import", [2])
        cron.schedule("export")
        clock.advance(3600)
        assert found(cron) == []
    # The backlog waits for the next trigger, which has its usual time to come.
    assert found(cron) == []
    clock.advance(301)
    assert {("late", "export", "error"), ("late", "import", "error")} <= set(found(cron))


def test_a_healthy_run_does_not_excuse_another_hook(local, clock):
    job = Gated()
    local.hook("import")(job)
    local.hook("export")(print)
    local.schedule("import")
    with job.running(local):
        local.schedule("export")
        clock.advance(3600)
        assert found(local) == [("late", "export", "error")]


def test_a_hook_kept_out_by_a_lock_for_long_names_the_holder(make_cron, sqlite_url, clock):
    cron = make_cron(sqlite_url, clock=clock, late_after=0.001)
    cron.hook("import")(print)
    cron.schedule("import")
    with cron.lock("import"):
        clock.advance(3600)
        cron.run_due()
        [finding] = cron.health().findings
    assert (finding.kind, finding.severity) == ("late", "warning")
    assert "cron.lock()" in finding.advice


def test_a_fresh_install_is_well_until_its_schedule_has_waited_too_long(local, clock):
    clock.set(time.time())
    assert found(local) == []
    local.hook("digest", every="daily")(print)
    assert found(local) == [("unscheduled", "digest", "warning")]
    clock.set(time.time() + 301)
    assert found(local) == [("unscheduled", "digest", "error")]
    local.run_due()
    assert found(local) == []


def test_triggers_on_older_code_are_noticed(local, make_cron, sqlite_url, clock):
    local.hook("old", every="daily")(print)
    newer = make_cron(sqlite_url, clock=clock)
    newer.hook("declared", every="daily")(print)
    newer.hook("one-off")(print)
    newer.schedule("one-off")
    clock.advance(600)
    local.run_due()
    assert found(newer) == [("late", "one-off", "error"), ("unscheduled", "declared", "warning")]
    assert all("restart" in finding.advice for finding in newer.health().findings)


def test_a_hook_is_unknown_only_if_no_process_knows_it(local, make_cron, sqlite_url, clock):
    other = make_cron(sqlite_url, clock=clock)
    other.hook("theirs")(print)
    local.hook("ours")(print)
    local.schedule("theirs", delay="1 day")
    local.schedule("typo")
    other.run_due()
    assert found(local) == [("unknown_hook", "typo", "warning")]

    clock.advance(600)
    local.run_due()
    assert found(local) == [("unknown_hook", "typo", "error"), ("unknown_hook", "theirs", "warning")]


@pytest.mark.parametrize("rate", ["10/m", "10/s", "10/d"], ids=["the rate", "the trigger", "a slow rate"])
def test_a_backlog_that_is_worked_on_too_slowly_is_named(cron, clock, rate):
    cron.hook("mail", rate=rate)(lambda number: None)
    cron.schedule_many("mail", [{"args": [number]} for number in range(50)])
    for seconds, expected in [(0, []), (1800, []), (1860, [("backlog", "mail", "warning")])]:
        clock.advance(seconds)
        cron.run_due()
        assert found(cron) == expected
    [finding] = cron.health().findings
    assert "the oldest for 1 hour 1 minute" in finding.message
    assert "no more than 10 in 1" in finding.advice


def test_a_short_late_after_raises_no_alarm_while_a_worker_runs(make_cron, sqlite_url, clock):
    cron = make_cron(sqlite_url, clock=clock, late_after="20s")
    cron.hook("digest", every="daily")(print)
    for _ in range(12):  # An idle worker makes a pass about every 10 s.
        cron.run_due()
        clock.advance(9.9)
        assert found(cron) == []
    clock.advance(60)
    assert found(cron) == [("no_trigger", None, "warning")]
