"""The guard for other code."""

import asyncio
import time

import pytest

from scheduler import InvalidInput, LockBusy
from tests.support.waiting import wait_until


def test_a_lock_excludes_its_name_and_is_freed_by_an_exception(cron, make_cron, store_url):
    other = make_cron(store_url)
    with pytest.raises(ZeroDivisionError), cron.lock("deploy") as guard:
        for each in (cron, other):
            with pytest.raises(LockBusy, match=r"'deploy' is held by .*pid"), each.lock("deploy", wait=0.1):
                pass
        with other.lock("Deploy"):
            assert not guard.cancelled
        raise ZeroDivisionError
    with other.lock("deploy"):
        pass


def test_a_hooks_name_takes_every_slot_of_its_lock_even_from_a_stranger(cron, make_cron, store_url):
    cron.hook("job", lock_name="shared", concurrency=3)(lambda: None)
    cron.run_due()
    cron.schedule("job")
    with make_cron(store_url).lock("job"):
        assert cron.run_due().busy == ("job",)
    assert cron.run_due().ran == 1


def test_hooks_with_one_lock_name_do_not_run_together(cron, make_cron, store_url, latch, background):
    other = make_cron(store_url)
    cron.hook("export", every="hourly", lock_name="catalogue")(latch)
    other.hook("import", every="hourly", lock_name="catalogue")(lambda: None)
    background(cron.run_due)
    latch.wait()
    assert other.run_due().busy == ("import",)


def test_a_backlog_gives_way_to_somebody_who_waits(cron, make_cron, store_url, background):
    cron.hook("job")(lambda: time.sleep(0.1))
    cron.schedule_many("job", [{}] * 1000)
    passing = background(cron.run_due)
    wait_until(cron.runs)
    with make_cron(store_url).lock("job", wait=60):
        assert cron.runs(status="running") == []
        assert cron.cancel("job") > 0
    passing.result(60)


def test_an_exclusive_function_is_skipped_while_busy(local):
    @local.exclusive("report")
    def report(n):
        return n, n and report(n - 1)

    @local.exclusive("report")
    async def report_async():
        return "ran", await asyncio.to_thread(report, 0)

    assert report(1) == (1, None)
    assert asyncio.run(report_async()) == ("ran", None)
    assert report(0) == (0, 0)


def test_a_body_that_would_run_after_its_lock_is_freed_is_refused(local):
    ran, exclusive = [], local.exclusive("report")

    def rows():
        yield ran.append("generator")

    async def async_rows():
        yield ran.append("async generator")

    async def report():
        ran.append("coroutine")

    async def forgets_to_await():
        return report()

    for generator in (rows, async_rows):
        with pytest.raises(InvalidInput, match="is a generator"):
            exclusive(generator)
    for lazy in (rows, async_rows, report):
        with pytest.raises(InvalidInput, match="returned a"):
            exclusive(lambda make: make())(lazy)
    with pytest.raises(InvalidInput, match="returned a coroutine"):
        asyncio.run(exclusive(forgets_to_await)())
    assert ran == []


def test_an_object_whose_call_is_async_is_guarded_while_it_is_awaited(local):
    class Report:
        async def __call__(self):
            return "ran", await asyncio.to_thread(local.exclusive("report")(lambda: "overlapped"))

    assert asyncio.run(local.exclusive("report")(Report())()) == ("ran", None)


def test_once_per_admits_one_call_a_period_despite_jitter(make_cron, store_url, clock):
    calls, start = [], clock()
    workers = [make_cron(store_url, clock=clock).exclusive("report", once_per="1m")(calls.append) for _ in range(2)]
    for minute, jitter in enumerate([2, -1, 0.5, 0]):
        for offset, worker in zip([0, 25], workers, strict=True):
            clock.set(start + 60 * minute + jitter + offset)
            worker((minute, offset))
    assert calls == [(minute, 0) for minute in range(4)]
