"""Retries, timeouts, expiry, concurrency, pauses and listeners."""

import asyncio
import threading
from datetime import UTC, datetime

import pytest
import sqlalchemy as sa

from scheduler import InvalidInput, current_run
from scheduler.app import services_of
from tests.support.waiting import wait_until


def fail(*args):
    raise ValueError("no luck")


def test_retries_back_off_and_leave_the_schedule_alone(timed, clock):
    timed.hook("job", retries=2, backoff="1m")(fail)
    start = clock()
    timed.schedule("job", [7], every="daily", key="k")
    for attempt, delay in [(2, 60), (3, 120)]:
        timed.run_due()
        retry, _ = timed.events()
        assert (retry.attempt, retry.args, retry.key, retry.recurrence) == (attempt, [7], "k", None)
        assert delay <= retry.due_at.timestamp() - clock() <= delay * 1.25
        clock.advance(delay * 1.25)
    timed.run_due()
    assert [run.attempt for run in timed.runs(status="failed")] == [3, 2, 1]
    assert [event.due_at.timestamp() for event in timed.events()] == [start + 86400]


def test_backoff_is_jittered_and_capped(local):
    local.hook("job", retries=1000, backoff="1m")(fail)
    delays = {services_of(local).registry.hooks["job"].retry_delay(1000) / 3600e6 for _ in range(20)}
    assert len(delays) > 1
    assert all(6 <= delay <= 7.5 for delay in delays)


@pytest.mark.parametrize("which", [{}, {"key": "k"}, {"args": [7]}])
def test_a_retry_never_brings_back_what_was_cancelled(timed, which):
    @timed.hook("job", retries=5, backoff=0)
    def job(n):
        if current_run().attempt == 2:
            timed.cancel(job, **which)
        fail()

    timed.schedule(job, [7], key="k")
    assert [timed.run_due().failed for _ in range(3)] == [1, 1, 0]
    timed.schedule(job, [7], key="k")
    timed.run_due()
    assert timed.cancel(job, **which) == 1
    assert timed.events() == []


def test_a_cancel_that_commits_after_the_failure_still_stops_the_retry(make_cron, server_url, latch, background):
    cron, engine = make_cron(server_url), sa.create_engine(server_url, poolclass=sa.NullPool)
    cron.hook("job", retries=1, backoff=0)(lambda: latch() or fail())
    cron.schedule("job")
    passing = background(cron.run_due)
    latch.wait()
    with engine.begin() as connection:
        cron.cancel("job", connection=connection)
        latch.opened.set()
        assert passing.result(60).failed == 1
    assert (cron.events(), cron.run_due().ran) == ([], 0)


def test_a_pending_retry_holds_its_key(timed):
    timed.hook("job", retries=1)(fail)
    timed.schedule("job", [1], key="k")
    timed.run_due()
    assert timed.schedule("job", [2], key="k").attempt == 2
    replacement = timed.schedule("job", [3], key="k", if_exists="replace")
    assert timed.events() == [replacement]


def test_a_run_can_be_retried_on_request_and_asking_twice_is_harmless(local):
    local.hook("job")(fail)
    local.schedule("job", [7])
    local.run_due()
    assert local.events() == []
    assert local.retry(1) == local.retry(1)
    local.run_due()
    assert [(run.attempt, run.args) for run in local.runs()] == [(2, [7]), (1, [7])]
    with pytest.raises(InvalidInput, match="no run 9"):
        local.retry(9)


@pytest.mark.parametrize("succeeds", [True, False])
def test_a_hung_job_is_recorded_and_reported_but_never_overlapped(cron, make_cron, store_url, latch, succeeds):
    other, heard = make_cron(store_url), []
    for each in (cron, other):
        each.hook("job", timeout=0.1, retries=1, backoff="1h")(lambda: latch() or succeeds or fail())
    cron.on("timed_out")(heard.append)
    cron.schedule_many("job", [{}, {}])
    summary = cron.run_due()
    assert (summary.stuck, summary.timed_out) == (("job",), 1)
    (run,) = wait_until(lambda: cron.runs(status="timed_out"))
    assert run.finished_at is None
    assert other.run_due().busy == ("job",)
    assert len(cron.events()) == 1
    latch.opened.set()
    wait_until(lambda: not services_of(cron).dispatcher.stuck_runs)
    cron.stop()
    assert [(run.status, run.finished_at is None) for run in cron.runs()] == [("timed_out", False)]
    assert [event.attempt for event in cron.events()] == ([1] if succeeds else [1, 2])
    assert [told.id for told in wait_until(lambda: heard)] == [run.id]


def test_a_timeout_reaches_a_job_inside_its_own_fenced_transaction(make_cron, store_url):
    cron, heard = make_cron(store_url, grace=30), []
    cron.on("timed_out")(heard.append)

    @cron.hook("job", every="hourly", timeout=0.3)
    def job():
        with sa.create_engine(store_url, poolclass=sa.NullPool).begin() as connection:
            current_run().fence(connection)
            wait_until(lambda: current_run().cancelled)

    assert cron.run_due().timed_out == 1
    assert cron.runs()[0].status == "timed_out"
    assert len(wait_until(lambda: heard)) == 1


def test_an_async_job_is_cancelled_and_keeps_its_hook_until_it_has_cleaned_up(make_cron, sqlite_url):
    cron, seen = make_cron(sqlite_url, grace=30), []

    @cron.hook("job", every="hourly", timeout=0.1, retries=1)
    async def job():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.2)
            seen.append(cron.runs()[0].finished_at)

    assert cron.run_due().timed_out == 1
    assert seen == [None]
    assert cron.events()[0].attempt == 2


def test_a_late_occurrence_expires_and_the_next_is_due(timed, clock):
    ran = []
    timed.hook("newsletter", crontab="0 7 * * *", expires="3h", retries=1)(lambda: ran.append(current_run().missed))
    for day, hour, expired in [(1, 6, 0), (1, 18, 1), (4, 8, 0)]:
        clock.set(datetime(2025, 7, day, hour, tzinfo=UTC).timestamp())
        assert timed.run_due().expired == expired
        assert [event.due_at.day for event in timed.events()] == [day + (hour > 7)]
    assert [run.status for run in timed.runs()] == ["succeeded", "expired"]
    assert ran == [2]


def test_concurrency_fills_its_slots_and_no_more(make_cron, store_url, latch, background):
    cron, other = make_cron(store_url, threads=8), make_cron(store_url)
    for each in (cron, other):
        each.hook("job", concurrency=8)(latch)
    cron.schedule_many("job", [{"args": [n]} for n in range(40)])
    passing = background(cron.run_due)
    latch.wait(8)
    assert other.run_due().busy == ("job",)
    assert len(cron.runs()) == 8
    latch.opened.set()
    assert passing.result(60).succeeded == 40
    assert sorted(run.args[0] for run in cron.runs()) == list(range(40))


def test_concurrency_never_runs_one_event_beside_itself_or_its_retry(timed, clock, latch, background):
    timed.hook("job", concurrency=4, retries=1, backoff=0)(lambda: latch() if current_run().attempt > 1 else fail())
    timed.schedule("job", every="1m")
    timed.run_due()
    passing = background(timed.run_due)
    latch.wait()
    clock.advance(60)
    assert timed.run_due().ran == 0
    latch.opened.set()
    passing.result(60)
    assert timed.run_due().ran == 1


def test_a_pause_holds_on_every_host(cron, make_cron, store_url):
    cron.hook("job", every="hourly")(lambda: None)
    make_cron(store_url).pause("job")
    assert (cron.run_due().ran, len(cron.events())) == (0, 1)
    make_cron(store_url).resume("job")
    assert cron.run_due().ran == 1


def test_a_pause_in_mid_drain_keeps_the_events_that_were_read_ahead(cron, make_cron, store_url):
    other = make_cron(store_url)
    cron.hook("job")(lambda n: n == 4 and other.pause("job"))
    cron.schedule_many("job", [{"args": [n]} for n in range(10)])
    assert (cron.run_due().succeeded, len(cron.events())) == (5, 5)
    assert {run.status for run in cron.runs()} == {"succeeded"}
    other.resume("job")
    assert (cron.run_due().succeeded, len(cron.events())) == (5, 0)


def test_a_slow_or_failing_listener_delays_and_harms_nothing(local, latch, caplog):
    heard, done = [], threading.Event()
    local.hook("job")(lambda n: 1 / n)
    local.on("succeeded")(latch)
    local.on("succeeded")(fail)
    local.on("running")(heard.append)

    @local.on("Failed")
    async def alert(run):
        assert "ZeroDivisionError" in run.error
        done.set()

    local.schedule_many("job", [{"args": [n]} for n in (1, 2, 0)])
    summary = local.run_due()
    assert (summary.succeeded, summary.failed) == (2, 1)
    assert done.wait(60)
    wait_until(lambda: len(heard) == 3 and "listener failed" in caplog.text)
