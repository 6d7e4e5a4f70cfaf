"""MariaDB's ``innodb_snapshot_isolation`` rolls back a transaction that locks a row newer than its snapshot."""

import asyncio
import time
from contextlib import contextmanager

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from scheduler import EventExists, current_run
from tests.integrations.django.conftest import project  # noqa: F401
from tests.integrations.django.test_transactions import run  # noqa: F401
from tests.support.waiting import wait_until

SETTING = "SELECT @@innodb_snapshot_isolation"


@pytest.fixture
def url(make_database, mariadb):
    url = make_database("mariadb")
    ((before,),) = mariadb.admin(SETTING)
    mariadb.admin("SET GLOBAL innodb_snapshot_isolation = ON")
    yield url
    mariadb.admin(f"SET GLOBAL innodb_snapshot_isolation = {before}")


@pytest.fixture
def cron(make_cron, url):
    """With a keyed recurring event that is due, whose row the next pass changes."""
    cron = make_cron(url)
    cron.hook("job")(lambda *args: None)
    cron.schedule("job", ["old"], key="k", every="hourly", at=time.time() - 60)
    return cron


@pytest.fixture
def engine(url):
    engine = sa.create_engine(url, poolclass=sa.NullPool)
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE orders (id INTEGER)")
    return engine


@contextmanager
def old_snapshot(engine):
    """A transaction that has read and written, and must keep both its write and its setting."""
    with engine.begin() as caller:
        caller.exec_driver_sql("SELECT * FROM orders").all()
        caller.exec_driver_sql("INSERT INTO orders VALUES (1)")
        yield caller
        assert caller.exec_driver_sql(SETTING).scalar() == 1
    with engine.connect() as other:
        assert other.exec_driver_sql("SELECT id FROM orders").all() == [(1,)]


@pytest.mark.parametrize("many", [False, True])
@pytest.mark.parametrize(("if_exists", "left"), [("keep", "old"), ("replace", "new"), ("error", "old")])
def test_scheduling_a_key_that_has_just_run_keeps_the_callers_writes(cron, engine, if_exists, left, many):
    with old_snapshot(engine) as caller:
        assert cron.run_due().succeeded == 1
        try:
            if many:
                cron.schedule_many("job", [{"args": ["new"], "key": "k"}], if_exists=if_exists, connection=caller)
            else:
                cron.schedule("job", ["new"], key="k", if_exists=if_exists, connection=caller)
        except EventExists:
            assert if_exists == "error"
    assert [event.args for event in cron.events()] == [[left]]


def test_cancelling_changed_and_newer_events_keeps_the_callers_writes(cron, engine):
    with old_snapshot(engine) as caller:
        cron.run_due()
        cron.schedule("job")
        assert cron.cancel("job", connection=caller) == 2
    assert cron.events() == []


def test_a_fence_on_a_run_that_has_just_timed_out_keeps_the_callers_writes(cron, engine):
    @cron.hook("slow", every="hourly", timeout=0.5)
    def slow():
        with old_snapshot(engine) as caller:
            wait_until(lambda: cron.runs("slow")[0].status == "timed_out")
            current_run().fence(caller)

    cron.run_due()
    wait_until(lambda: cron.runs("slow")[0].finished_at)
    with engine.connect() as other:
        assert other.exec_driver_sql("SELECT id FROM orders").all() == [(1,)]


def test_a_caller_who_turned_the_setting_off_finds_it_off(cron, engine):
    with engine.begin() as caller:
        caller.exec_driver_sql("SET innodb_snapshot_isolation = OFF")
        cron.schedule("job", connection=caller)
        assert caller.exec_driver_sql(SETTING).scalar() == 0


def test_an_async_transaction_goes_on_too(cron, url):
    async def main():
        async with create_async_engine(url.replace("pymysql", "aiomysql"), poolclass=sa.NullPool).begin() as caller:
            await caller.exec_driver_sql("SELECT * FROM hookcron_events")
            await asyncio.to_thread(cron.run_due)
            await cron.aschedule("job", ["new"], key="k", if_exists="replace", connection=caller)

    asyncio.run(main())
    assert [event.args for event in cron.events()] == [["new"]]


def test_djangos_atomic_goes_on_too(run, url):  # noqa: F811
    settings = """
        import pymysql; pymysql.install_as_MySQLdb()
        DATABASES["default"]["OPTIONS"] = {"isolation_level": "repeatable read"}
    """
    run(url, "changes_rows_newer_than_its_snapshot", settings)
