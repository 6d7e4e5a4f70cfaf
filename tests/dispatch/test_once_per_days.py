"""``once_per`` in whole days, across changes of the clocks."""

import time
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
import sqlalchemy as sa

NEW_YORK = "America/New_York"
SPRING, AUTUMN = "2025-03-07", "2025-10-31"  # Two days before New York's changes.


@pytest.fixture
def admitted(make_cron, sqlite_url, clock):
    """Of these moments, the ones at which a call is made."""

    def call_at(moments, zone=NEW_YORK, once_per="1 day"):
        calls = []
        report = make_cron(sqlite_url, clock=clock, timezone=zone).exclusive("report", once_per=once_per)(calls.append)
        for moment in moments:
            clock.set(moment.timestamp())
            report(moment)
        return calls

    return call_at


def series(first, zone, count, **step):
    start = datetime.fromisoformat(first).replace(tzinfo=ZoneInfo(zone))
    return [start + number * timedelta(**step) for number in range(count)]


@pytest.mark.parametrize(
    ("zone", "day"),
    [(NEW_YORK, SPRING), (NEW_YORK, AUTUMN), ("America/Santiago", "2025-09-05"), ("Australia/Lord_Howe", "2025-10-03")],
)
@pytest.mark.parametrize("at", ["00:00", "01:30", "02:15", "17:00", "23:59"])
def test_a_daily_call_runs_once_on_each_day(admitted, zone, day, at):
    days = series(f"{day} {at}", zone, 5, days=1)
    with_a_late_worker = [moment + timedelta(minutes=late) for moment in days for late in (0, 5)]
    assert admitted(with_a_late_worker, zone) == days


def test_a_call_that_cron_moves_out_of_the_skipped_hour_costs_no_day(admitted):
    days = series(f"{SPRING} 02:30", NEW_YORK, 5, days=1)
    days[2] = days[2].replace(hour=3, minute=0)
    assert admitted(days) == days


@pytest.mark.parametrize("day", [SPRING, AUTUMN])
def test_a_caller_that_keeps_to_utc_loses_no_day(admitted, day):
    days = series(f"{day} 22:00", "UTC", 5, days=1)
    assert admitted(days) == days


@pytest.mark.parametrize("first", [f"{SPRING} 05:00", f"{AUTUMN} 04:00"])
def test_an_hourly_caller_gets_one_turn_on_each_day(admitted, first):
    calls = admitted(series(first, "UTC", 4 * 24 + 2, hours=1))
    days = [call.astimezone(ZoneInfo(NEW_YORK)).toordinal() for call in calls]
    assert days == list(range(days[0], days[0] + 5))


@pytest.mark.posix
def test_with_no_time_zone_set_a_caller_on_the_hosts_clock_loses_no_day(admitted, request):
    days = series(f"{SPRING} 17:00", NEW_YORK, 5, days=1)
    request.addfinalizer(time.tzset)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "EST5EDT,M3.2.0,M11.1.0")
        time.tzset()
        assert admitted([day + timedelta(minutes=late) for day in days for late in (0, 5)], "UTC") == days


def test_a_week_is_seven_such_days(admitted):
    days = series(f"{SPRING} 17:00", NEW_YORK, 15, days=1)
    assert admitted(days, once_per="1 week") == days[::7]


def test_other_periods_are_elapsed_time(admitted):
    calls = series("2025-03-08 17:00", NEW_YORK, 2, hours=12)
    assert admitted(calls, once_per="12h") == calls[:1]


def test_the_stored_turn_is_the_start_of_the_last_call_as_release_1_expects(admitted, sqlite_url):
    days = series(f"{SPRING} 17:00", NEW_YORK, 3, days=1)
    admitted(days)
    with sa.create_engine(sqlite_url, poolclass=sa.NullPool).connect() as connection:
        stored = connection.exec_driver_sql("SELECT value FROM hookcron_marks WHERE kind = 'once_per'").scalar_one()
    assert stored == days[-1].timestamp() * 1_000_000
