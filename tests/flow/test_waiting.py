"""Health, lists and pages know what a due event waits for."""

from scheduler.web import create_app
from tests.cli.commands import listed
from tests.support.health import found
from tests.web.dashboard.visitor import HOSTILE, Visitor


def late(cron):
    return [hook for kind, hook, _ in found(cron) if kind == "late"]


def test_waiting_for_the_rate_is_not_late_but_an_unused_rate_is(timed, clock):
    timed.hook("sync", rate="1/h")(lambda number: None)
    timed.schedule_many("sync", [{"args": [n]} for n in range(2)])
    timed.run_due()
    for step, expected in [(3000, []), (800, []), (200, ["sync"])]:
        clock.advance(step)
        assert late(timed) == expected


def test_waiting_for_a_name_is_not_late_but_a_free_event_behind_a_long_line_is(timed, clock):
    timed.hook("sync")(print)
    with timed.lock("customer:1"):
        timed.schedule_many("sync", [{"args": [n], "lock_name": "customer:1"} for n in range(1100)])
        timed.run_due()
        clock.advance(600)
        assert late(timed) == []
        timed.schedule("sync", ["free"], lock_name="customer:2")
        clock.advance(600)
        assert late(timed) == ["sync"]
        assert "10 minutes late" in timed.health().findings[0].message


def test_a_line_is_not_late_between_two_of_its_runs(local, clock, holder):
    local.hook("hold")(holder)
    local.hook("sync")(print)
    local.schedule("hold", lock_name="customer:1")
    with holder.running(local, hooks="hold"):
        local.schedule("sync", lock_name="customer:1")
        clock.advance(600)
        assert late(local) == []
    assert late(local) == []
    clock.advance(301)
    assert late(local) == ["sync"]


def test_the_list_and_the_pages_say_what_a_due_event_waits_for(timed, clock, holder):
    timed.hook("busy")(holder)
    timed.hook("limited", rate="1/h")(print)
    for hook in ("named", "paused", "free"):
        timed.hook(hook)(print)
    timed.pause("paused")
    timed.schedule("limited")
    timed.run_due()
    timed.schedule("busy", lock_name=HOSTILE)
    with holder.running(timed, hooks="busy"):
        for hook, name in [
            ("named", HOSTILE),
            ("named", "busy"),
            ("limited", None),
            ("busy", None),
            ("paused", None),
            ("free", "x"),
        ]:
            timed.schedule(hook, lock_name=name)
        timed.schedule("limited", delay="1m")
        assert listed(timed, "event", "list", "--field=waits_for") == [
            "lock_name",
            "lock_name",
            "rate",
            "slot",
            "resume",
            None,
            None,
        ]
        clock.advance(600)
        visitor = Visitor(create_app(timed, authorize=lambda request: True))
        for page, overdue in [(visitor.get("/"), 1), (visitor.get("/events"), 2)]:
            for words in (f"the lock name {HOSTILE}", "the hook's rate", "a free slot"):
                assert f"Waits for {words}" in page.text
            assert len(page.all("td", "overdue")) == overdue
