"""The hooks of one process share a connection and its commits. One's trouble must not become another's."""

import sqlite3
import threading
import time

import sqlalchemy as sa

from scheduler import LockUnavailable
from scheduler.app import services_of
from scheduler.locks import HeldLock, Lock
from tests.support.waiting import wait_until


class OddLock(Lock):
    """A user's own lock. It fails for one name, and is slow to release another."""

    def acquire(self, name, ttl):
        if name == "broken":
            raise LockUnavailable("this one cannot be opened")
        return OddHeldLock(0.5 if name == "slow" else 0)


class OddHeldLock(HeldLock):
    def __init__(self, seconds):
        self.seconds = seconds

    def renew(self):
        return True

    def release(self):
        time.sleep(self.seconds)


def test_a_lock_that_fails_for_one_hook_stops_no_other(make_cron, sqlite_url):
    cron = make_cron(sqlite_url, lock=OddLock())
    for hook in ("broken", "sound"):
        cron.hook(hook)(print)
        cron.schedule(hook)
    summary = cron.run_due()
    assert (summary.succeeded, summary.errors) == (1, ("this one cannot be opened",))
    assert [event.hook for event in cron.events()] == ["broken"]


def test_a_backlog_that_gave_way_goes_on_although_the_process_was_busy_meanwhile(make_cron, sqlite_url, background):
    cron, locked = make_cron(sqlite_url, lock=OddLock()), threading.Event()
    cron.hook("job")(lambda: locked.is_set() or time.sleep(0.05))
    cron.hook("slow")(lambda: locked.wait(60))
    cron.schedule_many("job", [{}] * 200)
    cron.schedule("slow")
    passing = background(cron.run_due)
    wait_until(lambda: cron.runs("job"))
    with cron.lock("job", wait=60):
        locked.set()
    assert passing.result(60).errors == ()


def test_a_hook_is_not_busy_for_having_once_waited_for_a_name(local, latch):
    local.hook("long")(latch)
    local.hook("job")(print)
    local.schedule("long")
    local.schedule("job", [1], lock_name="customer")
    local.schedule("job", [2])
    with local.lock("customer"):
        services_of(local).dispatcher.trigger()
        latch.wait()
        wait_until(lambda: local.runs("job", status="succeeded"))
    assert local.run_due().succeeded == 1


def test_a_start_counts_against_the_rate_from_its_commit_however_long_that_waited(make_cron, sqlite_url):
    cron, starts, freed = make_cron(sqlite_url), [], []

    @cron.hook(rate="3/s")
    def job():
        starts.append(time.monotonic())
        if len(starts) == 1:
            writer = sqlite3.connect(sa.make_url(sqlite_url).database, check_same_thread=False, timeout=60)
            writer.execute("BEGIN IMMEDIATE")
            threading.Timer(1.2, lambda: (freed.append(time.monotonic()), writer.close())).start()

    cron.schedule_many(job, [{}] * 5)
    assert cron.run_due(budget=60).succeeded == 5
    assert starts[4] - freed[0] > 0.9  # The second start committed after that, however late its callback began.


def test_an_event_that_is_asked_for_twice_at_once_runs_once(cron):
    cron.hook("job", concurrency=2)(print)
    event = cron.schedule("job")
    assert services_of(cron).dispatcher.run_now([event, event]).ran == len(cron.runs()) == 1
