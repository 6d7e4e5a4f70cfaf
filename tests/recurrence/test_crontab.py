import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scheduler.domain.recurrence import Crontab, load_recurrence
from scheduler.domain.recurrence.base import MOST_MISSED
from scheduler.domain.times import DAY, HOUR, LAST_INSTANT, to_datetime
from scheduler.errors import InvalidInput
from tests.recurrence.instants import ZONES, at, seeded, upcoming

CASES = json.loads(Path(__file__).with_name("crontab.json").read_text())["cases"]
CHANGES = [at(f"2025-{day}T00:00Z") for day in ("03-09", "03-30", "04-05", "09-07", "10-26", "11-02")]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['kind']} {case['expr']}")
def test_times_are_those_of_debians_cron(case):
    crontab = load_recurrence(Crontab(case["expr"], case["tz"]).dumps())
    times = [at(text) for text in case["next"]]
    assert upcoming(crontab, at(case["after"]), 4) == times
    assert crontab.first(at(case["after"])) == times[0]
    assert crontab.advance(times[0], times[2]) == (times[3], 2, times[2])
    assert case["tz"] in crontab.describe()


@seeded
@given(
    st.sampled_from(["* * * * *", "*/20 * * * *", "30 2 * * *", "0,30 0-3 * * *", "*/30 1,2 * * *"]),
    st.sampled_from(ZONES),
    st.sampled_from(CHANGES),
    st.integers(-DAY, DAY),
)
def test_around_clock_changes_the_next_time_is_later_and_the_same_from_any_start(text, zone, change, offset):
    crontab, now = Crontab(text, zone), change + offset
    one, two = upcoming(crontab, now, 2)
    assert now < one < two
    assert to_datetime(one).second == to_datetime(one).microsecond == 0
    assert crontab.first(one - 1) == crontab.first((now + one) // 2) == one
    assert crontab.advance(now, one) == (two, 1, one)


def test_a_repeated_hour_gives_no_past_time():
    assert Crontab("30 2 * * *", "Europe/Paris").first(at("2025-10-26T02:10+01:00")) == at("2025-10-27T02:30+01:00")


def test_times_skipped_together_run_once():
    crontab, due = Crontab("10,20,30 2 * * *", "Europe/Paris"), at("2025-03-29T02:30+01:00")
    assert crontab.advance(due, due + DAY + HOUR).missed == 1


@pytest.mark.parametrize(
    ("text", "latest", "next_due"), [("* * * * *", "06-15T12:34", "06-15T12:35"), ("* 3 * 1 *", "01-31T03:59", None)]
)
def test_years_overdue_caps_the_count_and_keeps_the_times(text, latest, next_due):
    advance = Crontab(text, "UTC").advance(at("2010-01-01T03:00Z"), at("2025-06-15T12:34:56Z"))
    assert advance == (at(f"2025-{next_due}Z" if next_due else "2026-01-01T03:00Z"), MOST_MISSED, at(f"2025-{latest}Z"))


@pytest.mark.parametrize("zone", ZONES)
def test_a_crontab_ends_with_the_year_9999(zone):
    assert Crontab("* * * * *", zone).first(LAST_INSTANT) is None
    assert Crontab("@yearly", zone).first(LAST_INSTANT - 9 * DAY) is None


def test_case_and_spaces_make_no_difference():
    crontab = Crontab(" 0  7\t* * MON-Fri\n", "europe/paris")
    assert {crontab} == {Crontab("0 7 * * mon-fri", "Europe/Paris")}
    assert str(crontab) == "0 7 * * mon-fri (Europe/Paris)"
    assert crontab.describe() == "At 07:00 on Monday through Friday (Europe/Paris)"
    assert crontab.dumps() == '{"expression":"0 7 * * mon-fri","kind":"crontab","timezone":"Europe/Paris"}'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("60 * * * *", "bad minute"),
        ("*/0 * * * *", "bad minute"),
        ("0 24 * * *", "bad hour"),
        ("0 0 32 * *", "bad day-of-month"),
        ("0 0 1 smarch *", "bad month"),
        ("0 0 * * fri-mon", "bad day-of-week"),
        ("0 0 30 2 *", "never fire"),
        ("* 2 25-31 3 */7", "never fire"),
        ("0 0 0 * * *", "6 fields"),
        ("", "0 fields"),
        ("@reboot", "names no time"),
        ("@often", "@hourly"),
        ("1," * 500 + "1 * * * *", "too long"),
        (5, "not text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_crontabs_are_refused_with_their_cause(text, cause):
    with pytest.raises(InvalidInput, match=f"^crontab=.*{cause}"):
        Crontab(text, "Europe/Paris")
