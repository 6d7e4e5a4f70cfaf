"""Saving, cancelling and pausing change only what they name."""

import logging
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from scheduler import GiveUp, InvalidInput, Snooze
from scheduler.app import services_of
from tests.life.jobs import Job, july, kinds, passes

DAY = 86400


def save(cron, argument, **options):
    return cron.schedule("report", [argument], key="k", if_exists="replace", **(options or {"crontab": "0 9 * * *"}))


@pytest.fixture
def report(timed, clock):
    clock.set(july(1, 8).timestamp())
    job = Job()
    timed.hook("report", retries=1, backoff=["1h"])(job)
    save(timed, "old")
    clock.set(july(1, 9, 0, 5).timestamp())
    return job


@pytest.mark.parametrize(
    ("options", "following"),
    [({}, july(2, 9)), ({"crontab": "0 7 * * *"}, july(2, 7)), ({"every": "1d", "at": july(5, 6)}, july(5, 6))],
)
def test_a_due_occurrence_survives_a_save(timed, report, options, following):
    assert save(timed, "new", **options).due_at == july(1, 9)
    assert [timed.run_due().ran for _ in range(2)] == [1, 0]
    assert (report.done, report.periods) == ([("new",)], [july(1, 9)])
    assert [event.due_at for event in timed.events()] == [following]


@pytest.mark.parametrize(("checkpoint", "arguments"), [(None, "new"), (600, "old")])
def test_a_waiting_retry_survives_a_save(timed, clock, report, checkpoint, arguments):
    report.error, report.checkpoint = OSError(), checkpoint
    timed.run_due()
    timed.schedule_many("report", [{"args": ["new"], "key": "k", "crontab": "0 7 * * *"}], if_exists="replace")
    report.error = None
    passes(timed, clock, 2, 3600)
    assert (report.done, report.periods) == ([(arguments,)], [july(1, 9)])


@pytest.mark.parametrize("server_url", ["mariadb", "mysql"], indirect=True)
@pytest.mark.parametrize(
    ("checkpoint", "catch_up", "restart", "waiting"),
    [(600, False, False, ("old", 3600)), (600, False, True, ("new", 0)), (None, True, False, ("new", 3600))],
)
def test_a_save_from_an_old_snapshot_goes_by_what_has_happened_since(
    make_cron, server_url, clock, checkpoint, catch_up, restart, waiting
):
    cron = make_cron(server_url, clock=clock)
    cron.hook("report", retries=1, backoff=["1h"], catch_up=catch_up)(Job(OSError(), checkpoint))
    save(cron, "old", every="1d")
    with sa.create_engine(server_url, poolclass=sa.NullPool).begin() as caller:
        if restart:
            cron.run_due()
        caller.execute(sa.text("SELECT * FROM hookcron_events")).all()
        cron.retry(1, restart=True) if restart else cron.run_due()
        save(cron, "new", every="1m", delay="1m", connection=caller)
    [retry] = [event for event in cron.events() if event.attempt == 2]
    assert (*retry.args, round(retry.due_at.timestamp() - clock())) == waiting


def test_a_save_during_the_run_reaches_its_retry(timed, clock, report):
    timed.hook("report", priority=1)(lambda argument: argument == "old" and (save(timed, "new"), 1 / 0))
    passes(timed, clock, 2, 3600)
    assert report.done == [("new",)]


def test_a_save_that_commits_after_the_failure_reaches_its_retry(make_cron, server_url, clock):
    cron, seen = make_cron(server_url, clock=clock), []
    with sa.create_engine(server_url, poolclass=sa.NullPool).connect() as caller:

        @cron.hook(retries=1, backoff=0)
        def report(argument):
            seen.append(argument)
            if len(seen) == 1:
                save(cron, "new", every="1d", connection=caller)
                raise OSError

        save(cron, "old", every="1d")
        cron.run_due()
        caller.commit()
    passes(cron, clock, 2, 1)
    assert seen == ["old", "new"]


@pytest.mark.parametrize("anchored", [False, True])
def test_saving_a_recurrence_again_runs_nothing_again(timed, clock, anchored):
    timed.hook("report")(job := Job())
    options = {"every": "daily", "at": clock() - 10 * DAY} if anchored else {"every": "daily"}
    for number in range(3):
        save(timed, number, **options)
        passes(timed, clock, 1, 60)
    passes(timed, clock, 1, DAY)
    assert job.done == [(0,), (2,)]


@pytest.mark.parametrize("if_exists", ["keep", "error"])
def test_a_one_offs_retry_does_not_stand_in_for_a_schedule(timed, if_exists):
    timed.hook("report", retries=1)(Job(OSError()))
    timed.schedule("report", key="k")
    timed.run_due()
    assert timed.schedule("report", key="k", every="1h", delay="1h", if_exists=if_exists).recurrence is not None
    assert [event.attempt for event in timed.events()] == [2, 1]


def test_replacing_a_one_off_cancels_its_retry(timed):
    timed.hook("report", retries=1)(Job(OSError()))
    timed.schedule("report", key="k")
    timed.run_due()
    assert timed.runs()[0].verdict == "continued"
    assert [save(timed, 1, delay=5)] == timed.events()
    assert timed.runs()[0].verdict == "cancelled"


@pytest.mark.parametrize(
    ("method", "which"), [("cancel", "key"), ("cancel", "args"), ("pause", "key"), ("resume", "key")]
)
def test_none_never_means_all(local, method, which):
    event = local.schedule("report", key="k")
    with pytest.raises(InvalidInput, match=f"{which}=None"):
        getattr(local, method)("report", **{which: None})
    assert local.events() == [event]


def test_a_paused_key_waits_through_a_save_and_is_not_late(timed, clock, report):
    timed.pause("report", key="k")
    timed.schedule("report", ["other"], key="other", lock_name="shared")
    assert save(timed, "new", crontab="0 9 * * *", lock_name="shared", priority=1).paused
    assert [event.paused for event in timed.events()] == [True, False]
    passes(timed, clock, 3, 3600)
    assert (report.done, kinds(timed)) == ([("other",)], set())
    timed.resume("report", key="k")
    assert timed.run_due().succeeded == 1


def test_a_key_that_is_paused_in_mid_drain_is_not_claimed(timed):
    timed.hook("report")(lambda n: n or timed.pause("report", key="2"))
    timed.schedule_many("report", [{"args": [n], "key": str(n)} for n in range(4)])
    assert timed.run_due().succeeded == 3
    assert [(event.key, event.paused) for event in timed.events()] == [("2", True)]


def test_a_debounce_cannot_put_work_off_for_ever(timed, clock):
    timed.hook("report")(job := Job())
    for number in range(12):
        save(timed, number, delay=60, max_delay=150)
        passes(timed, clock, 1, 30)
    assert job.done == [(4,), (9,)]


@pytest.mark.parametrize(
    "options", [{"key": "k"}, {"if_exists": "replace"}, {"key": "k", "if_exists": "replace", "every": 5}]
)
def test_max_delay_needs_a_one_off_that_is_replaced(local, options):
    with pytest.raises(InvalidInput, match="max_delay"):
        local.schedule("report", max_delay=5, **options)


def test_schedules_go_on_after_a_clock_that_was_ahead(timed, clock, caplog):
    clock.set(july(1, 8, 30).timestamp())
    timed.hook("hourly", every="hourly")(hourly := Job())
    timed.hook("calendar", crontab="0 * * * *", retries=1)(calendar := Job())
    timed.schedule("hourly", ["chosen"], every="hourly", delay=800 * DAY)
    timed.run_due()
    calendar.error = OSError()
    passes(timed, clock, 1, 365 * DAY)
    calendar.error = None
    hourly.done.clear()
    with caplog.at_level(logging.WARNING):
        passes(timed, clock, 1, 60 - 365 * DAY)
    assert caplog.text.count("the clock was ahead") == 3
    passes(timed, clock, 2, 3600)
    assert (hourly.done, len(calendar.done)) == ([(), ()], 2)
    assert timed.events()[-1].due_at.timestamp() == july(1, 8, 30).timestamp() + 800 * DAY


def test_an_occurrence_that_a_wrong_clock_ran_early_does_not_run_twice(local, clock):
    clock.set(july(1, 5).timestamp())
    local.hook("newsletter", crontab="0 7 * * *")(job := Job())
    for hours in (0, 3, -3, 3):
        passes(local, clock, 1, hours * 3600)
    assert job.periods == [july(1, 7)]


def test_with_catch_up_a_clock_that_was_ahead_is_reported(local, clock):
    local.hook("bill", every="1d", catch_up=True)(job := Job())
    local.run_due()
    clock.advance(5 * DAY)
    while local.run_due().ran:
        pass
    passes(local, clock, 2, -2 * DAY)
    assert (len(job.done), kinds(local)) == (6, {"clock"})


def test_a_restart_gives_a_waiting_retry_the_edit_that_its_checkpoint_had_kept_out(timed, report):
    report.error, report.checkpoint = OSError(), 600
    timed.run_due()
    save(timed, "new")
    report.error = None
    assert timed.retry(timed.runs()[0].id, restart=True).args == ["new"]
    timed.run_due()
    assert report.done == [("new",)]


def test_a_deferred_schedule_is_not_refused_for_a_one_offs_retry(local):
    local.hook("report", retries=1)(Job(OSError()))
    local.schedule("report", key="k")
    local.run_due()
    services, writes = services_of(local), []
    elsewhere = SimpleNamespace(lend=nullcontext, defer=writes.append)  # a framework's, on another database
    services.registry.framework_transaction = lambda: elsewhere
    event = local.schedule("report", key="k", every="1h", delay="1h", if_exists="error")
    services.writes.make_deferred(writes)
    assert local.events()[1:] == [event]


def test_a_second_save_replaces_the_first_while_an_occurrence_is_due(local, clock):
    clock.set(july(1, 9).timestamp())
    local.hook("report", catch_up=True)(job := Job())
    for hour in (9, 10, 11):
        save(local, hour, crontab=f"0 {hour} * * *", **({"delay": 0} if hour == 9 else {}))
    passes(local, clock, 1, 3 * 3600)
    assert job.periods == [july(1, 9), july(1, 11)]


def test_a_shorter_interval_cuts_the_wait_of_a_retry_short(local, clock):
    local.hook("report", retries=1, backoff=["1h"])(job := Job(OSError()))
    save(local, "old", every="1d")
    local.run_due()
    job.error = None
    save(local, "new", every="1m", delay="1m")
    passes(local, clock, 1, 60)
    assert job.done == [("new",)]


def test_a_save_during_a_run_with_a_checkpoint_leaves_its_arguments(local, clock):
    local.hook("report", retries=1, backoff=[60])(job := Job(OSError(), checkpoint=600))
    local.hook("report", priority=1)(lambda argument: save(local, "new", every="1d"))
    save(local, "old", every="1d")
    local.run_due()
    job.error = None
    passes(local, clock, 1, 60)
    assert job.done == [("old",)]


def test_a_time_that_is_chosen_after_a_clock_error_stays(local, clock):
    local.hook("report")(Job())
    clock.advance(365 * DAY)
    save(local, "old", every="1h")
    local.run_due()
    clock.advance(-365 * DAY)
    chosen = save(local, "new", every="1h", delay="30d")
    local.run_due()
    assert local.events() == [chosen]


def test_a_save_brings_no_retry_forward_into_another_attempts_snooze(make_cron, store_url, clock):
    cron, endings = make_cron(store_url, clock=clock), [GiveUp("no use"), OSError(), Snooze(170)]

    @cron.hook(retries=2, backoff=150)
    def report():
        if endings:
            raise endings.pop(0)

    for _ in range(2):
        cron.schedule(report, key="shop", every=60)
        cron.run_due()
        clock.advance(60)
    clock.advance(-59)
    cron.retry(cron.runs()[-1].id)
    assert cron.run_due().snoozed == 1
    clock.advance(60)
    cron.schedule(report, key="shop", every=60, if_exists="replace")
    assert cron.run_due().ran == 0
    clock.advance(110)
    assert cron.run_due().succeeded == 2
