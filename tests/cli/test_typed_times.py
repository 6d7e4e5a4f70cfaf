from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from scheduler.cli.typed_times import parse_time
from scheduler.domain.times import to_micros
from scheduler.errors import InvalidInput

PARIS = ZoneInfo("Europe/Paris")


def instant(text):
    return to_micros(datetime.fromisoformat(text))


NOW = instant("2026-12-25T22:05:07+01:00")  # a Friday


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (" NOW ", "2026-12-25T22:05:07+01:00"),
        ("+1 hour", "2026-12-25T23:05:07+01:00"),
        ("1 hour", "2026-12-25T23:05:07+01:00"),
        ("now + 1h30m", "2026-12-25T23:35:07+01:00"),
        ("+90", "2026-12-25T22:06:37+01:00"),
        ("in 2 days", "2026-12-27T22:05:07+01:00"),
        ("-5 minutes", "2026-12-25T22:00:07+01:00"),
        ("2 hours ago", "2026-12-25T20:05:07+01:00"),
        ("+6 months", "2027-06-25T22:05:07+02:00"),
        ("next week", "2027-01-01T22:05:07+01:00"),
        ("tomorrow", "2026-12-26T00:00+01:00"),
        ("tomorrow 9am", "2026-12-26T09:00+01:00"),
        ("Tomorrow  at 9:30 PM", "2026-12-26T21:30+01:00"),
        ("9am tomorrow", "2026-12-26T09:00+01:00"),
        ("tomorrow noon", "2026-12-26T12:00+01:00"),
        ("tomorrow 9am UTC", "2026-12-26T09:00Z"),
        ("23:00", "2026-12-25T23:00+01:00"),
        ("11pm", "2026-12-25T23:00+01:00"),
        ("monday 9am", "2026-12-28T09:00+01:00"),
        ("next friday", "2027-01-01T00:00+01:00"),
        ("last friday", "2026-12-18T00:00+01:00"),
        ("this sunday", "2026-12-27T00:00+01:00"),
        ("last week", "2026-12-18T22:05:07+01:00"),
        ("2027-02-01 -3 hours", "2027-01-31T21:00+01:00"),
        ("tomorrow 9am +1 day", "2026-12-27T09:00+01:00"),
        ("2027-02-01 - 9am", "2027-02-01T09:00+01:00"),
        ("2027-02-01", "2027-02-01T00:00+01:00"),
        ("2027/07/01 09:00", "2027-07-01T09:00+02:00"),
        ("2027-02-01T09:00:00.25Z", "2027-02-01T09:00:00.25Z"),
        ("20270201T090000Z", "2027-02-01T09:00Z"),
        ("2027-02-01 09:00 UTC+2", "2027-02-01T09:00+02:00"),
        ("2027-10-31T02:30+01:00", "2027-10-31T02:30+01:00"),
        ("1 Feb 2027 9am", "2027-02-01T09:00+01:00"),
        ("1st february 2027", "2027-02-01T00:00+01:00"),
        ("Mon, 01 Feb 2027 09:00:00 GMT", "2027-02-01T09:00Z"),
        ("13/02/2027", "2027-02-13T00:00+01:00"),
        ("02/02/2027", "2027-02-02T00:00+01:00"),
        ("1750000000", "2025-06-15T15:06:40Z"),
        ("+1 day 09:00:00", "2026-12-26T09:00+01:00"),
        ("in 2 days at 9:30 pm", "2026-12-27T21:30+01:00"),
        ("2 days ago, 09:00", "2026-12-23T09:00+01:00"),
        ("9am +1 day", "2026-12-26T09:00+01:00"),
        ("next week noon", "2027-01-01T12:00+01:00"),
        ("+1 day 09:00 UTC", "2026-12-26T09:00Z"),
        ("+100 days 09:00", "2027-04-04T09:00+02:00"),
        ("+100 days", "2027-04-04T23:05:07+02:00"),
        ("2027-03-27 9am +1 week", "2027-04-03T09:00+02:00"),
        ("2027-03-28 9h", "2027-03-28T09:00+02:00"),
        ("+1 month 2 days -5 minutes", "2027-01-27T22:00:07+01:00"),
        ("2027-02-01 09:00 2 hours", "2027-02-01T11:00+01:00"),
        ("tomorrow 9.30am", "2026-12-26T09:30+01:00"),
        ("tomorrow 9 p.m.", "2026-12-26T21:00+01:00"),
        ("tomorrow 12am", "2026-12-26T00:00+01:00"),
        ("tomorrow 9h30", "2026-12-26T09:30+01:00"),
        ("2027-02-01 09:00:00 -0330 NST", "2027-02-01T12:30Z"),
        ("Mon Feb 1 09:00:00 UTC 2027", "2027-02-01T09:00Z"),
        ("@60 +1 hour", "1970-01-01T01:01Z"),
        ("@60", "1970-01-01T00:01Z"),
    ],
)
def test_a_typed_time_means_what_it_says(typed, meant):
    assert parse_time(typed, NOW, PARIS) == instant(meant)


@pytest.mark.parametrize(
    ("typed", "why"),
    [
        ("01/02/2027", "write 2027-01-02 or 2027-02-01"),
        ("1.2.2027 09:00", "ambiguous"),
        ("13/02/27", "year in full"),
        ("1 Feb", "not a whole date"),
        ("march 2027", "not a whole date"),
        ("20270201", "ambiguous"),
        ("202702010900", "ambiguous"),
        ("2027-03-28 02:30", "does not exist in Europe/Paris"),
        ("2027-10-31 02:30", "comes twice"),
        ("2027-02-01 09:00 CST", "no one zone"),
        ("tuesday 2027-02-01", "is a Monday"),
        ("9am", "has passed today"),
        ("tomorrow at 9", "no clear time"),
        ("tomorrow 25:00", "cannot be read"),
        ("2027-13-01", "cannot be read"),
        ("30 feb 2027", "cannot be read"),
        ("+1 banana", "cannot be read"),
        ("+1:30", "ambiguous"),
        ("tomorrow 9am 10am", "more than one time of day"),
        ("tomorrow 9am +1 day 10:00:00", "more than one time of day"),
        ("1 feb 2027 mon tue", "more than one day"),
        ("tomorrow 9am utc+2 +3", "more than one zone"),
        ("in 2 hours ago", "two directions"),
        ("monday next week", "ambiguous"),
        ("2027-02-01 2027-03-01", "cannot be read"),
        ("2027-02-01 9am-5pm", "cannot be read"),
        ("tomorrow 9am pm", "cannot be read"),
        ("+1 day at 9", "no clear time"),
        ("", "cannot be read"),
        ("1750000000000", "milliseconds"),
        ("1960-01-01", "out of range"),
        ("9" * 500, "too long"),
    ],
)
def test_a_doubtful_time_is_refused(typed, why):
    with pytest.raises(InvalidInput, match=why):
        parse_time(typed, NOW, PARIS)


def test_looking_back_a_weekday_is_the_last_one():
    assert parse_time("monday", NOW, PARIS, past=True) == instant("2026-12-21T00:00+01:00")
    assert parse_time("9am", NOW, PARIS, past=True) == instant("2026-12-25T09:00+01:00")


def test_looking_back_a_duration_counts_back_unless_it_has_a_sign():
    assert parse_time("2h", NOW, PARIS, past=True) == instant("2026-12-25T20:05:07+01:00")
    assert parse_time("+2h", NOW, PARIS, past=True) == instant("2026-12-26T00:05:07+01:00")
