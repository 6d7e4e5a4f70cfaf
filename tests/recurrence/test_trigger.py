from datetime import date, datetime, timedelta, timezone

import pytest
from apscheduler.triggers.calendarinterval import CalendarIntervalTrigger
from apscheduler.triggers.combining import AndTrigger, OrTrigger
from apscheduler.triggers.cron import CronTrigger
from apscheduler.triggers.date import DateTrigger
from apscheduler.triggers.interval import IntervalTrigger
from hypothesis import given
from hypothesis import strategies as st

from scheduler.domain.recurrence import Trigger, load_recurrence
from scheduler.domain.recurrence.base import MOST_MISSED
from scheduler.domain.times import DAY, HOUR, LAST_INSTANT, SECOND, to_datetime, to_micros
from scheduler.errors import InvalidInput
from tests.recurrence.instants import ZONES, at, seeded, upcoming

PARIS = {"timezone": "Europe/Paris"}
SPAN = {"start_date": "2024-01-31", "end_date": "2027-01-01"}
REPEATING = [
    lambda zone: CronTrigger(hour=2, minute=30, timezone=zone),
    lambda zone: CronTrigger(day="last fri,1", month="jan-oct", timezone=zone, **SPAN),
    lambda zone: CronTrigger(day_of_week="mon-fri", second="*/20", timezone=zone),
    lambda zone: IntervalTrigger(hours=7, timezone=zone, **SPAN),
    lambda zone: CalendarIntervalTrigger(months=1, hour=9, timezone=zone, **SPAN),
    lambda zone: CalendarIntervalTrigger(months=1, days=3, timezone=zone, start_date="2020-01-29"),
    lambda zone: CalendarIntervalTrigger(weeks=1, hour=2, minute=30, timezone=zone, start_date="2024-01-07"),
]


@pytest.mark.parametrize("build", REPEATING)
@seeded
@given(zone=st.sampled_from(ZONES), hours=st.integers(0, 4 * 365 * 24))
def test_a_stored_trigger_fires_when_apscheduler_would(build, zone, hours):
    original, now = build(zone), at("2023-06-01T00:00Z") + hours * HOUR
    stored = load_recurrence(Trigger.of(original).dumps())
    assert {stored} == {Trigger.of(build(zone))}
    expected, after = [], now
    while len(expected) < 4 and (found := original.get_next_fire_time(None, to_datetime(after + 1))):
        assert to_micros(found) > after
        expected.append(after := to_micros(found))
    assert upcoming(stored, now, 4) == expected
    if len(expected) == 4:
        assert stored.advance(expected[0], expected[2]) == (expected[3], 2, expected[2])


@pytest.mark.parametrize("build", REPEATING)
def test_a_trigger_ends_with_the_year_9999(build):
    trigger = Trigger.of(build("Europe/Paris"))
    assert trigger.first(LAST_INSTANT) is None
    assert str(trigger) in trigger.describe()


def test_a_cron_trigger_keeps_apschedulers_own_meaning():
    weekdays = Trigger.of(CronTrigger.from_crontab("0 9 * * 1-5", "UTC"))
    assert f"{to_datetime(weekdays.first(at('2025-01-12T00:00Z'))):%A}" == "Tuesday"
    nightly = Trigger.of(CronTrigger(hour=2, minute=30, **PARIS))
    one, two = upcoming(nightly, at("2025-10-25T12:00Z"), 2)
    assert two - one == HOUR


def test_a_date_trigger_fires_once_even_if_past():
    trigger, when = Trigger.of(DateTrigger("2020-01-01 01:00:00", **PARIS)), at("2020-01-01T00:00Z")
    assert trigger.first(when + DAY) == when
    assert trigger.advance(when, when + DAY) == (None, 0, when)


def test_years_overdue_keeps_the_times():
    due, now = at("2020-01-01T00:00Z"), at("2025-06-15T12:34:56Z")
    cron = Trigger.of(CronTrigger(second="*", **PARIS))
    assert cron.advance(due, now + 5) == (now + SECOND, MOST_MISSED, now)
    ended = Trigger.of(IntervalTrigger(seconds=1, start_date=to_datetime(due), end_date=to_datetime(now)))
    assert ended.advance(due, now + DAY) == (None, (now - due) // SECOND, now)


def test_a_start_taken_from_the_clock_is_no_part_of_the_identity():
    one, two = (Trigger.of(IntervalTrigger(hours=1)) for _ in range(2))
    assert one.dumps() != two.dumps()
    assert load_recurrence(one.dumps()).identity() == two.identity()
    assert one.identity() != Trigger.of(IntervalTrigger(hours=2)).identity()
    assert Trigger.of(DateTrigger()).identity() == Trigger.of(DateTrigger()).identity()


def test_a_calendar_interval_stored_on_another_day_keeps_its_identity():
    today = Trigger.of(CalendarIntervalTrigger(weeks=2, **PARIS))
    earlier = load_recurrence(today.dumps().replace(today.start_date, "2021-05-05"))
    assert earlier != today
    assert earlier.identity() == today.identity()


@pytest.mark.parametrize("kind", [IntervalTrigger, CalendarIntervalTrigger])
def test_a_written_start_is_part_of_the_identity(kind):
    one, two = (Trigger.of(kind(days=2, start_date=date(2024, 1, day), **PARIS)) for day in (1, 2))
    assert one.identity() != two.identity()


@pytest.mark.parametrize(
    ("trigger", "text"),
    [
        (
            CronTrigger(hour=7, **PARIS),
            '{"day":"*","day_of_week":"*","hour":"7","kind":"cron-trigger","minute":"0","month":"*",'
            '"second":"0","timezone":"Europe/Paris","week":"*","year":"*"}',
        ),
        (
            IntervalTrigger(seconds=5, start_date=datetime.fromisoformat("2024-01-01T02:00+02:00")),
            '{"kind":"interval-trigger","micros":5000000,"start_date":"2024-01-01T00:00:00+00:00"}',
        ),
        (DateTrigger("2024-01-01", **PARIS), '{"kind":"date-trigger","run_date":"2023-12-31T23:00:00+00:00"}'),
        (
            CalendarIntervalTrigger(months=1, start_date="2024-01-01", **PARIS),
            '{"days":0,"hour":0,"kind":"calendar-interval-trigger","minute":0,"months":1,"second":0,'
            '"start_date":"2024-01-01","start_defaulted":false,"timezone":"Europe/Paris","weeks":0,"years":0}',
        ),
    ],
)
def test_the_stored_format_stays_as_it_is(trigger, text):
    assert Trigger.of(trigger).dumps() == text
    assert load_recurrence(text) == Trigger.of(trigger)


class Homemade(CronTrigger):
    pass


@pytest.mark.parametrize(
    ("trigger", "cause"),
    [
        (AndTrigger([CronTrigger(hour=1), CronTrigger(hour=2)]), "class is AndTrigger"),
        (OrTrigger([CronTrigger(hour=1)]), "class is OrTrigger"),
        (Homemade(hour=1), "class is Homemade"),
        ("cron", "class is str"),
        (CronTrigger(hour=1, jitter=5), "remove jitter="),
        (CronTrigger(hour=1, timezone=timezone(timedelta(hours=2))), "no IANA name.*Europe/Paris"),
        (CronTrigger(year="2020-2040", month=2, day=30), "never fire"),
        (IntervalTrigger(days=1, start_date="2025-01-02", end_date="2025-01-01"), "never fire"),
        (CalendarIntervalTrigger(days=-1), "negative"),
        (DateTrigger(datetime.fromisoformat("1969-12-31T23:00Z")), "out of range"),
    ],
)
def test_triggers_that_cannot_be_stored_are_refused_by_name(trigger, cause):
    with pytest.raises(InvalidInput, match=f"^trigger=.*{cause}"):
        Trigger.of(trigger)
