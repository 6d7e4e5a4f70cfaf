"""`work` and `cron.start()` start an event when it is committed or comes due, however long their interval."""

import time

import pytest

from tests.support.waiting import wait_until

APP = """
import os
from scheduler import Scheduler

cron = Scheduler(lock=os.environ.get("LOCK"))
cron.hook("job")(lambda: None)
"""


@pytest.fixture(params=["sqlite", "mariadb", "mysql", "postgresql", "pgbouncer"])
def store(request, make_database):
    """Its URL, and the lock that suits it."""
    if request.param != "pgbouncer":
        return make_database(request.param), None
    return request.getfixturevalue("pgbouncer").url_for(make_database("postgresql")), "lease"


def _expect_wake_ups(client):
    def wait_for_runs(count):
        wait_until(lambda: [run.status for run in client.runs()] == ["succeeded"] * count, message=client.events)
        time.sleep(0.25)  # Or the pass that follows a run might find the next event with no wake-up.

    wait_for_runs(1)
    # Both at once, so that nothing but its due time can announce the second.
    client.schedule_many("job", [{}, {"delay": 0.7}])
    wait_for_runs(3)
    assert all(run.started_at >= run.due_at for run in client.runs())
    client.schedule("job", at=1)  # Only its commit can announce one that is long overdue.
    wait_for_runs(4)


def test_start_wakes_for_a_committed_event_and_for_a_due_time(make_cron, store):
    url, lock = store
    cron, client = make_cron(url, lock=lock), make_cron(url, lock=lock)
    cron.hook("job")(lambda: None)
    client.schedule("job")
    cron.start("1h")
    _expect_wake_ups(client)


@pytest.mark.parametrize("store", ["sqlite", "pgbouncer"], indirect=True)
def test_work_wakes_for_a_committed_event_and_for_a_due_time(make_cron, store, spawn, tmp_path):
    url, lock = store
    client = make_cron(url, lock=lock)
    client.schedule("job")
    (tmp_path / "site_jobs.py").write_text(APP)
    spawn(["hookcron", "--app", "site_jobs:cron", "work", "--interval", "1h"], env={"HOOKCRON_URL": url, "LOCK": lock})
    _expect_wake_ups(client)
