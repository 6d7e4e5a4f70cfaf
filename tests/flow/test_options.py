"""Priorities, lock names, rates and waits as people give them, and where they are kept."""

import asyncio
import json
from datetime import timedelta
from enum import IntEnum

import pytest

from scheduler import InvalidInput, SchedulerError, Snooze
from scheduler.domain.policies import parse_rate
from tests.cli.commands import hookcron, listed


def flow(cron):
    return [(event.priority, event.lock_name) for event in cron.events()]


@pytest.mark.parametrize(
    ("text", "starts", "seconds"),
    [
        ("10/s", 10, 1),
        ("100/m", 100, 60),
        ("5000/2h", 5000, 7200),
        (" 5,000 per Hour\n", 5000, 3600),
        ("1 000 / 15 min", 1000, 900),
        ("2 a day", 2, 86400),
        ("1 every 1.5s", 1, 1.5),
        ("1000000/week", 1_000_000, 604_800),
    ],
)
def test_a_rate_is_read_as_people_type_it(text, starts, seconds):
    assert parse_rate(text) == (starts, seconds * 1_000_000)


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ({"rate": 10}, "as in '10/s'"),
        ({"rate": "10"}, "as in '10/s'"),
        ({"rate": "0.5/s"}, "whole number"),
        ({"rate": "1,5/s"}, "whole number"),
        ({"rate": "-1/s"}, "whole number"),
        ({"rate": "10/fortnight"}, "is not a rate"),
        ({"rate": "9" * 10**6 + "/s"}, "is not a rate"),
        ({"rate": "0/s"}, "pause it"),
        ({"rate": "1000001/d"}, "more than 1,000,000"),
        ({"rate": "10/0s"}, "no usable span"),
        ({"rate": "10/month"}, "no usable span"),
        ({"queue": ""}, "queue is empty"),
        ({"queue": ["a"]}, "queue must be text"),
        ({"backoff": []}, "lists 0 waits"),
        ({"backoff": ["1s", "soon"]}, r"backoff\[1\]='soon'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_policy_is_refused_with_its_cause(local, policy, cause):
    with pytest.raises(InvalidInput, match=cause):
        local.hook("sync", **policy)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"priority": 1001}, "from -1000 to 1000"),
        ({"priority": -1001}, "from -1000 to 1000"),
        ({"priority": "high"}, "whole number"),
        ({"priority": True}, "whole number"),
        ({"priority": 1.5}, "whole number"),
        ({"lock_name": ""}, "lock_name is empty"),
        ({"lock_name": 42}, "lock_name must be text"),
        ({"lock_name": "x" * 192}, "the limit is 191"),
    ],
)
def test_a_bad_priority_or_lock_name_stores_nothing(local, option, cause):
    with pytest.raises(InvalidInput, match=cause):
        local.schedule("sync", **option)
    with pytest.raises(InvalidInput, match=rf"events\[1\].*{cause}"):
        local.schedule_many("sync", [{}, option])
    assert local.events() == []


def test_a_snooze_checks_its_duration_and_is_no_error_of_the_scheduler():
    assert [Snooze(each).duration for each in ("1m30s", 0)] == [timedelta(seconds=90), timedelta(0)]
    assert not isinstance(Snooze(1), SchedulerError)
    with pytest.raises(InvalidInput, match="negative"):
        Snooze(-1)


def test_every_way_to_schedule_keeps_them_and_a_replacement_changes_them(timed):
    urgent = IntEnum("Urgency", {"HIGH": -1000}).HIGH
    event = timed.schedule("sync", key="a", priority=urgent, lock_name="Größe 🙂")
    timed.schedule_many("sync", [{"key": "b", "priority": 1000, "lock_name": "b "}, {}])
    asyncio.run(timed.aschedule("sync", priority=0, lock_name="c"))
    assert timed.events()[0] == event == timed.schedule("sync", key="a", priority=5)
    assert flow(timed) == [(-1000, "Größe 🙂"), (1000, "b "), (10, None), (0, "c")]
    timed.schedule("sync", key="a", if_exists="replace")
    timed.schedule_many("sync", [{"key": "b", "priority": 1, "lock_name": "d"}], if_exists="replace")
    assert flow(timed) == [(10, None), (1, "d"), (10, None), (0, "c")]


def test_the_command_line_schedules_and_lists_them(local):
    hookcron(local, "event", "schedule", "sync", "--priority", "-5", "--lock-name", "customer:1")
    assert "from -1000 to 1000" in hookcron(local, "event", "schedule", "sync", "--priority=2000", status=2).output
    assert listed(local, "event", "list", "--fields=priority,lock_name") == [
        {"priority": -5, "lock_name": "customer:1"}
    ]


def test_an_export_keeps_them(local, make_cron, make_database):
    local.schedule("sync", [1], priority=0, lock_name="a")
    local.schedule("sync", [2])
    text = hookcron(local, "export").stdout
    target = make_cron(make_database("sqlite"))
    for _ in range(2):
        hookcron(target, "import", "-", input=text)
        assert target.events() == local.events()


@pytest.mark.parametrize("field", [{"priority": "1"}, {"priority": 1001}, {"lock_name": ""}])
def test_an_import_with_a_bad_one_stores_nothing(local, field):
    good = {"hook": "sync", "due_at": 1}
    text = json.dumps({"format": "hookcron", "version": 2, "events": [good, {**good, **field}]})
    assert f"entry 2 (hook 'sync'): {min(field)}" in hookcron(local, "import", "-", input=text, status=2).output
    assert local.events() == []
