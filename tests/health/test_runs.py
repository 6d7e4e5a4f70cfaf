import pytest

from scheduler.app import services_of
from tests.support.health import Gated, execute, found
from tests.support.waiting import wait_until


def test_a_run_past_its_deadline_is_stuck_even_if_paused(cron, clock):
    job = Gated()
    cron.hook("import", timeout="2m")(job)
    cron.schedule("import")
    with job.running(cron):
        clock.advance(120)
        assert found(cron) == []
        clock.advance(1)
        cron.pause("import")
        assert found(cron) == [("stuck", "import", "error")]
    assert found(cron) == []


def test_a_run_whose_lease_was_deleted_is_stuck(local):
    job = Gated()
    local.hook("import")(job)
    local.schedule("import")
    with job.running(local):
        execute(local, services_of(local).store.tables.leases.delete())
        assert found(local) == [("stuck", "import", "error")]


@pytest.mark.parametrize(("retries", "severity"), [(0, "error"), (1, "warning")])
def test_a_killed_holder_is_stuck_then_crashed_then_mended(make_cron, sqlite_url, spawn, retries, severity):
    cron = make_cron(sqlite_url)
    cron.hook("import", lock_name="catalogue")(print)
    cron.schedule("import")
    holder = spawn(f"""
        import os
        from scheduler import Scheduler
        cron = Scheduler({sqlite_url!r}, lease=1, heartbeat=0.2, grace=0.5)
        cron.hook("import", lock_name="catalogue", retries={retries}, backoff="1h")(lambda: os.kill(os.getpid(), 9))
        cron.run_due()
    """)
    assert holder.wait(60) == -9
    assert wait_until(lambda: found(cron)) == [("stuck", "import", "error")]
    assert f"pid {holder.pid}" in cron.health().findings[0].message

    wait_until(lambda: cron.run_due().crashed)
    assert found(cron) == [("crashed", "import", severity)]

    services_of(cron).dispatcher.run_now(cron.events() or [cron.retry(cron.runs()[0].id)])
    assert found(cron) == []


def test_three_failures_in_a_row_are_an_error_until_a_success(cron, clock):
    cron.hook("divide")(lambda by: 1 / by)

    given_up = [("given_up", "divide", "warning")]

    def run(*divisors):
        for by in divisors:
            cron.schedule("divide", [by])
        clock.advance(60)  # So that some are in the stored totals and some are not.
        cron.run_due()
        return found(cron)

    assert run(0, 0, 1, 0, 0) == given_up
    assert run(0) == [("failing", "divide", "error")]
    assert f"runs show {cron.runs()[0].id}" in cron.health().findings[0].advice
    cron.pause("divide")
    assert found(cron) == given_up
    cron.resume("divide")
    assert run(1) == given_up


def test_a_crash_is_found_on_every_store(cron):
    cron.hook("import")(print)
    cron.schedule("import")
    cron.run_due()
    cron.schedule("import")
    cron.run_due()
    runs = services_of(cron).store.tables.runs
    execute(cron, runs.update().where(runs.c.id == cron.runs()[0].id).values(status="crashed"))
    assert found(cron) == [("crashed", "import", "error")]


@pytest.mark.parametrize("schedule", [{"every": "1m"}, {"crontab": "* * * * *"}])
def test_a_job_longer_than_its_interval_is_a_warning(local, clock, schedule):
    durations = [59, 90, 1]
    local.hook("import", **schedule)(lambda: clock.advance(durations.pop(0)))
    local.pause("import")
    local.run_due()
    local.resume("import")
    for expected in ([], [("slow", "import", "warning")], []):
        clock.advance(60)
        assert local.run_due().succeeded == 1
        assert found(local) == expected
