"""Once and alone, between real processes, judged by a record that the jobs keep themselves."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import sqlalchemy as sa

from tests.support.racing import race
from tests.support.waiting import wait_until

COMMON = """
import time
from scheduler import Scheduler
from scheduler.app import services_of
from scheduler.store.runs import RunFilter

def set_up(url, note, seconds=0.001, **policies):
    cron = Scheduler(url, threads=8)
    @cron.hook("job", **policies)
    def job(n):
        note("start", n)
        time.sleep(seconds)
        note("end", n)
    return cron, job

def drain(cron, total):
    while services_of(cron).store.runs.count(RunFilter()) < total:
        assert not cron.run_due().errors
        time.sleep(0.05)
"""
GUARDED = """
def main(url, number, note):
    cron, job = set_up(url, note)
    for n in range(number, 400, 8):
        cron.schedule(job, [n])
        if n % 5 == 0:
            assert not cron.run_due().errors
    drain(cron, 400)
"""
NAIVE = """
def main(url, number, note):
    cron, job = set_up(url, note)
    for n in range(number, 80, 8):
        cron.schedule(job, [n])
    barrier.wait()
    while events := cron.events(limit=1):
        job(*events[0].args)
        cron.cancel(job, args=events[0].args)
"""
RUNNERS_AND_WRITERS = """
def main(url, number, note):
    cron, job = set_up(url, note, 0)
    if number >= 8:
        while not cron.events("done", limit=8)[7:]:
            assert not cron.run_due().errors
            time.sleep(0.1)
        return drain(cron, 1000)
    for n in range(number, 1000, 8):
        cron.schedule(job, [n], key=str(n) if n % 2 else None)
        if n % 25 == 0:
            cron.schedule(job, [-1], delay="1h", key="contested", if_exists="replace")
            cron.cancel(job, key="contested")
    cron.schedule("done")
"""
CONCURRENT = """
def main(url, number, note):
    cron, job = set_up(url, note, 0.05, concurrency=3)
    cron.schedule_many(job, [{"args": [n]} for n in range(number, 120, 4)])
    drain(cron, 120)
"""


def starts(record):
    return Counter(n for what, n in record if what == "start")


def most_at_once(record):
    now = most = 0
    for what, _ in record:
        now += 1 if what == "start" else -1
        most = max(most, now)
    return most


def test_eight_processes_run_400_events_once_and_alone(cron, store_url, spawn, tmp_path):
    record = race(spawn, tmp_path, COMMON + GUARDED, store_url, processes=8)
    assert starts(record) == Counter(range(400))
    assert most_at_once(record) == 1
    runs = cron.runs(limit=None)[::-1]
    assert [run.status for run in runs] == ["succeeded"] * 400
    assert all(earlier.finished_at <= later.started_at for earlier, later in pairwise(runs))


def test_the_same_race_without_the_dispatcher_repeats_events(store_url, spawn, tmp_path):
    record = race(spawn, tmp_path, COMMON + NAIVE, store_url, processes=8)
    assert max(starts(record).values()) > 1


def test_eight_runners_and_eight_writers_see_no_deadlock(store_url, spawn, tmp_path):
    record = race(spawn, tmp_path, COMMON + RUNNERS_AND_WRITERS, store_url, processes=16)
    assert starts(record) == Counter(range(1000))
    assert most_at_once(record) == 1


def test_concurrency_is_a_bound_across_processes(store_url, spawn, tmp_path):
    record = race(spawn, tmp_path, COMMON + CONCURRENT, store_url, processes=4)
    assert starts(record) == Counter(range(120))
    assert 1 < most_at_once(record) <= 3


@pytest.mark.parametrize("server_url", ["mariadb", "mysql"], indirect=True)
def test_writers_that_wait_for_a_key_outlast_the_deadlock_that_its_rollback_causes(
    make_cron, server_url, database_server
):
    cron, engine = make_cron(server_url), sa.create_engine(server_url, poolclass=sa.NullPool)
    waiting = "SELECT 1 FROM information_schema.processlist WHERE db = %s AND info LIKE 'INSERT%%'"
    with ThreadPoolExecutor(4) as pool, engine.connect() as connection:
        cron.schedule("job", key="k", connection=connection)
        writers = [pool.submit(cron.schedule, "job", key="k") for _ in range(4)]
        wait_until(lambda: len(database_server.admin(waiting, [engine.url.database])) == 4)
        connection.rollback()
    assert [writer.result().id for writer in writers] == [event.id for event in cron.events()] * 4
