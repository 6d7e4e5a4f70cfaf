import subprocess
import sys
from zoneinfo import ZoneInfo

import pytest
from apscheduler.triggers.cron import CronTrigger

from scheduler.domain.recurrence import BUILT_IN_SCHEDULES, Crontab, Interval, load_recurrence, parse_recurrence
from scheduler.domain.times import HOUR
from scheduler.errors import InvalidInput


def parse(**given):
    return parse_recurrence(
        **dict.fromkeys(["every", "crontab", "trigger", "timezone"]) | given,
        default_timezone=ZoneInfo("Asia/Tokyo"),
        schedules={**BUILT_IN_SCHEDULES, "Often": 5, "often": 7},
    )


@pytest.mark.parametrize(
    ("given", "recurrence"),
    [
        ({}, None),
        ({"every": " Twice Daily "}, Interval(12 * HOUR, "twicedaily")),
        ({"every": "often"}, Interval(7, "often")),
        ({"every": "2h"}, Interval(2 * HOUR)),
        ({"every": 3600}, Interval(HOUR)),
        ({"crontab": "@daily"}, Crontab("@daily", "Asia/Tokyo")),
        ({"crontab": "@daily", "timezone": "UTC"}, Crontab("@daily", "UTC")),
    ],
)
def test_arguments_give_their_recurrence(given, recurrence):
    assert parse(**given) == recurrence


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"every": "monthly"}, "unknown schedule.*daily, hourly, often, twicedaily, weekly.*crontab="),
        ({"every": "OFTEN"}, "ambiguous"),
        ({"every": "1 month"}, "no fixed length"),
        ({"every": 0}, "zero"),
        ({"every": "1h", "crontab": "@daily"}, "every= and crontab="),
        ({"every": "1h", "timezone": "UTC"}, "only to crontab="),
        ({"trigger": CronTrigger(hour=1), "timezone": "UTC"}, "trigger's own"),
        ({"crontab": "@daily", "timezone": ""}, "unknown time zone"),
    ],
)
def test_bad_arguments_are_refused_with_their_cause(given, cause):
    with pytest.raises(InvalidInput, match=cause):
        parse(**given)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        "null",
        "{}",
        '{"kind":"os.system"}',
        '{"kind":"interval","micros":0}',
        '{"kind":"interval","micros":5,"name":[]}',
        '{"kind":"interval","micros":5,"jitter":1}',
        '{"kind":"crontab","expression":"* * * * *","timezone":"Mars"}',
        '{"kind":"cron-trigger"}',
        '{"kind":"date-trigger","run_date":"2024-01-01"}',
        '{"kind":"interval-trigger","micros":5,"start_date":"soon"}',
        '{"kind":"interval-trigger","micros":0,"start_date":"2024-01-01T00:00:00+00:00"}',
    ],
)
def test_a_corrupt_stored_recurrence_is_refused(text):
    with pytest.raises(InvalidInput, match="cannot be read"):
        load_recurrence(text)


def test_importing_loads_no_parser():
    code = "import sys, scheduler.domain.recurrence; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"apscheduler", "cronsim", "pytimeparse2"} & set(loaded)
