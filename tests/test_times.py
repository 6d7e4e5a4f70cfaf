import zoneinfo
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from importlib import resources
from zoneinfo import ZoneInfo

import pytest
from apscheduler.triggers.cron import CronTrigger
from hypothesis import given, settings
from hypothesis import strategies as st

from scheduler.cli.typed_times import parse_time
from scheduler.domain import times
from scheduler.domain.times import (
    LAST_INSTANT,
    SECOND,
    describe_duration,
    parse_duration,
    parse_instant,
    parse_timezone,
    to_datetime,
)
from scheduler.errors import InvalidInput


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        (90, 90),
        (0.25, 0.25),
        (timedelta(days=1), 86400),
        ("90", 90),
        ("1h30m", 5400),
        ("  2   DAYS\n", 172800),
        ("1 hour and 30 minutes", 5400),
        ("1.5h", 5400),
        ("250ms", 0.25),
        ("1:30:00", 5400),
    ],
)
def test_durations_are_read_as_people_write_them(value, seconds):
    assert parse_duration(value, "delay") == seconds * SECOND


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        *[(value, "not a duration") for value in (True, None, float("nan"), "nan", "inf", "", "soon", b"5")],
        *[(value, "not a duration") for value in ("1h 1.2.3s", "1,5h", "1 mon", "1" * 100_000)],
        *[(value, "too long") for value in (float("inf"), 10**400, timedelta.max, "99999 days")],
        *[(value, "negative") for value in (-1, float("-inf"), "-5m", timedelta(seconds=-1))],
        *[(value, "zero") for value in (0, "0s", 1e-9)],
        *[(value, "crontab=") for value in ("1 month", "2y", "1mo2d", "3 Years")],
        ("1:30", "ambiguous"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_bad_durations_are_refused_with_their_cause(value, cause):
    with pytest.raises(InvalidInput, match=f"^delay=.*{cause}") as refused:
        parse_duration(value, "delay")
    assert len(str(refused.value)) < 300


def test_zero_can_be_allowed_but_less_cannot():
    assert parse_duration("0s", "wait", allow_zero=True) == 0
    with pytest.raises(InvalidInput, match="zero or more"):
        parse_duration(-1e-9, "wait", allow_zero=True)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, LAST_INSTANT))
def test_datetimes_keep_every_microsecond(micros):
    assert parse_instant(to_datetime(micros), "at") == micros


def test_instants_are_unix_seconds_or_aware_datetimes():
    assert to_datetime(LAST_INSTANT) == datetime.max.replace(tzinfo=UTC)
    assert parse_instant(1_750_000_000.25, "at") == 1_750_000_000_250_000
    repeated = datetime(2025, 10, 26, 2, 30, tzinfo=ZoneInfo("Europe/Paris"))
    assert parse_instant(repeated.replace(fold=1), "at") - parse_instant(repeated, "at") == 3600 * SECOND


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (datetime.fromisoformat("2030-01-01"), "no time zone"),
        *[(value, "not a time") for value in (date(2030, 1, 1), "2030-01-01", True, float("nan"))],
        (1_750_000_000_000, "milliseconds"),
        *[(value, "out of range") for value in (-1, float("inf"), datetime(1969, 1, 1, tzinfo=UTC))],
        (datetime.max.replace(tzinfo=ZoneInfo("America/New_York")), "out of range"),
    ],
)
def test_bad_instants_are_refused_with_their_cause(value, cause):
    with pytest.raises(InvalidInput, match=f"^at=.*{cause}"):
        parse_instant(value, "at")


class NamedAsPytzDoes(tzinfo):
    zone = "Asia/Tokyo"


@pytest.mark.parametrize(
    ("value", "key"),
    [
        (" europe/PARIS ", "Europe/Paris"),
        ("America/New York", "America/New_York"),
        ("utc", "UTC"),
        (UTC, "UTC"),
        (ZoneInfo("Asia/Tokyo"), "Asia/Tokyo"),
        (NamedAsPytzDoes(), "Asia/Tokyo"),
    ],
)
def test_zones_are_found_by_name(value, key):
    assert parse_timezone(value).key == key


@pytest.mark.parametrize(
    "value", ["Mars/Olympus", "", "Europe", "../UTC", "localtime", "a\0", 2, timezone(timedelta(hours=2))]
)
def test_zones_without_a_known_name_are_refused(value):
    with pytest.raises(InvalidInput, match=r"^timezone=.*Europe/Paris"):
        parse_timezone(value)


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        (3700, "1 hour 1 minute"),
        (43200, "12 hours"),
        (30.5, "30 seconds"),
        (0.25, "250 milliseconds"),
        (86405, "1 day"),
        (9 * 86400, "1 week 2 days"),
        (0, "0 seconds"),
    ],
)
def test_durations_are_described_as_wp_cli_does(seconds, words):
    assert describe_duration(int(seconds * SECOND)) == words


@pytest.mark.parametrize("name", ["UTC", "utc", "Etc/UTC", "Zulu", UTC])
def test_utc_is_utc_though_another_zone_was_mounted_over_its_file(name, tmp_path, request, make_cron, sqlite_url):
    def use_zone_files(folders):
        zoneinfo.reset_tzpath(folders)
        ZoneInfo.clear_cache(only_keys=times.UTC_NAMES)
        times._zone.cache_clear()

    (tmp_path / "Etc").mkdir()
    for key in times.UTC_NAMES:
        (tmp_path / key).write_bytes(resources.files("tzdata").joinpath("zoneinfo/Asia/Tokyo").read_bytes())
    use_zone_files([tmp_path])
    request.addfinalizer(lambda: use_zone_files(None))
    nine = datetime(2030, 1, 7, 9, tzinfo=UTC)
    assert nine.astimezone(ZoneInfo("UTC")).hour == 18

    zone, instant = parse_timezone(name), parse_instant(nine, "nine")
    assert f"{nine.astimezone(zone):%H:%M %Z}" == "09:00 UTC"
    assert parse_time("2030-01-07 09:00", 0, zone) == instant
    for rule in ({"crontab": "0 9 * * *"}, {"trigger": CronTrigger(hour=9, timezone=zone)}):
        cron = make_cron(sqlite_url, timezone=name, clock=lambda: nine.timestamp() - 60)
        assert cron.schedule("job", **rule).due_at == nine
