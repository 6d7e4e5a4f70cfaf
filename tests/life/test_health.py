"""Health reads a run's verdict, as the alerts do."""

import pytest

from scheduler import current_run
from scheduler.app import services_of
from tests.life.jobs import Job, kinds, passes
from tests.support.health import execute
from tests.support.waiting import wait_until


@pytest.mark.parametrize("others_succeed", [False, True])
def test_runs_that_fail_after_a_cancel_are_no_failures(timed, others_succeed):
    @timed.hook()
    def mail():
        if current_run().key == "k":
            timed.cancel(mail, key="k")
            raise OSError

    for key in ["k"] * 3 + ["other"] * others_succeed:
        timed.schedule(mail, key=key)
        timed.run_due()
    assert ([run.verdict for run in timed.runs(status="failed")], kinds(timed)) == (["cancelled"] * 3, set())


def test_a_hook_whose_retries_are_all_replaced_is_still_failing(timed, clock):
    timed.hook("sync", retries=1, backoff="1h")(Job(OSError()))
    for _ in range(4):
        timed.schedule("sync", key="k", if_exists="replace")
        passes(timed, clock, 1, 1)
    assert kinds(timed) == {"failing"}


@pytest.mark.parametrize("failures", [0, 3])
def test_a_late_return_is_a_success(make_cron, store_url, failures):
    cron = make_cron(store_url, grace=30)

    @cron.hook(timeout=0.05)
    def mail():
        wait_until(lambda: cron.get_run(current_run().id).status == "timed_out")

    failing = make_cron(store_url)
    failing.hook("mail")(Job(OSError()))
    for process in [failing] * failures + [cron] * (1 if failures else 3):
        process.schedule("mail", key="k")
        process.run_due()
    assert (cron.runs()[0].verdict, kinds(cron)) == ("succeeded", set())


def test_a_crash_that_follows_a_cancel_is_no_finding(local):
    local.hook("mail")(Job(OSError()))
    local.schedule("mail")
    local.run_due()
    execute(local, services_of(local).store.tables.runs.update().values(status="crashed"))
    assert kinds(local) == {"crashed"}
    local.hook("sync", retries=1)(lambda: (local.cancel("sync"), 1 / 0))
    local.schedule("sync")
    local.run_due()
    execute(local, services_of(local).store.tables.runs.update().values(status="crashed"))
    assert [finding.hook for finding in local.health().findings] == ["mail"]
