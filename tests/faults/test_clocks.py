"""Hosts whose clocks disagree. SQLite has one host, and so one clock."""

import time

from tests.faults.matrix import SERVERS, cases

HOUR = 3600


@cases(
    ["mariadb-default-30", "mysql-lease-3600", "postgresql-default-3600"],
    stores=SERVERS,
    apart=[30, HOUR],
    where=lambda store, lock, apart: apart == HOUR or lock == "default",
)
def test_a_short_job_runs_once_and_never_early_whatever_the_hosts_clocks_say(stage, apart):
    hosts = [stage.worker(skew=skew) for skew in (-apart, 0, apart)]
    stage.schedule(seconds=0.001, every="2h")
    stage.schedule(delay="20m")
    stage.schedule(seconds=0.001, delay=1)

    stage.verify()
    for host in hosts:
        stage.let_try(host)
    offset = time.time() - time.monotonic()
    starts = stage.journal.find("start")
    assert sorted(start.number for start in starts) == [1, 3]
    assert all(start.at + offset > start.due - 0.05 for start in starts)
    assert all(abs(run.finished_at.timestamp() - time.time()) < 300 for run in stage.cron.runs())


@cases(["mariadb-lease", "postgresql-lease"], stores=SERVERS)
def test_a_lease_neither_lapses_early_nor_lasts_longer_for_a_host_an_hour_off(make_stage, store, lock):
    stage = make_stage(store, lock)
    stage.hooks = {"behind": {}, "ahead": {}}
    behind = stage.holder(hook="behind", skew=-HOUR, settings={"lease": 120})
    ahead = stage.holder(hook="ahead", skew=HOUR)
    stage.schedule(hook="behind")
    stage.let_try(stage.rival(skew=HOUR, hooks=["behind"]), after=1)
    assert stage.status_of(behind) == "running"
    stage.kill(stage.workers[-1])

    stage.kill(ahead.pid)
    stage.release(behind)
    stage.rival(skew=-HOUR)
    stage.verify()
    assert (stage.status_of(behind), stage.status_of(ahead)) == ("succeeded", "crashed")
