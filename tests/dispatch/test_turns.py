"""A backlog, a slow hook or a blocked lock name never keeps other due work from a free thread."""

import time

import pytest

from tests.support.waiting import wait_until


def _add_backlog(cron, hook, ran, **options):
    """More than two threads can run while a test waits."""
    cron.hook(hook, concurrency=2)(lambda: (ran.append(hook), time.sleep(0.05)))
    cron.schedule_many(hook, [options] * 2000)


@pytest.mark.parametrize("priority", [10, 0])
def test_a_hook_that_is_due_every_second_runs_beside_backlogs_that_could_fill_every_thread(
    make_cron, sqlite_url, priority
):
    cron, ran = make_cron(sqlite_url, threads=2), []
    for hook in ("mail", "sync"):
        _add_backlog(cron, hook, ran, priority=priority)
    cron.hook("pulse")(lambda: ran.append("pulse"))
    cron.start()
    wait_until(lambda: ran)
    cron.schedule("pulse", every=1)

    wait_until(lambda: ran.count("pulse") >= 2)
    assert cron.events("mail", limit=1)
    assert cron.events("sync", limit=1)


def test_more_backlogs_than_threads_all_get_turn_after_turn(make_cron, sqlite_url):
    cron, ran, hooks = make_cron(sqlite_url, threads=1), [], ["first", "second", "third"]
    for hook in hooks:
        _add_backlog(cron, hook, ran)
    cron.start()
    wait_until(lambda: all(ran.count(hook) > 4 for hook in hooks), message=lambda: ran)


def test_the_events_that_wait_behind_a_slow_run_take_no_thread(make_cron, sqlite_url, latch):
    cron, ran = make_cron(sqlite_url, threads=2), []
    cron.hook("slow")(latch)
    cron.hook("quick")(ran.append)
    cron.schedule_many("slow", [{}] * 10)
    cron.start()
    latch.wait()
    cron.schedule_many("quick", [{"args": [number]} for number in range(10)])

    wait_until(lambda: ran == list(range(10)))
    assert len(cron.events("slow")) == 9


def test_a_long_line_for_a_held_name_keeps_no_event_of_its_hook_from_the_only_thread(make_cron, store_url):
    cron, ran = make_cron(store_url, threads=1), []
    cron.hook("sync")(ran.append)
    cron.schedule_many("sync", [{"args": ["blocked"], "lock_name": "customer:1", "priority": 0}] * 600)
    cron.schedule("sync", ["named"], lock_name="customer:2")
    cron.schedule("sync", ["plain"])
    with make_cron(store_url).lock("customer:1"):
        cron.run_due()
    assert ran == ["named", "plain"]
