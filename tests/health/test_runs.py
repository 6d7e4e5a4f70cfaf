import pytest

from scheduler import current_run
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
    execute(cron, runs.update().where(runs.c.id == cron.runs()[0].id).values(status="crashed", verdict="given_up"))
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


def stuck(cron):
    return [finding for finding in cron.health().findings if finding.kind == "stuck"]


def test_a_hung_run_with_no_timeout_is_named_with_what_waits_for_it(cron, clock):
    job = Gated()
    cron.hook("import")(lambda number: clock.advance(600) if number == "usual" else number == "hangs" and job())
    cron.hook("invoice")(print)
    cron.schedule("import", ["usual"])
    cron.run_due()
    cron.schedule("import", ["hangs"], lock_name="customer:1")
    with job.running(cron):
        clock.advance(1700)
        assert stuck(cron) == []
        clock.advance(200)
        assert [finding.severity for finding in stuck(cron)] == ["warning"]

        cron.schedule_many("import", [{"args": [number]} for number in range(200)])
        cron.schedule("invoice", lock_name="customer:1")
        clock.advance(86400)
        [finding] = stuck(cron)
        assert (finding.severity, finding.hook) == ("error", "import")
        assert finding.message.startswith(f"Run {cron.runs(status='running')[0].id} on ")
        assert "200 events of 'import', and an event with the lock name 'customer:1'" in finding.message
        cron.cancel("import")


@pytest.mark.parametrize(("every", "hours"), [(None, 6), ("daily", 6), ("hourly", 3)])
def test_the_first_run_of_a_hook_is_judged_by_its_schedule(local, clock, every, hours):
    job = Gated()
    local.hook("import")(job)
    local.schedule("import", every=every)
    with job.running(local):
        clock.advance(hours * 3600)
        assert stuck(local) == []
        clock.advance(1)
        assert len(stuck(local)) == 1


def test_a_long_run_is_no_alarm_for_as_long_as_it_reports_progress(local, clock):
    job, runs = Gated(), []
    local.hook("import")(lambda: (runs.append(current_run()), job()))
    local.schedule("import")
    with job.running(local):
        for done in range(3):
            clock.advance(86400)
            assert len(stuck(local)) == 1
            runs[0].progress(done)
            wait_until(lambda: not stuck(local))
