import asyncio
import contextvars
import gc
import logging
import os
import threading
import time
import weakref

import pytest

from scheduler import ConfigurationError, RunLogFilter, Scheduler, current_run
from scheduler.app import services_of
from scheduler.execution.current_run import state_of
from tests.support.waiting import wait_until


def test_due_events_run_in_order_and_are_recorded(timed, clock):
    seen = []
    timed.hook("job")(lambda n, unit: seen.append((n, unit, current_run().id)))
    for n, seconds in enumerate([0, -20, 1, -10]):
        timed.schedule("job", [n], {"unit": "kg"}, at=clock() + seconds)
    assert timed.run_due().succeeded == 3
    runs = timed.runs()[::-1]
    assert seen == [(n, "kg", run.id) for n, run in zip([1, 3, 0], runs, strict=True)]
    first = runs[0]
    assert (first.status, first.args, first.attempt, first.pid, first.error) == ("succeeded", [1], 1, os.getpid(), None)
    assert (first.started_at - first.due_at).total_seconds() == 20
    assert [event.args for event in timed.events()] == [[2]]


def test_overdue_occurrences_collapse_and_the_grid_stays(timed, clock):
    timed.hook("job")(lambda: None)
    start = clock()
    timed.schedule("job", every="hourly")
    clock.advance(3 * 3600 + 500)
    assert [timed.run_due().ran, timed.run_due().ran] == [1, 0]
    assert timed.runs()[0].missed == 3
    assert timed.events()[0].due_at.timestamp() == start + 4 * 3600


def test_callbacks_run_by_priority_with_arguments_of_their_own(local):
    seen = []

    @local.hook("job", priority=20)
    async def last(items):
        seen.append(("last", items, current_run().hook))

    local.hook("job")(lambda items: seen.append(("middle", items, current_run().hook)))
    local.hook("job", priority=-1)(lambda items: items.clear())
    local.schedule(last, [[1]])
    local.run_due()
    assert seen == [("middle", [1], "job"), ("last", [1], "job")]


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("error", [ValueError("bad"), SystemExit(3), KeyboardInterrupt(), asyncio.CancelledError()])
def test_whatever_a_callback_raises_the_schedule_goes_on(local, clock, caplog, error, asynchronous):
    def plain():
        raise error

    async def coroutine():
        raise error

    local.hook("job", every="hourly")(coroutine if asynchronous else plain)
    for _ in range(2):
        assert local.run_due().failed == 1
        clock.advance(3600)
    assert type(error).__name__ in local.runs(status="failed")[1].error
    assert [record.exc_info[1] for record in caplog.records] == [error, error]


def test_any_error_text_can_be_stored_and_a_long_one_is_cut(cron, caplog):
    caplog.set_level(logging.CRITICAL, "hookcron")  # pytest's workers cannot report half a surrogate pair.

    @cron.hook("job", every="hourly")
    def job():
        raise ValueError("\0\ud800🙂<b>%s" + "x" * 1_000_000 + "the end")

    cron.run_due()
    error = cron.runs()[0].error
    assert "\\x00\\ud800🙂<b>%s" in error
    assert error.endswith("the end")
    assert len(error) <= 32_000


def test_a_pass_leaves_unknown_hooks_and_what_its_jobs_schedule(timed):
    timed.hook("again")(lambda: timed.schedule("again"))
    timed.schedule("again")
    timed.schedule("unknown")
    assert timed.run_due().ran == 1
    assert sorted(event.hook for event in timed.events()) == ["again", "unknown"]


def test_a_busy_hook_stays_due_and_its_holder_is_logged(cron, make_cron, store_url, latch, background, caplog):
    other = make_cron(store_url)
    for each in (cron, other):
        each.hook("job")(latch)
    cron.schedule_many("job", [{}] * 10)
    first = background(cron.run_due)
    latch.wait()
    with caplog.at_level(logging.INFO, "hookcron"):
        assert other.run_due().busy == cron.run_due().busy == ("job",)
    assert f"(pid {os.getpid()})" in caplog.text
    assert len(cron.events()) == 9
    latch.opened.set()
    assert first.result(60).succeeded == len(cron.runs()) == 10


@pytest.mark.parametrize("change", ["cancel", "replace", "postpone", "pause"])
def test_an_event_that_was_read_ahead_is_claimed_only_as_it_was(cron, change):
    seen = []

    @cron.hook("job")
    def job(what):
        seen.append(what)
        if what == "first":
            {
                "cancel": lambda: cron.cancel(job, key="k"),
                "replace": lambda: cron.schedule(job, ["new"], at=2, key="k", if_exists="replace"),
                "postpone": lambda: cron.schedule(job, ["new"], delay="1h", key="k", if_exists="replace"),
                "pause": lambda: cron.pause(job),
            }[change]()

    cron.schedule(job, ["first"], at=1)
    cron.schedule(job, ["old"], at=2, key="k")
    cron.run_due()
    cron.run_due()
    assert seen == (["first", "new"] if change == "replace" else ["first"])


def test_a_corrupt_event_blocks_nothing_else(cron, caplog):
    cron.hook("corrupt")(lambda: None)
    bad = [cron.schedule("corrupt", at=n) for n in (1, 2)]
    cron.schedule("corrupt", at=3)
    store = services_of(cron).store
    store.write(lambda session: store.events.change(session, bad[0].id, args="{oops"))
    store.write(lambda session: store.events.change(session, bad[1].id, recurrence='{"kind":"os.system"}'))
    assert cron.run_due().succeeded == 1
    assert cron.events() == []


def test_a_long_job_delays_no_other_hook(make_cron, sqlite_url, latch):
    cron, ran = make_cron(sqlite_url, threads=2), threading.Event()
    cron.hook("long", every="hourly")(latch)
    cron.hook("short")(ran.set)
    cron.start(0.05)
    latch.wait()
    cron.schedule("short")
    assert ran.wait(60)


@pytest.mark.parametrize(("threads", "lock_name"), [(1, None), (4, "shared")])
def test_a_backlog_gives_way_to_a_hook_that_waits_for_its_thread_or_lock(make_cron, sqlite_url, threads, lock_name):
    cron, seen = make_cron(sqlite_url, threads=threads), []

    @cron.hook("backlog", lock_name=lock_name)
    def backlog(n):
        seen.append(n)
        time.sleep(0 if "other" in seen else 0.05)

    cron.hook("other", lock_name=lock_name)(lambda: seen.append("other"))
    cron.schedule_many(backlog, [{"args": [n], "at": 1} for n in range(100)])
    cron.schedule("other", at=2)
    assert cron.run_due().succeeded == 101
    assert seen.index("other") < 30
    assert [n for n in seen if n != "other"] == list(range(100))


def test_threads_bound_the_hooks_that_run_at_once(make_cron, sqlite_url, latch, background):
    cron = make_cron(sqlite_url, threads=2)
    for name in "abc":
        cron.hook(name, every="hourly")(latch)
    passing = background(cron.run_due)
    latch.wait(2)
    assert len(cron.runs()) == 2
    latch.opened.set()
    assert passing.result(60).succeeded == 3


def test_stop_ends_the_claiming_and_waits_for_the_run(make_cron, sqlite_url, latch):
    cron = make_cron(sqlite_url)
    cron.hook("job")(latch)
    cron.schedule_many("job", [{}, {}])
    cron.start(0.05)
    latch.wait()
    assert cron.stop(timeout=0) is False
    latch.opened.set()
    assert cron.stop() is True
    assert [run.status for run in cron.runs()] == ["succeeded"]
    cron.start(0.05)
    wait_until(lambda: len(cron.runs(status="succeeded")) == 2)


def test_a_scheduler_that_was_started_and_closed_is_freed(sqlite_url):
    cron = Scheduler(sqlite_url)
    cron.start()
    cron.close(timeout=30)
    services = weakref.ref(services_of(cron))
    del cron
    wait_until(lambda: gc.collect() is not None and services() is None)


def test_each_run_logs_a_start_and_an_end_and_its_own_lines_carry_its_id(local, caplog):
    local.hook("job\nforged", every="hourly")(lambda: logging.getLogger("site").info("working"))
    local.events()
    caplog.handler.addFilter(run_filter := RunLogFilter())
    with caplog.at_level(logging.INFO):
        local.run_due()
    caplog.handler.removeFilter(run_filter)
    start, own, end = caplog.records
    assert start.run_id == own.run_id == end.run_id == local.runs()[0].id
    assert r"run 1 of 'job\nforged' started on" in start.message
    assert "40.000 s late" in start.message
    assert "succeeded on" in end.message


def test_runs_share_no_context_but_share_one_event_loop(local):
    variable, seen = contextvars.ContextVar("variable", default=0), []
    local.hook("job", priority=1)(lambda: variable.set(variable.get() + 1))

    @local.hook("job")
    async def job():
        seen.append((variable.get(), asyncio.get_running_loop()))

    local.schedule_many(job, [{}, {}])
    local.run_due()
    assert seen == [(1, seen[0][1])] * 2


def test_a_callback_cannot_wait_for_a_pass(local):
    local.hook("job", every="hourly")(lambda: local.run_due())
    local.run_due()
    assert ConfigurationError.__name__ in local.runs()[0].error


def test_a_child_that_returns_from_a_callback_claims_nothing(store_url, cron, spawn):
    process = spawn(f"""
        import os
        from scheduler import Scheduler
        cron = Scheduler({store_url!r})

        @cron.hook()
        def job(n):
            if n == 0 and (child := os.fork()):
                assert os.waitpid(child, 0)[1] == 0
            elif n == 0:
                cron.schedule("from the child")
            else:
                print("ran", flush=True)

        cron.schedule_many(job, [{{"args": [0]}}, {{"args": [1]}}])
        print(cron.run_due().succeeded)
    """)
    assert (process.wait(60), process.stdout_text()) == (0, "ran\n2\n")
    assert [event.hook for event in cron.events()] == ["from the child"]


def test_a_callback_may_stop_the_scheduler(local):
    local.hook("job")(lambda: local.stop())
    local.schedule_many("job", [{}, {}])
    assert (local.run_due().succeeded, len(local.events())) == (1, 1)


@pytest.mark.posix
def test_a_forked_child_hears_whether_its_parent_still_holds_the_hook(make_cron, sqlite_url):
    cron = make_cron(sqlite_url)

    def is_told_in_a_child():
        if (child := os.fork()) == 0:
            (slot,) = state_of(current_run()).slots
            slot.lease_renewed = slot.lock_renewed = time.monotonic() - 600  # As after ten minutes without a heartbeat.
            os._exit(current_run().cancelled)
        return os.waitpid(child, 0)[1] != 0

    @cron.hook(every="hourly")
    def job():
        told.append(is_told_in_a_child())
        services_of(cron).store.write(lambda session: session.execute(services_of(cron).store.tables.leases.delete()))
        told.append(is_told_in_a_child())

    told = []
    cron.run_due()
    assert told == [False, True]


def test_a_pass_whose_own_run_was_displaced_says_so_and_counts_it_once(make_cron, sqlite_url):
    cron, rival = (make_cron(sqlite_url, lock="lease", lease=2) for _ in range(2))

    @cron.hook(every="hourly")
    def job():
        with services_of(cron).guard.holder().connection().mutex:  # Silences the heartbeat.
            wait_until(lambda: rival.run_due().crashed)

    summary = cron.run_due()
    assert (summary.crashed, summary.ran, summary.errors) == (1, 0, ("it had been displaced",))
