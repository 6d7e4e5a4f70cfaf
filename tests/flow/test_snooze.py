import pytest
from werkzeug.test import Client

from scheduler import Snooze, current_run
from scheduler.app import services_of
from scheduler.web import create_app
from scheduler.wp import WPCron
from tests.cli.commands import hookcron, listed
from tests.support.health import execute, found
from tests.support.waiting import wait_until
from tests.web.dashboard.visitor import Visitor


def snooze(*args):
    raise Snooze("30s")


async def snooze_async(*args):
    snooze()


@pytest.mark.parametrize("callback", [snooze, snooze_async])
def test_the_same_attempt_is_due_again_later(timed, clock, callback):
    timed.hook("sync")(callback)
    timed.schedule("sync", [1], key="a", priority=3, lock_name="customer:1")
    for _ in range(3):
        summary = timed.run_due()
        assert (summary.snoozed, summary.ran, summary.failed) == (1, 1, 0)
        (event,) = timed.events()
        assert (event.args, event.key, event.attempt, event.priority, event.lock_name) == ([1], "a", 1, 3, "customer:1")
        assert event.due_at.timestamp() == clock() + 30
        assert timed.run_due().ran == 0
        clock.advance(30)
    assert [run.status for run in timed.runs(status="snoozed")] == ["snoozed"] * 3


def test_it_costs_no_retry_and_skips_the_later_callbacks(local, clock):
    outcomes, later = [ValueError(), Snooze(1), Snooze(0), ValueError()], []

    @local.hook("sync", retries=1, backoff=[1])
    def sync():
        raise outcomes.pop(0)

    local.hook("sync", priority=20)(lambda: later.append(current_run().attempt))
    local.schedule("sync")
    for _ in range(5):
        local.run_due()
        clock.advance(1)
    assert [(run.status, run.attempt) for run in local.runs()] == [
        ("failed", 2),
        ("snoozed", 2),
        ("snoozed", 2),
        ("failed", 1),
    ]
    assert (later, local.events()) == ([], [])


def test_a_schedule_goes_on_beside_its_snoozed_occurrence_and_wordpress_sees_only_that(local, clock):
    local.hook("sync")(snooze)
    wp = WPCron(local)
    wp.schedule_event(clock(), "hourly", "sync")
    local.run_due()
    assert [(event.due_at.timestamp() - clock(), bool(event.recurrence)) for event in local.events()] == [
        (30, False),
        (3600, True),
    ]
    assert (wp.next_scheduled("sync"), wp.get_schedule("sync")) == (clock() + 3600, "hourly")
    clock.advance(30)
    assert wp.get_ready_cron_jobs() == []


@pytest.mark.parametrize("which", [{}, {"key": "a"}, {"args": [1]}])
def test_cancelling_during_the_run_stops_it_from_coming_back(timed, holder, which):
    timed.hook("sync")(lambda number: (holder(), snooze()))
    timed.schedule("sync", [1], key="a")
    with holder.running(timed):
        timed.cancel("sync", **which)
    assert ([run.status for run in timed.runs()], timed.events()) == (["snoozed"], [])


def test_cancelling_another_event_does_not(local, holder):
    local.hook("sync")(lambda number: (holder(), snooze()))
    local.schedule("sync", [1], key="a")
    with holder.running(local):
        local.cancel("sync", key="b")
        local.cancel("sync", args=[2])
    assert len(local.events()) == 1


def test_an_export_keeps_it_beside_the_schedule_whose_key_it_shares(local, make_cron, make_database, clock):
    local.hook("sync")(snooze)
    local.schedule("sync", delay=0, every="1h", key="a")
    local.run_due()
    target = make_cron(make_database("sqlite"), clock=clock)
    for _ in range(2):
        hookcron(target, "import", "-", input=hookcron(local, "export").stdout)
        assert [(event.due_at, event.attempt) for event in target.events()] == [
            (event.due_at, 1) for event in local.events()
        ]


def test_it_is_no_failure_anywhere(local, clock, caplog):
    heard = []
    local.hook("sync")(snooze)
    for status in ("snoozed", "failed"):
        local.on(status)(lambda run: heard.append(run.status))
    local.schedule("sync", lock_name="customer:1", priority=3)
    for _ in range(3):
        assert hookcron(local, "tick").output == ""
        clock.advance(30)
    assert "; 1 snoozed" in hookcron(local, "event", "run", "sync").stdout
    wait_until(lambda: heard == ["snoozed"] * 4)
    assert (found(local), caplog.text) == ([], "")
    assert listed(local, "runs", "list", "--status=snoozed", "--limit=1", "--fields=priority,lock_name") == [
        {"priority": 3, "lock_name": "customer:1"}
    ]

    app = create_app(local, token="secret-of-some-length", authorize=lambda request: True)
    metrics = Client(app).get("/metrics", headers={"Authorization": "Bearer secret-of-some-length"}).text
    assert 'hookcron_runs_total{hook="sync",status="snoozed"} 4.0' in metrics
    assert 'hookcron_run_duration_seconds_count{hook="sync"} 4.0' in metrics
    visitor = Visitor(app)
    assert len(visitor.get("/runs", status="snoozed", q="customer:1").all("span", "snoozed")) == 4
    assert "The same attempt is queued again, due in 30 s" in (page := visitor.get("/runs/4").text)
    assert "Lock name customer:1" in page and "Priority 3" in page
    assert "4 snoozed" in visitor.get("/timeline").text
    assert "Attempt 1, after run 4" in visitor.get("/events").text


def test_a_crash_whose_retry_has_snoozed_needs_nobody(local, clock):
    local.hook("sync", retries=1)(snooze)
    local.schedule("sync")
    local.run_due()
    execute(local, services_of(local).store.tables.runs.update().values(status="crashed"))
    clock.advance(30)
    local.run_due()
    assert found(local) == [("crashed", "sync", "warning")]
