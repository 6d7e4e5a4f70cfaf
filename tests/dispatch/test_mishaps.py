"""Everyday mishaps around a run, none of which may lose an event or a listener's call."""

import logging
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import click
import pytest

from scheduler import current_run
from scheduler.dispatch.commit import Commits
from scheduler.errors import StoreUnavailable
from scheduler.guard.held_slot import HeldSlot
from scheduler.guard.holder import Holder
from scheduler.store.claims import Claims
from scheduler.system.forks import PerProcess
from tests.cli.commands import write_app
from tests.support.waiting import wait_until


def test_a_claimed_event_runs_although_the_run_before_it_cannot_be_reported(make_cron, sqlite_url, spawn, tmp_path):
    source = """
        import os
        @cron.hook()
        def job():
            os.dup2(os.open("/dev/full", os.O_WRONLY), 1)  # The disk that the output goes to has filled up.
    """
    write_app(tmp_path, sqlite_url, source)
    cron = make_cron(sqlite_url)
    cron.schedule_many("job", [{}] * 3)
    spawn(["hookcron", "event", "run", "--due-now"]).wait(60)
    statuses = [run.status for run in cron.runs()]
    assert set(statuses) == {"succeeded"}
    assert len(statuses) + len(cron.events()) == 3


def test_a_claimed_event_runs_although_no_thread_can_start_to_watch_its_timeout(local, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    @local.hook(timeout="1h")
    def job():
        monkeypatch.setattr(threading.Thread, "start", refuse)

    local.schedule_many(job, [{}] * 2)
    local.run_due()
    monkeypatch.undo()
    local.run_due()
    assert [run.status for run in local.runs()] == ["succeeded"] * 2


def test_a_listener_is_called_once_the_store_is_back(make_cron, make_database, make_proxy, latch, caplog):
    url = make_database("postgresql")
    proxy, heard = make_proxy(url), []
    cron = make_cron(proxy.url_for(url))
    cron.hook("job")(lambda number: None)
    cron.on("succeeded")(lambda run: (heard.append(run.args), latch()))
    cron.schedule_many("job", [{"args": [1]}, {"args": [2]}])
    cron.run_due()
    latch.wait()
    proxy.cut()
    latch.opened.set()
    wait_until(lambda: "listener" in caplog.text)
    proxy.restore()
    wait_until(lambda: heard == [[1], [2]], 10)


def test_passes_go_on_after_the_clock_steps_back(spawn, sqlite_url):
    source = f"""
        import datetime, threading, time

        class Shifted(datetime.datetime):
            @classmethod
            def now(cls, tz=None):
                return cls.fromtimestamp(time.time(), tz)

        datetime.datetime = Shifted
        from scheduler import Scheduler
        from tests.faults.tampering import shift_clock

        cron, ran = Scheduler({sqlite_url!r}), threading.Semaphore(0)
        cron.hook("job")(lambda: ran.release())
        cron.start(0.05)
        for step in range(4):
            if step == 1:
                shift_clock(-3600)
            cron.schedule("job")
            assert ran.acquire(timeout=10)
    """
    assert spawn(source).wait(60) == 0


def test_a_backlog_of_large_events_is_not_held_in_memory_at_once(cron):
    seen = []
    cron.hook("job")(lambda number, text="": seen.append((number, len(text))))
    sizes = [0 if number % 5 == 0 else 900_000 for number in range(30)]
    for number, size in enumerate(sizes):
        cron.schedule("job", [number], kwargs={"text": "x" * size})
    tracemalloc.start()
    try:
        cron.run_due()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert seen == list(enumerate(sizes))
    assert peak < sum(sizes) * 0.75


def test_a_large_event_that_is_put_off_in_mid_drain_does_not_run(local):
    @local.hook()
    def job(text):
        local.schedule(job, ["x" * 10_000], key="large", delay="1h", if_exists="replace")

    local.schedule(job, ["first"])
    local.schedule(job, ["x" * 10_000], key="large")
    assert local.run_due().ran == 1


def test_an_event_that_expires_behind_earlier_runs_says_so(timed, clock, caplog):
    @timed.hook(expires="5m")
    def job(first):
        if first:
            timed.schedule(job, [False])  # For a later pass.
            clock.advance(600)

    timed.schedule_many(job, [{"args": [True]}, {"args": [False]}])
    timed.run_due()
    timed.run_due()
    behind = "Not started within 5 minutes: it waited behind earlier runs of its hook."
    assert [run.error for run in timed.runs(status="expired")] == [behind] * 2
    assert behind in caplog.text

    timed.schedule(job, [False])
    clock.advance(600)
    timed.run_due()
    assert "no trigger came" in timed.runs()[0].error


def test_an_event_that_expires_for_want_of_a_thread_says_so(make_cron, sqlite_url, clock):
    cron = make_cron(sqlite_url, clock=clock, threads=1)
    cron.hook("slow")(lambda: clock.advance(600))
    cron.hook("job", expires="5m")(lambda: None)
    cron.schedule("slow")
    clock.advance(1)
    cron.schedule("job")
    cron.run_due()
    assert "a free thread" in cron.runs("job")[0].error


async def exit_in_a_coroutine():
    sys.exit(0)


@pytest.mark.parametrize(
    ("first", "status"),
    [
        (lambda: sys.exit(0), "succeeded"),
        (lambda: sys.exit(), "succeeded"),
        (lambda: click.Command("script").main([]), "succeeded"),
        (exit_in_a_coroutine, "succeeded"),
        (lambda: sys.exit(1), "failed"),
        (lambda: sys.exit(""), "failed"),
    ],
)
def test_exiting_with_status_0_is_a_return(local, caplog, first, status):
    later = []
    local.hook("job")(first)
    local.hook("job", priority=20)(lambda: later.append(current_run().id))
    local.on("succeeded")(lambda run: sys.exit(0))
    local.schedule("job")
    local.run_due()
    assert (local.runs()[0].status, bool(later)) == (status, status == "succeeded")
    assert any(record.levelno == logging.ERROR for record in caplog.records) == (status == "failed")


def test_threads_that_make_the_first_call_together_build_one_value():
    built, together = [], threading.Barrier(4)

    def build():
        built.append(object())
        time.sleep(0.05)  # The others arrive meanwhile.
        return built[-1]

    value = PerProcess(build)
    with ThreadPoolExecutor(4) as pool:
        got = set(pool.map(lambda _: (together.wait(), value.get())[1], range(4)))
    assert [*got] == built


def test_a_claim_that_was_found_does_not_start_if_the_store_is_then_lost_for_long(make_cron, sqlite_url, monkeypatch):
    cron, calls = make_cron(sqlite_url, heartbeat=0.5, lease=1, grace=1), []

    @cron.hook(concurrency=2)
    def job(number):
        calls.append(number)
        monkeypatch.undo()  # Or its end would be sent for minutes before the test fails.

    cron.schedule_many("job", [{"args": [1]}, {"args": [2]}])
    commit, find, is_whole = Claims.finish_and_claim, Commits._find_claims, HeldSlot.is_whole

    def lost(*args):
        raise StoreUnavailable("the connection was lost")

    def commit_with_no_answer(*args):
        commit(*args)
        monkeypatch.setattr(HeldSlot, "is_whole", lambda slot: slot.key.slot == 0 and is_whole(slot))
        lost()

    def find_only_once(*args):
        try:
            return find(*args)
        finally:
            monkeypatch.setattr(Holder, "connection", lost)

    monkeypatch.setattr(Claims, "finish_and_claim", commit_with_no_answer)
    monkeypatch.setattr(Commits, "_find_claims", find_only_once)
    summary = cron.run_due()
    assert (calls, summary.crashed) == ([], 2)
