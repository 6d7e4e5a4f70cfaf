"""One watcher serves every run of a process."""

import sqlite3
import threading
from contextlib import closing

import sqlalchemy as sa

from scheduler import Progress, current_run
from scheduler.execution.current_run import state_of
from tests.support.waiting import wait_until


def test_short_runs_start_no_thread_for_their_timeout_or_progress(local, monkeypatch):
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda thread: (started.append(thread.name), start(thread)))
    local.hook("job", timeout="1h")(lambda: current_run().progress(1, 1))
    local.schedule_many("job", [{}] * 200)
    local.run_due()
    assert [run.progress for run in local.runs(limit=None)] == [Progress(1, 1)] * 200
    assert len(started) < 100


def test_a_write_that_waits_delays_no_deadline(make_cron, sqlite_url, caplog):
    cron = make_cron(sqlite_url)
    seen = []

    @cron.hook(timeout=1)
    def job():
        run = current_run()
        with closing(sqlite3.connect(sa.make_url(sqlite_url).database, timeout=30)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            run.progress(1)
            wait_until(lambda: "is stuck" in caplog.text, 20)  # Sooner than the write gives up.
            seen.append(state_of(run).reported)

    cron.schedule(job)
    cron.run_due()
    wait_until(lambda: cron.runs()[0].finished_at)
    assert (seen, cron.runs()[0].status) == ([None], "timed_out")
