"""Declared schedules across deploys."""

import itertools
import random
from datetime import UTC, datetime

import pytest
from apscheduler.triggers.date import DateTrigger
from apscheduler.triggers.interval import IntervalTrigger

from scheduler.app import services_of
from scheduler.scheduling.declarations import Declarations

ONE_STORE = pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)


@pytest.fixture
def boot(make_cron, store_url, clock):
    """A new process, as every tick is, that declares the hook so and makes a pass."""

    def boot(**declaration):
        cron = make_cron(store_url, clock=clock)
        cron.hook("job", **declaration)(lambda: None)
        cron.run_due()
        cron.close()
        return cron

    return boot


def gaps(cron):
    starts = sorted(run.started_at.timestamp() for run in cron.runs())
    return [later - earlier for earlier, later in itertools.pairwise(starts)]


def at(day, hour, second=0):
    return datetime(2025, 7, day, hour, 0, second, tzinfo=UTC)


@ONE_STORE
@pytest.mark.slow
def test_a_one_minute_job_under_a_late_system_cron_runs_at_every_tick(boot, clock):
    lateness, top = random.Random(8), at(1, 0).timestamp()
    for minute in range(60):
        clock.set(top + 60 * minute + (3 if minute == 0 else lateness.uniform(0, 3)))
        cron = boot(every="1m")
    assert len(cron.runs()) == 60
    assert len(cron.events()) == 1


def test_the_last_to_boot_wins_and_running_workers_do_not_undo_it(boot, clock):
    old = boot(every="daily")
    new = boot(every="5m")
    for _ in range(16):
        clock.advance(60)
        old.run_due(), new.run_due()
    assert [str(event.recurrence) for event in old.events()] == ["5 minutes"]
    assert len(gaps(old)) == 3
    boot(every="daily")
    for _ in range(10):
        clock.advance(60)
        new.run_due()
    assert [str(event.recurrence) for event in old.events()] == ["1 day"]
    assert len(gaps(old)) == 3
    assert min(gaps(old)) >= 300


@ONE_STORE
def test_old_and_new_ticks_may_alternate(boot, clock):
    for _ in range(10):
        for declaration in ({"every": "5m"}, {}):
            cron = boot(**declaration)
            clock.advance(60)
    assert gaps(cron) == [360] * 3


def test_a_removed_declaration_removes_its_event_alone(boot, make_cron, store_url):
    cron = boot(every="hourly")
    by_hand = cron.schedule("job", delay="1h", every="daily")
    stranger = make_cron(store_url)
    stranger.run_due()
    assert len(cron.events()) == 2
    assert boot().events() == [by_hand]


def test_a_change_never_postpones_what_is_due(boot, clock):
    boot(every="5m")
    clock.advance(600)
    assert len(boot(every="weekly").runs()) == 2


def test_a_cancelled_declaration_returns_at_the_next_boot_without_running_early(boot):
    cron = boot(every="hourly")
    assert cron.cancel("job") == 1
    cron.run_due()
    assert cron.events() == []
    cron = boot(every="hourly")
    assert len(cron.events()) == len(cron.runs()) == 1


@ONE_STORE
def test_a_new_calendar_owes_nothing_and_one_that_comes_back_misses_nothing(boot, clock):
    for day, hour, crontab, runs in [(1, 6, "0 7", 0), (1, 7, "0 7", 1), (1, 12, "0 9", 1), (2, 6, "0 7", 1)]:
        clock.set(at(day, hour, 1).timestamp())
        assert len(boot(crontab=f"{crontab} * * *").runs()) == runs
    boot()
    clock.set(at(2, 9, 1).timestamp())
    assert boot(crontab="0 9 * * *").runs()[0].due_at == at(2, 9)


@ONE_STORE
def test_a_declared_date_fires_once_however_often_it_boots(boot, clock):
    for day in (1, 3, 4, 5):
        clock.set(at(day, 0).timestamp())
        cron = boot(trigger=DateTrigger(at(2, 0)))
    assert (len(cron.runs()), cron.events()) == (1, [])


@ONE_STORE
def test_a_date_does_not_run_again_once_its_run_is_pruned(make_cron, store_url, boot, clock):
    cron = make_cron(store_url, clock=clock)
    cron.hook("job", trigger=DateTrigger(at(2, 0)))(lambda: 1 / 0)
    for day in (0, 1, 32):
        clock.set(at(1, 12).timestamp() + day * 86400)
        assert cron.run_due().failed == (day == 1)
    assert cron.runs() == []
    assert boot(trigger=DateTrigger(at(2, 0))).runs() == []


@ONE_STORE
def test_a_trigger_whose_start_moves_at_each_boot_keeps_its_event(boot):
    assert boot(trigger=IntervalTrigger(hours=1)).events() == boot(trigger=IntervalTrigger(hours=1)).events()


def test_a_process_that_comes_second_to_a_declaration_holds_up_no_claim(make_cron, server_url):
    first, second = make_cron(server_url), make_cron(server_url)
    for cron in (first, second):
        cron.hook("job", every="hourly")(lambda: None)
    services_of(first).dispatcher.find_work()
    core = services_of(second)

    def boot_second(session):
        Declarations(core.store, core.settings)._apply(core.registry.hooks["job"], None, session)
        return first.run_due().succeeded

    assert core.store.write(boot_second) == 1
