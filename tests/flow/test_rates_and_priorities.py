import time

import pytest

from scheduler import Snooze
from scheduler.app import services_of
from scheduler.store.pruning import Pruning
from tests.cli.commands import hookcron, listed
from tests.support.health import rows
from tests.support.racing import race


def test_the_lower_priority_starts_first_and_only_once_it_is_due(timed, clock):
    calls = []
    timed.hook("sync")(calls.append)
    for place, priority, age in [(4, 1000, 99), (3, 10, 1), (2, 10, 2), (1, -1000, 0), (5, -1000, -60)]:
        timed.schedule("sync", [place], at=clock() - age, priority=priority)
    timed.run_due()
    assert calls == [1, 2, 3, 4]
    assert [run.priority for run in timed.runs()] == [1000, 10, 10, -1000]


def test_the_lower_priority_gets_the_free_thread_across_hooks(make_cron, sqlite_url, clock):
    cron, calls = make_cron(sqlite_url, clock=clock, threads=1), []
    for hook, priority in [("a", 20), ("b", 0), ("c", 10)]:
        cron.hook(hook)(calls.append)
        cron.schedule(hook, [priority], at=clock() - priority, priority=priority)
    cron.run_due()
    assert calls == [0, 10, 20]


def test_retries_and_occurrences_keep_the_priority_and_the_lock_name(timed, clock):
    timed.hook("sync", retries=1, backoff=["1s"])(lambda: 1 / 0)
    timed.schedule("sync", delay=0, every="1h", priority=3, lock_name="customer:1")
    timed.run_due()
    timed.retry(timed.runs()[0].id)
    assert [(event.priority, event.lock_name) for event in timed.events()] == [(3, "customer:1")] * 2


def test_a_rate_holds_in_any_span_and_not_only_in_fixed_ones(timed, clock):
    timed.hook("sync", rate="3/m", concurrency=8)(lambda: None)
    timed.schedule("sync")
    assert timed.run_due().ran == 1
    timed.schedule_many("sync", [{}] * 20)
    started = []
    for step in (50, 9, 2, 48, 2, 600):
        clock.advance(step)
        started.append(timed.run_due().ran)
    assert started == [2, 0, 1, 0, 2, 3]
    assert len(rows(timed, "rate_starts")) <= 6


def test_a_rate_counts_retries_and_leaves_other_hooks_alone(local):
    local.hook("limited", rate="2/m", retries=5, backoff=[0])(lambda: 1 / 0)
    local.hook("free")(lambda: None)
    local.schedule("limited")
    local.schedule_many("free", [{}] * 5)
    for _ in range(4):
        local.run_due()
    assert [len(local.runs(hook)) for hook in ("limited", "free")] == [2, 5]


def test_an_expired_event_does_not_spend_the_rate(local, clock):
    local.hook("sync", rate="1/h", expires="1m")(lambda: None)
    local.schedule_many("sync", [{"at": clock() - 600}, {"at": clock() - 500}, {}])
    summary = local.run_due()
    assert (summary.expired, summary.succeeded) == (2, 1)


@pytest.mark.parametrize(("rate", "starts"), [("100/s", 4), ("3/d", 2), (None, 4), ("1/2d", 0)])
def test_a_new_rate_applies_at_once(timed, make_cron, store_url, clock, rate, starts):
    timed.hook("sync", rate="1/d")(lambda: None)
    timed.schedule_many("sync", [{}] * 5)
    assert timed.run_due().ran == 1
    clock.advance(5)
    deployed = make_cron(store_url, clock=clock)
    deployed.hook("sync", rate=rate)(lambda: None)
    assert deployed.run_due().ran == starts
    deployed.schedule("sync")
    assert ("rate" in listed(deployed, "event", "list", "--field=waits_for")) == (starts < 4)


def test_tick_waits_for_the_rates_that_allow_a_start_within_a_minute(cron):
    calls = []
    hooks = [("quick", "2/200ms", 7), ("used up", "2/50s", 2), ("slow", "1/2m", 2), ("by run_due", "2/50s", 3)]
    for hook, rate, events in hooks:
        cron.hook(hook, rate=rate)(lambda *args: calls.append(args))
        cron.schedule_many(hook, [{"args": [hook, number]} for number in range(events)])
    assert (cron.run_due(hooks="by run_due").ran, cron.cancel("by run_due")) == (2, 1)
    began = time.monotonic()
    hookcron(cron, "tick")
    assert time.monotonic() - began < 45, "it waited for a hook that has nothing left"
    assert [number for hook, number in calls if hook == "quick"] == list(range(7))
    assert [event.hook for event in cron.events()] == ["slow"]


def test_a_hand_over_starts_although_its_hook_is_over_its_rate(timed):
    calls = []

    @timed.hook(rate="1/h")
    def sync(number):
        calls.append(number)
        if len(calls) == 1:
            services_of(timed).dispatcher.stop()
            raise Snooze(0)

    timed.schedule_many(sync, [{"args": [number], "priority": number // 50} for number in range(100)])
    timed.schedule(sync, ["first"], priority=-1)
    assert timed.run_due().snoozed == 1
    timed.schedule(sync, ["urgent"], priority=-2)
    services_of(timed).dispatcher.open()
    assert (timed.run_due().ran, timed.run_due().ran, calls) == (1, 0, ["first", "first"])


RACE = """
import scheduler

def main(url, number, note):
    cron = scheduler.Scheduler(url)
    cron.hook("sync", rate="5/200ms", concurrency=8)(note)
    while cron.events(limit=1):
        assert not cron.run_due(budget=30).errors
"""


def test_a_rate_holds_over_several_processes(cron, store_url, spawn, tmp_path):
    cron.schedule_many("sync", [{"args": [n]} for n in range(30)])
    assert sorted(race(spawn, tmp_path, RACE, store_url, processes=3)) == [[n] for n in range(30)]
    starts = sorted(run.started_at for run in cron.runs())
    assert min((later - first).total_seconds() for first, later in zip(starts, starts[5:], strict=False)) >= 0.2


@pytest.mark.parametrize("backoff", [["10s", "5m", 0.5], ("10s", 300, "500ms")])
def test_a_backoff_list_gives_exact_waits_and_its_last_repeats(local, clock, backoff):
    local.hook("sync", retries=4, backoff=backoff)(lambda: 1 / 0)
    local.schedule("sync")
    waits = []
    while local.run_due().failed and (events := local.events()):
        waits.append(events[0].due_at.timestamp() - clock())
        clock.advance(waits[-1])
    assert waits == [10, 300, 0.5, 0.5]


def test_housekeeping_does_not_keep_its_own_pass_from_counting_a_rate(make_cron, server_url, monkeypatch):
    cron, ask_to_keep = make_cron(server_url), Pruning.ask_to_keep
    cron.hook("job", rate="1/h")(lambda: None)
    cron.schedule("job")
    store = services_of(cron).store

    def slowly(*arguments):
        with store.session() as session, session.transaction():
            session.execute(store.tables.hooks.select().with_for_update())
            time.sleep(0.5)
        ask_to_keep(*arguments)

    monkeypatch.setattr(Pruning, "ask_to_keep", slowly)
    assert cron.run_due().succeeded == 1
