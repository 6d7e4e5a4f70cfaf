from hypothesis import given
from hypothesis import strategies as st

from scheduler.domain.recurrence import Interval, load_recurrence
from scheduler.domain.times import DAY, HOUR, LAST_INSTANT
from tests.recurrence.instants import seeded


@seeded
@given(st.integers(1, 400 * DAY), st.integers(0, 10**16), st.integers(0, 10**16))
def test_the_next_time_is_the_first_later_one_on_the_grid(micros, due, now):
    interval = Interval(micros)
    next_due, missed, latest = interval.advance(due, now)
    assert next_due == interval.following(due, now)
    assert latest == due + missed * micros == next_due - micros
    assert latest <= max(due, now) < next_due
    assert load_recurrence(interval.dumps()) == interval


def test_an_interval_starts_at_once_and_ends_with_the_year_9999():
    assert Interval(HOUR).first(5) == 5
    assert Interval(HOUR).following(LAST_INSTANT - HOUR, 0) == LAST_INSTANT
    assert Interval(HOUR).following(LAST_INSTANT, 0) is None


def test_the_name_is_stored_but_is_no_part_of_the_identity():
    hourly = Interval(HOUR, "hourly")
    assert hourly.dumps() == '{"kind":"interval","micros":3600000000,"name":"hourly"}'
    assert hourly.identity() == Interval(HOUR).identity() != Interval(DAY, "hourly").identity()
    assert (str(hourly), hourly.seconds) == ("1 hour", 3600)


def test_the_description_is_exact():
    assert Interval(30 * DAY + 1000).describe() == "Every 30 days 1 millisecond"
