import json
import sys
import threading
import time
from collections import Counter
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from subprocess import PIPE

import pytest

from scheduler import InvalidInput
from scheduler.wp import WPCron, WPEvent
from tests.support.waiting import wait_until

RECORDED = json.loads(Path(__file__).with_name("wp-cron.json").read_text())
NOW = 1_750_000_000
FOREVER = 253_402_300_799


@pytest.fixture
def cron(make_cron, sqlite_url, clock):
    return make_cron(sqlite_url, clock=clock)


@pytest.fixture
def wp(cron):
    return WPCron(cron)


@pytest.fixture
def wp_on_each_store(make_cron, store_url, clock):
    return WPCron(make_cron(store_url, clock=clock))


def exact(value):
    """Python holds 1 and True equal; JSON text does not."""
    return json.dumps(value, sort_keys=True, default=asdict)


def stored(cron):
    rows = [
        {
            "hook": event.hook,
            "args": event.args,
            "timestamp": int(event.due_at.timestamp()),
            "schedule": event.recurrence.name if event.recurrence else False,
            "interval": event.recurrence and event.recurrence.seconds,
        }
        for event in cron.events()
    ]
    return sorted(map(exact, rows))


def by_hook(events):
    events = json.loads(exact(events))
    return sorted(events, key=lambda event: event["hook"])


def replay(cron, clock, scenario):
    """Returns how many steps it compared."""
    wp, fired = WPCron(cron), []
    hooks = {step["hook"] for step in scenario["steps"] if "hook" in step}
    actions = {hook: lambda *args, hook=hook: fired.append({"hook": hook, "args": args}) for hook in hooks}
    for hook, action in actions.items():
        wp.add_action(hook, action)
    compared = 0
    for step in scenario["steps"]:
        quirks, where = set(step.get("quirks", ())), f"{scenario['name']}, step {compared}"
        if quirks - {"no_change_is_error", "same_second_order", "zero_means_next"}:
            break
        clock.set(step["now"])
        if step["op"] == "run_due":
            fired.clear()
            cron.run_due()
            result = fired
        else:
            names = ("timestamp", "recurrence", "hook", "args")
            if step["op"] == "get_scheduled_event":
                names = ("hook", "args", "timestamp")
            result = getattr(wp, step["op"])(*(step[name] for name in names if name in step))
        expected = False if isinstance(step["result"], dict) and "error" in step["result"] else step["result"]
        if isinstance(expected, list):
            result, expected = by_hook(result), by_hook(expected)
        assert exact(result) == exact(expected), where
        assert stored(cron) == sorted(map(exact, step["events"])), where
        compared += 1
    for hook, action in actions.items():
        wp.remove_action(hook, action)
        wp.unschedule_hook(hook)
    return compared


@pytest.mark.timeout(600)  # 64 scenarios in one test, to share a database
def test_what_wordpress_was_recorded_to_do(make_cron, store_url, clock):
    cron = make_cron(store_url, clock=clock)
    for name, seconds in RECORDED["custom_schedules"].items():
        cron.add_schedule(name, seconds)
    compared = [replay(cron, clock, scenario) for scenario in RECORDED["scenarios"]]
    assert len(compared) == 64
    assert sum(compared) > 500


RACER = """
import json, sys
from scheduler import Scheduler
from scheduler.wp import WPCron

wp, me, now = WPCron(Scheduler(sys.argv[1])), int(sys.argv[2]), 4_000_000_000
wp.get_ready_cron_jobs()
print("ready")
for line in sys.stdin:
    n = int(line)
    won = {
        "single": wp.schedule_single_event(now + 100 * me, f"single {n // 2}", [n]),
        "recurring": wp.schedule_event(now, "hourly", f"recurring {n // 2}", [n]),
    }
    print(json.dumps([n, won]))
"""


def test_racing_processes_leave_one_event(make_cron, store_url, spawn):
    """Every other round is a hook's first, when it has no row to lock yet."""
    rounds = range(16)
    racers = [spawn([sys.executable, "-c", RACER, store_url, me], stdin=PIPE) for me in range(4)]
    for racer in racers:
        racer.wait_for_output("ready", timeout=90)
    for n in rounds:
        for racer in racers:
            racer.stdin.write(b"%d\n" % n)
            racer.stdin.flush()
        for racer in racers:
            racer.wait_for_output(f"[{n}, ")
    answers = [json.loads(line) for racer in racers for line in racer.stdout_text().splitlines()[1:]]
    one_each = Counter((kind, n) for kind in ("single", "recurring") for n in rounds)
    assert Counter((event.hook.split()[0], *event.args) for event in make_cron(store_url).events()) == one_each
    assert Counter((kind, n) for n, won in answers for kind in won if won[kind]) == one_each


def test_no_event_overwrites_another(wp, cron):
    assert wp.schedule_single_event(NOW + 1000, "job") is True
    assert wp.schedule_event(NOW + 1000, "hourly", "job") is False
    assert wp.get_scheduled_event("job") == WPEvent("job", NOW + 1000, False, [], None)
    assert wp.schedule_event(NOW, "hourly", "twin") and wp.schedule_event(NOW + 3600, "hourly", "twin")
    wp.add_action("twin", lambda: None)
    cron.run_due()
    assert wp.clear_scheduled_hook("twin") == 2


def test_rescheduling_moves_the_event(wp_on_each_store):
    wp = wp_on_each_store
    assert wp.reschedule_event(NOW - 100, "hourly", "job") is False
    wp.schedule_event(NOW - 100, "hourly", "job")
    assert wp.reschedule_event(NOW - 100, "hourly", "job") is True
    assert wp.next_scheduled("job") == NOW + 3500
    assert wp.reschedule_event(NOW + 3500, "daily", "job") is True
    assert wp.get_scheduled_event("job") == WPEvent("job", NOW + 86400, "daily", [], 86400)

    wp.schedule_event(NOW + 5, "weekly", "job")
    assert wp.reschedule_event(NOW + 5, "daily", "job") is False  # its twin is there
    assert wp.get_schedule("job") == "weekly"
    assert wp.unschedule_hook("job") == 2


def test_actions_run_by_priority_with_all_arguments_until_removed(wp, cron):
    calls = []

    def late(*args):
        calls.append(("late", args, wp.doing_cron()))

    assert wp.add_action("job", late, 20) is True
    wp.add_action("job", late, 20)
    wp.add_action("job", lambda *args: calls.append(("early", args, wp.spawn_cron())))
    wp.schedule_event(NOW, "hourly", "job", [1, "b"])
    cron.run_due()
    assert calls == [("early", (1, "b"), False), ("late", (1, "b"), True)]
    assert wp.doing_cron() is False
    assert [wp.remove_action("job", late, priority) for priority in (10, 20, 20)] == [False, True, False]


def test_an_event_without_an_action_waits(wp, cron):
    wp.schedule_single_event(NOW, "job")
    assert cron.run_due().ran == 0
    assert wp.next_scheduled("job") == NOW


def test_spawn_cron_does_not_wait_for_the_run(wp, cron):
    release = threading.Event()
    wp.add_action("job", lambda: release.wait(60))
    wp.schedule_single_event(NOW, "job")
    assert wp.spawn_cron() is True
    wait_until(lambda: cron.runs(status="running"))
    release.set()
    wait_until(lambda: cron.runs(status="succeeded"))
    assert wp.spawn_cron() is False


def test_schedules(wp, cron, caplog):
    cron.add_schedule("five_minutes", "5m")
    schedules = wp.get_schedules()
    assert list(schedules) == ["hourly", "twicedaily", "daily", "weekly", "five_minutes"]
    assert schedules["hourly"] == {"interval": 3600, "display": "Once Hourly"}
    assert schedules["five_minutes"] == {"interval": 300, "display": "Every 5 minutes"}
    assert wp.schedule_event(NOW, "5m", "job") is False
    assert "five_minutes" in caplog.text


def test_it_sees_events_of_the_scheduler_which_has_no_duplicate_rule(wp, cron):
    cron.schedule("job", at=NOW + 0.5)
    cron.schedule("job", at=NOW + 0.7)
    cron.schedule("often", every="15m")
    cron.schedule("mornings", crontab="0 7 * * *")
    assert wp.get_scheduled_event("often") == WPEvent("often", NOW, "15 minutes", [], 900)
    assert "0 7 * * *" in wp.get_schedule("mornings")
    assert wp.schedule_single_event(NOW + 600, "job") is False
    assert wp.unschedule_event(wp.next_scheduled("job"), "job") is True
    assert cron.events("job") == []


def test_a_retry_is_not_the_next_occurrence_and_goes_with_its_event(wp, cron):
    cron.hook("job", retries=1)(lambda: 1 / 0)
    wp.schedule_event(NOW, "hourly", "job")
    cron.run_due()
    assert len(cron.events()) == 2
    assert wp.get_scheduled_event("job") == WPEvent("job", NOW + 3600, "hourly", [], 3600)
    assert wp.unschedule_event(NOW + 3600, "job") is True
    assert cron.events() == []


@pytest.mark.parametrize("timestamp", [NOW + 0.9, datetime.fromtimestamp(NOW, UTC)])
def test_times_are_whole_seconds(wp, timestamp):
    assert wp.schedule_single_event(timestamp, "job") is True
    assert wp.get_ready_cron_jobs() == [WPEvent("job", NOW, False, [], None)]


def test_the_last_second_can_be_scheduled(wp):
    assert wp.schedule_single_event(FOREVER, "job") is True
    assert wp.next_scheduled("job") == FOREVER


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda wp: wp.schedule_single_event("soon", "job", [1]), "is not a time"),
        (lambda wp: wp.schedule_single_event(time.time() * 1000, "job", [1]), "milliseconds"),
        (lambda wp: wp.schedule_single_event(NOW, "", [1]), "hook name is empty"),
        (lambda wp: wp.schedule_single_event(NOW, "job", {"id": 1}), "list or tuple"),
        (lambda wp: wp.schedule_event(NOW, "daily", "job", [1, 2]), "do not fit"),
        (lambda wp: wp.next_scheduled("job", [object()]), "JSON"),
        (lambda wp: wp.clear_scheduled_hook("job", None), "list or tuple"),
        (lambda wp: wp.add_action("job", "send_mail"), "callable"),
    ],
)
def test_bad_input_changes_nothing(wp, cron, call, message):
    wp.add_action("job", lambda order: None)
    kept = cron.schedule("job", [7])
    with pytest.raises(InvalidInput, match=message):
        call(wp)
    assert cron.events() == [kept]


def test_a_hooks_old_name_still_finds_its_events(cron, wp, clock):
    later = int(clock()) + 3600
    assert wp.schedule_single_event(later, "digest")
    cron.hook("newsletter", formerly="digest")(lambda: None)
    cron.run_due()
    assert (wp.next_scheduled("digest"), wp.schedule_single_event(later, "digest")) == (later, False)
