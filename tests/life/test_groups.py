"""`schedule_many(…, then=)`."""

import asyncio
from dataclasses import astuple

import pytest
import sqlalchemy as sa

from scheduler import InvalidInput, Snooze, call, current_run
from tests.life.jobs import Job, passes
from tests.support.health import rows

DAY = 86400

WORKER = """
import os
from scheduler import Scheduler, current_run

cron = Scheduler(os.environ["STORE"], lease=60, heartbeat=0.2, grace=0.5)

@cron.hook(concurrency=4, retries=3, backoff=0)
def invoice(number):
    if number == int(os.environ["FATAL"]) and current_run().attempt == 1:
        os.kill(os.getpid(), 9)

@cron.hook(keep_result=True)
def summary():
    return [current_run().group.succeeded, len(cron.runs(invoice, status="succeeded", limit=None))]

while not cron.runs(summary, status="succeeded"):
    cron.run_due()
"""


@pytest.fixture
def summaries(timed):
    """What each run of the hook "summary" saw: its argument, then total, succeeded, failed, cancelled and expired."""
    seen = []
    timed.hook("summary")(lambda month=None: seen.append((month, *astuple(current_run().group)[:5])))
    return seen


def members(*keys):
    return [{"args": [key], "key": key} for key in keys]


def test_the_summary_follows_once_however_its_members_end(timed, clock, summaries):
    @timed.hook(retries=1, backoff=[60], expires="1h")
    def invoice(kind):
        assert current_run().group is None
        if kind == "snoozes" and clock() == began:
            raise Snooze(60)
        assert kind not in ("fails", "retry is cancelled") and (kind, current_run().attempt) != ("recovers", 1)

    began, kinds = clock(), ["fails", "recovers", "snoozes", "cancelled", "replaced", "retry is cancelled"]
    events = [{"args": ["plain"]}, {"args": ["expires"], "at": began - DAY}, *members(*kinds)]
    assert timed.schedule_many(invoice, events, then="summary") == 8
    timed.cancel(invoice, key="cancelled")
    timed.schedule(invoice, ["other"], key="replaced", delay="9d", if_exists="replace")
    timed.run_due()
    timed.cancel(invoice, key="retry is cancelled")
    passes(timed, clock, 2, 1)
    assert timed.events("summary") == summaries == []
    passes(timed, clock, 1, 60)
    assert len(timed.events("summary")) == 1
    passes(timed, clock, 2, 1)
    assert (summaries, rows(timed, "members")) == ([(None, 8, 3, 1, 3, 1)], [])


def test_a_retry_by_hand_counts_only_before_the_summary(timed, clock, summaries):
    timed.hook("invoice")(job := Job(OSError()))
    timed.schedule_many("invoice", [{}, {}, {"delay": 60}], then="summary")
    timed.run_due()
    job.error = None
    timed.retry(1)
    passes(timed, clock, 1, 60)
    timed.retry(2)
    passes(timed, clock, 2, 1)
    assert (summaries, len(job.done)) == ([(None, 3, 2, 1, 0, 0)], 3)


def test_an_empty_group_fires_at_once_and_with_the_callers_transaction(timed, store_url, summaries):
    timed.hook("report")(report := lambda month: None)
    timed.events()
    with sa.create_engine(store_url, poolclass=sa.NullPool).connect() as caller:
        for end in (caller.rollback, caller.commit):
            timed.schedule_many("invoice", [], then=call(report, "May"), connection=caller)
            timed.schedule_many("invoice", [{}, *members("a")], then="summary", connection=caller)
            end()
    assert sorted((event.hook, event.args) for event in timed.events())[1:] == [("invoice", ["a"]), ("report", ["May"])]
    timed.cancel("invoice")
    timed.run_due()
    assert summaries == [(None, 2, 0, 0, 2, 0)]


def test_a_one_off_that_keeps_its_key_joins_the_group(timed, clock, summaries):
    timed.hook("invoice", retries=1, backoff=[60])(job := Job(OSError()))
    timed.schedule("invoice", key="retried")
    timed.run_due()
    job.error = None
    timed.schedule("invoice", key="recurs", every="1d", delay="1d")
    for added in (1, 0):
        assert (
            asyncio.run(timed.aschedule_many("invoice", members("retried", "recurs", "new"), then="summary")) == added
        )
    passes(timed, clock, 2, 1)
    assert summaries == []
    passes(timed, clock, 2, 60)
    assert (summaries, len(job.done)) == ([(None, 2, 2, 0, 0, 0)] * 2, 2)


def test_a_group_outlasts_its_members_history_and_is_then_pruned(timed, clock, summaries):
    timed.hook("invoice")(Job())
    timed.schedule_many("invoice", [{}, {}, {"delay": "70d"}], then="summary")
    passes(timed, clock, 9, 10 * DAY)
    assert (summaries, len(rows(timed, "groups"))) == ([(None, 3, 3, 0, 0, 0)], 1)
    timed.schedule("invoice", every="1d")  # Housekeeping waits for something to do.
    passes(timed, clock, 4, 10 * DAY)
    assert rows(timed, "groups") == []


@pytest.mark.parametrize(("events", "then", "cause"), [([{"every": 5}], "summary", "recurs"), ([{}], print, "then")])
def test_a_group_that_could_not_end_is_refused(local, events, then, cause):
    with pytest.raises(InvalidInput, match=cause):
        local.schedule_many("invoice", events, then=then)
    assert local.events() == []


def test_several_workers_and_a_kill_make_one_summary(cron, store_url, spawn):
    cron.schedule_many("invoice", [{"args": [number]} for number in range(60)], then="summary")
    workers = [spawn(WORKER, env={"STORE": store_url, "FATAL": "50"}) for _ in range(3)]
    assert sorted(worker.wait(120) for worker in workers) == [-9, 0, 0]
    assert ([run.result for run in cron.runs("summary")], cron.events()) == ([[60, 60]], [])


def test_a_summary_does_not_wait_for_the_event_that_replaced_a_member(timed, summaries):
    timed.schedule_many("invoice", [{"key": "k"}], then="summary")
    timed.schedule("invoice", key="k", delay="1d", if_exists="replace")
    timed.run_due()
    assert summaries == [(None, 1, 0, 0, 1, 0)]
