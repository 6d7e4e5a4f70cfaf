"""The dashboard's Run now and Undo, without the pages."""

import pytest

from scheduler import InvalidInput, current_run
from scheduler.app import services_of
from scheduler.scheduling.manual_runs import ManualRuns
from scheduler.scheduling.undo import Undo
from tests.life.jobs import Job, passes


def run_now(cron, event):
    store = services_of(cron).store
    manual = ManualRuns(store)
    store.write(lambda session: manual.make_due(session, manual.lock_event(session, event.id), None))


def cancel(cron, event):
    store = services_of(cron).store
    store.write(lambda session: Undo(store).keep(session, ManualRuns(store).lock_event(session, event.id)))
    store.write(lambda session: store.cancellations.cancel_events(session, [event.id]))


def undo(cron, event):
    store = services_of(cron).store
    return store.write(lambda session: Undo(store).restore(session, event.id))


@pytest.mark.parametrize("key", ["k", None])
def test_run_now_is_one_more_run_of_the_event_itself(timed, clock, key):
    seen = []
    timed.hook("report")(lambda: seen.append((current_run().key, current_run().event_id, current_run().attempt)))
    event = timed.schedule("report", key=key, every="1d", delay="1h")
    run_now(timed, event)
    run_now(timed, event)
    passes(timed, clock, 2, 1)
    assert (seen, timed.events()) == ([(key, event.id, 1)], [event])


def test_run_now_heeds_a_pause_a_save_and_a_cancel_of_its_key(timed, clock):
    timed.hook("report")(job := Job())
    event = timed.schedule("report", ["old"], key="k", every="1d", delay="1h")
    run_now(timed, event)
    timed.pause("report", key="k")
    assert timed.run_due().ran == 0
    assert timed.schedule("report", ["new"], key="k", every="1d", if_exists="replace").due_at == event.due_at
    timed.resume("report", key="k")
    timed.run_due()
    run_now(timed, event)
    assert (timed.cancel("report", key="k"), timed.run_due().ran, job.done) == (2, 0, [("new",)])


def test_a_retry_by_hand_does_not_keep_a_schedule_from_being_put_back(local):
    local.hook("report")(Job(OSError()))
    event = local.schedule("report", key="k", every="1d")
    local.run_due()
    cancel(local, event)
    retry = local.retry(1)
    assert undo(local, event)
    assert [each.id for each in local.events()] == [retry.id, event.id]


def test_an_attempt_is_not_put_back_once_its_run_has_been_retried(local):
    local.hook("report", retries=1)(Job(OSError()))
    local.schedule("report")
    local.run_due()
    [waiting] = local.events()
    cancel(local, waiting)
    assert (undo(local, waiting), local.get_run(1).verdict) == (True, "continued")
    cancel(local, waiting)
    local.retry(1)
    with pytest.raises(InvalidInput, match="retried since"):
        undo(local, waiting)


def test_run_now_makes_a_waiting_retry_due_and_adds_nothing(local, clock):
    local.hook("report", retries=1, backoff="1h")(job := Job(OSError()))
    event = local.schedule("report", every="1d")
    local.run_due()
    job.error = None
    run_now(local, event)
    passes(local, clock, 2, 1)
    assert ([run.attempt for run in local.runs()], len(local.events())) == ([2, 1], 1)
