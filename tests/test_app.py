"""Bad input gets one clear error at the call that caused it."""

import enum
import logging
import subprocess
import sys
from datetime import datetime
from decimal import Decimal

import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st

from scheduler import ConfigurationError, InvalidInput, NotInRun, Scheduler, StoreUnavailable, current_run
from scheduler.app import services_of
from scheduler.domain.arguments import dump_arguments, load_arguments
from tests.support.processes import free_port


@pytest.fixture
def cron(make_cron, sqlite_url):
    return make_cron(sqlite_url)


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def circular():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": "fortnightly"}, "daily, hourly, twicedaily, weekly"),
        ({"every": 0}, "every"),
        ({"every": "-5m"}, "every"),
        ({"at": datetime(2030, 1, 1)}, "zone"),  # noqa: DTZ001
        ({"at": 1, "delay": 1}, "together"),
        ({"args": "text"}, "list or tuple"),
        ({"args": [Decimal(1)]}, r"args\[0\] is of type Decimal"),
        ({"args": [[(1, 2)]]}, r"args\[0\]\[0\] is of type tuple"),
        ({"args": [{1: 2}]}, "keys must be text"),
        ({"args": [float("nan")]}, "nan"),
        ({"args": [10**5000]}, "JSON"),
        ({"args": ["x" * 2**20]}, "limit"),
        ({"args": [nested(70)]}, "deeper"),
        ({"args": [circular()]}, "deeper"),
        ({"args": [1, 2]}, r"do not fit remind\(order_id=0\)"),
        ({"kwargs": {"order": 1}}, "do not fit"),
        ({"key": ""}, "empty"),
        ({"key": 42}, "must be text"),
        ({"key": "k" * 192}, "191"),
        ({"key": "a\0"}, "NUL"),
        ({"key": "\ud800"}, "Unicode"),
        ({"if_exists": "update"}, "keep"),
        ({"connection": object()}, "SQLAlchemy Connection"),
    ],
)
def test_a_bad_event_is_refused_and_nothing_is_stored(cron, options, message):
    @cron.hook()
    def remind(order_id=0): ...

    with pytest.raises(InvalidInput, match=message):
        cron.schedule(remind, **options)
    assert cron.events() == []


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@given(st.lists(json_values, max_size=3), st.dictionaries(st.text(), json_values, max_size=2))
def test_accepted_arguments_come_back_unchanged(args, kwargs):
    assert repr(load_arguments(*dump_arguments(args, kwargs))) == repr((args, kwargs))


@pytest.mark.parametrize(
    "policy",
    [{"retries": -1}, {"retries": True}, {"concurrency": 0}, {"timeout": 0}, {"expires": "soon"}, {"lock_name": ""}],
)
def test_a_senseless_policy_fails_at_the_decorator(cron, policy):
    with pytest.raises(InvalidInput, match=next(iter(policy))):
        cron.hook("job", **policy)


def test_callbacks_that_cannot_work_are_refused(cron):
    cron.hook("job", retries=1, lock_name="shared")(lambda: None)
    for options, callback, message in [
        ({"name": "job", "retries": 2}, lambda: None, "disagree about its retries"),
        ({"name": "other", "lock_name": "shared", "concurrency": 2}, lambda: None, "same concurrency"),
        ({"name": "other", "every": "hourly"}, lambda needed: None, "do not fit"),
        ({"name": "other"}, lambda: (yield), "generator"),
        ({}, lambda: None, "no name"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            cron.hook(**options)(callback)


def test_functions_of_two_modules_do_not_become_one_hook_by_accident(cron):
    def cleanup(): ...

    assert cron.hook(cleanup) is cleanup

    def twin(): ...

    twin.__name__, twin.__module__ = "cleanup", "shop.hooks"
    with pytest.raises(InvalidInput, match="both have a hook called 'cleanup'"):
        cron.hook(twin)
    with pytest.raises(InvalidInput, match="not registered"):
        cron.schedule(twin)


def test_an_enum_member_serves_as_a_name(cron):
    names = enum.Enum("Names", {"SYNC": "sync"}, type=str)
    assert type(cron.schedule(names.SYNC).hook) is str
    assert len(cron.events("sync")) == 1


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("no url:secret", "cannot be read"),
        ("mysql://app:secret@db:port/site", "cannot be read"),
        ("mysql://app:se@secret@db/site", "%40"),
        ("mysql://app:secret@db", "names no database"),
        ("oracle://app:secret@db/site", "not a supported database"),
        ("postgresql+asyncpg://app:secret@db/site", r"postgresql\+psycopg"),
        ("sqlite://", "in-memory"),
        ("sqlite:///:memory:", "in-memory"),
        ("sqlite:///file:x?mode=memory&uri=true", "in-memory"),
        ("sqlite://cron.db", "three slashes"),
    ],
)
def test_a_bad_url_is_refused_without_showing_its_password(url, message):
    with pytest.raises(ConfigurationError, match=message) as refusal:
        Scheduler(url)
    assert "secret" not in str(refusal.value)


def test_a_missing_driver_names_its_extra():
    code = "import sys; sys.modules['psycopg'] = None; import scheduler; scheduler.Scheduler('postgres://db/x')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "install hookcron[postgres]" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("scheme", ["mysql", " Postgres"])
def test_an_unreachable_store_is_named_without_its_password(scheme):
    cron = Scheduler(f"{scheme}://app:secret@127.0.0.1:{free_port()}/site")
    with pytest.raises(StoreUnavailable, match=r"127\.0\.0\.1") as failure:
        cron.run_due()
    assert "secret" not in f"{failure.value} {cron!r}"


@pytest.mark.parametrize(
    "setting", [{"threads": 0}, {"table_prefix": "a;b"}, {"clock": 5}, {"heartbeat": 9}, {"timezone": "Mars/Base"}]
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(InvalidInput, match=next(iter(setting))):
        Scheduler(**setting)


def test_a_sqlite_store_is_made_at_first_use_where_its_url_pointed_at_first(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    cron = Scheduler("sqlite:///hookcron.db")
    monkeypatch.chdir("/")
    assert list(tmp_path.iterdir()) == []
    with caplog.at_level(logging.INFO, "hookcron"):
        cron.schedule("job")
    assert str(tmp_path / "hookcron.db") in caplog.text
    with services_of(cron).store.session() as session:
        pragmas = [session.execute(sa.text(f"PRAGMA {name}")).scalar() for name in ("journal_mode", "synchronous")]
    assert pragmas == ["wal", 2]
    monkeypatch.setenv("HOOKCRON_URL", f"sqlite:///{tmp_path}/hookcron.db")
    assert len(Scheduler().events()) == 1


def test_there_is_no_current_run_outside_a_callback():
    with pytest.raises(NotInRun):
        current_run()
