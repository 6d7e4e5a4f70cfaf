"""Retries, snoozes and giving up."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from scheduler import GiveUp, InvalidInput, Snooze, current_run
from scheduler.app import services_of
from scheduler.scheduling.retries import Retries
from tests.life.jobs import Job, alerts, july, kinds, passes
from tests.support.waiting import wait_until

DAY = 86400


def test_an_outage_leaves_no_pile_of_retries(local, clock):
    local.hook("digest", every="5m", retries=10, backoff="1m", on_failure="alert")(job := Job(OSError()))
    for _ in range(120):
        passes(local, clock, 1, 60)
        assert len(local.events("digest")) <= 2
    given_up = [run for run in local.runs() if run.verdict == "given_up"]
    assert ({run.attempt for run in given_up}, alerts(local)) == ({11}, sorted(run.id for run in given_up))
    job.error = None
    passes(local, clock, 60, 60)
    assert 12 <= len(job.done) <= 13


def test_a_retry_takes_in_the_occurrences_that_come_due_behind_it(timed, clock):
    clock.set(july(1).timestamp())
    timed.hook("digest", every="1h", retries=5, backoff="1d")(job := Job(OSError()))
    timed.run_due()
    assert [event.due_at for event in timed.events()] == [july(1, 1)] * 2
    passes(timed, clock, 1, 2 * 3600)
    job.error = None
    passes(timed, clock, 1, 3600)
    runs = timed.runs()[::-1]
    assert [(run.attempt, run.missed, run.scheduled_for.hour) for run in runs] == [(1, 0, 0), (2, 2, 2), (3, 3, 3)]
    assert {run.occurrence_id for run in runs} == {runs[0].id}
    assert [event.due_at for event in timed.events()] == [july(1, 4)]


def test_a_snooze_holds_the_whole_event(timed, clock):
    timed.hook("sync", concurrency=2)(job := Job(Snooze(400)))
    timed.schedule("sync", every=1, lock_name="customer")
    passes(timed, clock, 8, 100)
    assert (len(timed.runs()), len(timed.events()), kinds(timed)) == (2, 2, set())
    job.error = None
    passes(timed, clock, 1, 100)
    assert (timed.run_due().ran, len(job.done), timed.runs()[0].missed) == (0, 1, 900)


def test_an_occurrence_with_a_checkpoint_finishes_first(timed, clock):
    clock.set(july(1).timestamp())
    timed.hook("newsletter", every="1h", retries=1, backoff=["3h"])(job := Job(OSError(), checkpoint=600))
    timed.run_due()
    job.error = job.checkpoint = None
    passes(timed, clock, 3, 3600)
    timed.run_due()
    assert (job.resumed_from, job.periods) == ([None, 600, None], [july(1, 0), july(1, 3)])


@pytest.mark.parametrize("error", [OSError(), Snooze(5)])
def test_an_attempt_that_expires_is_given_up(timed, clock, error):
    timed.hook("mail", retries=3, expires="1m", on_failure="alert")(Job(error))
    timed.schedule("mail")
    passes(timed, clock, 1, 0)
    timed.schedule("mail")
    passes(timed, clock, 2, 3600)
    assert [run.verdict for run in timed.runs(status="expired")] == ["given_up", "expired"]
    assert (alerts(timed), kinds(timed)) == ([3], {"given_up"})


def test_giving_up_skips_the_retries_and_keeps_the_schedule(timed):
    timed.hook("invoice", every="1d", retries=5, on_failure="alert")(Job(GiveUp("the account is closed")))
    timed.run_due()
    run = timed.get_run(*alerts(timed))
    assert (run.status, run.verdict, "the account is closed" in run.error) == ("failed", "given_up", True)
    assert ([event.attempt for event in timed.events("invoice")], timed.get_run(99)) == ([1], None)


def test_asking_for_a_retry_makes_the_waiting_one_due(timed, clock):
    timed.hook("mail", retries=1, backoff="1h")(job := Job(OSError()))
    timed.schedule("mail")
    timed.run_due()
    job.error = None
    assert [timed.retry(1)] == [timed.retry(1)] == timed.events()
    passes(timed, clock, 1, 0)
    with pytest.raises(InvalidInput, match="retried already"):
        timed.retry(1)
    passes(timed, clock, 1, DAY)
    assert job.done == [()]


def test_those_who_ask_at_once_get_one_retry(cron):
    cron.hook("mail")(Job(OSError()))
    cron.schedule_many("mail", [{}] * 5)
    cron.run_due()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(cron.retry, sorted([1, 2, 3, 4, 5] * 4)))
    assert len(cron.events()) == 5


def test_a_retry_by_hand_is_the_occurrences_next_attempt(timed, clock):
    timed.hook("mail")(job := Job(OSError()))
    event = timed.schedule("mail", key="k", lock_name="customer")
    passes(timed, clock, 2, 60)
    retry = timed.retry(1)
    assert (retry.key, retry.lock_name, retry.attempt, timed.outcome(event), kinds(timed)) == (
        "k",
        "customer",
        2,
        None,
        set(),
    )
    assert timed.cancel("mail", key="k") == 1
    assert (timed.outcome(event).verdict, kinds(timed)) == ("given_up", {"given_up"})
    job.error = None
    retry = timed.retry(1)
    timed.run_due()
    run = timed.outcome(event)
    assert (run.status, run.event_id, run.occurrence_id, run.scheduled_for) == ("succeeded", event.id, 1, event.due_at)
    assert (timed.outcome(retry), kinds(timed)) == (run, set())


@pytest.mark.parametrize(("restart", "resumed_from"), [(False, 600), (True, None)])
def test_a_retry_by_hand_resumes_unless_it_restarts(timed, clock, restart, resumed_from):
    timed.hook("newsletter")(job := Job(OSError(), checkpoint=600))
    timed.schedule("newsletter")
    passes(timed, clock, 3, 3600)  # Housekeeping must keep the checkpoint.
    job.error = None
    timed.retry(1, restart=restart)
    timed.run_due()
    timed.retry(2)
    timed.run_due()
    assert job.resumed_from == [None, resumed_from, None]


def test_a_retry_by_hand_neither_merges_nor_holds_the_schedule(timed, clock):
    clock.set(july(1).timestamp())
    timed.hook("digest", every="1d")(job := Job(OSError()))
    timed.run_due()
    job.error = None
    timed.retry(1)
    passes(timed, clock, 2, DAY / 2)
    timed.retry(2)
    clock.advance(DAY)
    passes(timed, clock, 2, 0)
    assert sorted(job.periods) == [july(1), july(1), july(2), july(3)]


def test_a_run_of_a_cancelled_event_can_be_retried(timed):
    timed.hook("mail", retries=1, on_failure="alert")(job := Job(OSError()))
    timed.hook("mail", priority=1)(lambda: current_run().attempt == 1 and timed.cancel("mail"))
    event = timed.schedule("mail")
    timed.run_due()
    assert (timed.outcome(event).verdict, alerts(timed), timed.events(), kinds(timed)) == ("cancelled", [], [], set())
    job.error = None
    timed.retry(1)
    timed.run_due()
    assert timed.outcome(event).status == "succeeded"


@pytest.mark.parametrize(("retries", "alerted"), [(1, []), (0, [1])])
def test_a_callback_that_returns_late_has_done_its_work(make_cron, store_url, retries, alerted):
    cron = make_cron(store_url, grace=30)
    cron.hook("mail", timeout=0.05, retries=retries, on_failure="alert")(
        lambda: wait_until(lambda: cron.runs(status="timed_out"))
    )
    cron.schedule("mail")
    cron.run_due()
    assert (cron.runs("mail")[0].verdict, alerts(cron), cron.events("mail")) == ("succeeded", alerted, [])
    assert "given_up" not in kinds(cron)


def test_giving_up_after_the_timeout_alerts_once(make_cron, sqlite_url):
    cron = make_cron(sqlite_url, grace=30)

    @cron.hook(timeout=0.05, retries=3, on_failure="alert")
    def mail():
        while not current_run().cancelled:
            time.sleep(0.01)
        raise GiveUp("too slow")

    cron.schedule(mail)
    cron.run_due()
    assert (cron.runs(mail)[0].verdict, alerts(cron)) == ("given_up", [1])


def test_catching_up_skips_no_day(timed, clock):
    clock.set(july(1).timestamp())
    timed.hook("bill", catch_up=True, retries=1, backoff=["30h"], expires="4d")(job := Job(OSError()))
    timed.schedule("bill", ["old"], key="k", every="1d")
    timed.run_due()
    job.error = None
    passes(timed, clock, 1, DAY)
    assert job.done == []
    clock.advance(2 * DAY)
    timed.schedule("bill", ["new"], key="k", crontab="0 12 * * *", if_exists="replace")
    clock.advance(DAY)
    timed.run_due()
    assert (job.periods, set(job.done)) == ([*map(july, (1, 2, 3, 4)), july(4, 12)], {("new",)})
    clock.set(july(10, 13).timestamp())
    summary = timed.run_due()
    assert (summary.expired, summary.succeeded, {run.missed for run in timed.runs()}) == (2, 4, {0})


def test_with_catch_up_no_later_day_makes_a_failure_good(local, clock):
    local.hook("bill", every="1d", catch_up=True)(job := Job(OSError()))
    local.run_due()
    job.error = None
    passes(local, clock, 2, DAY)
    assert kinds(local) == {"given_up"}


def test_asking_twice_for_a_retry_does_not_end_another_occurrences_snooze(local, clock):
    job = Job(OSError())
    local.hook("sync", every="1m")(job)
    local.run_due()
    [failed], job.error = local.runs(), Snooze("1h")
    passes(local, clock, 1, 60)
    assert local.retry(failed.id).due_at == local.retry(failed.id).due_at
    assert local.run_due().ran == 0


def test_a_retry_that_takes_in_a_fresh_occurrence_has_not_expired(local, clock):
    local.hook("digest", every="1h", retries=1, expires="5m")(job := Job(OSError()))
    local.run_due()
    job.error = None
    passes(local, clock, 1, 3600)
    assert [(run.attempt, run.status) for run in local.runs()] == [(2, "succeeded"), (1, "failed")]


def test_a_retry_by_hand_that_snoozes_holds_the_schedule_and_still_does_not_merge(local, clock):
    clock.set(july(1).timestamp())
    local.hook("sync", every="1h")(job := Job(OSError()))
    local.run_due()
    job.error = Snooze("90m")
    local.retry(1)
    local.run_due()
    job.error = None
    passes(local, clock, 1, 3600)
    assert job.done == []
    passes(local, clock, 2, 1800)
    assert job.periods[0] == july(1)


def test_a_snooze_holds_a_retry_by_hand_that_was_waiting(local, clock):
    local.hook("sync", every="1m")(job := Job(OSError()))
    local.run_due()
    job.error = Snooze("1h")
    clock.advance(90)
    local.retry(1)
    passes(local, clock, 2, 0)
    assert [run.status for run in local.runs()] == ["snoozed", "failed"]


@pytest.mark.parametrize(
    ("catch_up", "checkpoint", "retries"), [(False, None, 1), (True, None, 2), (False, "reader 600", 2)]
)
def test_failures_share_a_retry_unless_each_has_work_of_its_own(local, clock, catch_up, checkpoint, retries):
    local.hook("bill", every="1d", catch_up=catch_up)(Job(OSError(), checkpoint))
    passes(local, clock, 2, DAY)
    assert Retries(services_of(local).store).retry_failures([1, 2]) == 2
    assert len([event for event in local.events() if event.attempt == 2]) == retries


def test_a_retry_by_hand_does_not_undo_the_cancel_of_a_run_in_progress(local, clock):
    refusals = []

    @local.hook(retries=1)
    def sync():
        if current_run().id == 1:
            raise GiveUp("no")
        local.cancel(sync)
        try:
            local.retry(1)
        except InvalidInput as error:
            refusals.append(str(error))
        raise OSError

    local.schedule(sync, every="1d")
    passes(local, clock, 2, DAY)
    assert (local.events(), ["has not ended" in each for each in refusals]) == ([], [True])


def test_a_cancel_that_commits_during_a_retry_by_hand_comes_after_it(make_cron, server_url, monkeypatch):
    cron = make_cron(server_url)
    cancellations = services_of(cron).store.cancellations
    with sa.create_engine(server_url, poolclass=sa.NullPool).connect() as caller:
        cron.hook("mail", retries=1)(lambda: (cron.cancel("mail", key="k", connection=caller), 1 / 0))
        cron.schedule("mail", key="k")
        cron.run_due()
        lift = cancellations.lift
        monkeypatch.setattr(cancellations, "lift", lambda *args: (lift(*args), caller.commit()))
        assert cron.retry(1).attempt == 2
    assert (cron.events(), cron.run_due().ran) == ([], 0)


def test_a_schedule_is_not_claimed_while_one_of_its_occurrences_waits(timed, clock):
    timed.hook("sync")(job := Job(Snooze("1h")))
    event = timed.schedule("sync", every="1m")
    timed.run_due()
    job.error = None
    clock.advance(120)
    assert (services_of(timed).dispatcher.run_now([event]).ran, job.done) == (0, [])
