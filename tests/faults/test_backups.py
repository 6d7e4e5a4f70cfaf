"""A job locks the database that holds the store, as plain mysqldump does, and so holds up its own heartbeat."""

import sys

import pytest

from scheduler import current_run
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

TIMES = {"lease": 3, "heartbeat": 0.5, "grace": 1}
BACKUP = """
import sys, time, sqlalchemy as sa

engine = sa.create_engine(sys.argv[1], isolation_level="AUTOCOMMIT")
tables = sa.inspect(engine).get_table_names()
with engine.connect() as connection:
    connection.exec_driver_sql({
        "sqlite": "BEGIN IMMEDIATE",
        "postgresql": f"BEGIN; LOCK TABLE {', '.join(tables)} IN EXCLUSIVE MODE",
    }.get(engine.name, "LOCK TABLES " + ", ".join(f"{table} READ" for table in tables)))
    print("locked", flush=True)
    time.sleep(float(sys.argv[2]))
"""


def test_a_command_that_locks_the_store_for_longer_than_the_lease_finishes(make_cron, store_url):
    # On MySQL two renewals in a row each wait a second for the lock, and the lease must outlast that and a stall.
    cron = make_cron(store_url, **TIMES | {"lease": 5})
    cron.command("backup", [sys.executable, "-c", BACKUP, str(store_url), "7"])
    cron.schedule("backup")
    cron.run_due()
    assert [(run.status, run.error) for run in cron.runs()] == [("succeeded", None)]


def test_without_a_lock_the_holder_is_told_to_stop(make_cron, make_database, spawn):
    cron = make_cron(url := make_database("postgresql"), lock="lease", **TIMES)

    @cron.hook(every="daily")
    def job():
        backup = spawn([sys.executable, "-c", BACKUP, url, "120"])
        try:
            wait_until(lambda: current_run().cancelled)
        finally:
            backup.kill_group()

    assert cron.run_due().succeeded == 1


def test_a_holder_that_loses_its_lock_meanwhile_is_told_to_stop(make_cron, make_database, make_proxy, spawn):
    proxy = make_proxy(url := make_database("postgresql"))
    cron = make_cron(proxy.url_for(url), **TIMES)

    @cron.hook(every="daily")
    def job():
        backup = spawn([sys.executable, "-c", BACKUP, url, "120"])
        try:
            backup.wait_for_output("locked")
            proxy.cut()
            proxy.restore()
            wait_until(lambda: current_run().cancelled)
        finally:
            backup.kill_group()

    assert cron.run_due().succeeded == 1
