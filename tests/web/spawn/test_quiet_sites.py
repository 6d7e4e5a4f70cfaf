"""What a process with the middleware starts after its last visitor has left."""

import threading
import time

import pytest
import sqlalchemy as sa

from scheduler import Snooze, current_run
from scheduler.app import services_of
from scheduler.web import WSGIMiddleware
from tests.support.waiting import wait_until


@pytest.fixture
def visit(cron):
    """`visit(view)` makes a request. One has just been made, and its pass is over."""
    cron.hook("first")(lambda: None)
    cron.schedule("first")
    app = WSGIMiddleware(lambda view, start_response: view(), cron, interval=0.2)
    app(list, None)
    wait_until(lambda: cron.runs("first", status="succeeded"))
    return lambda view: app(view, None)


def statuses(cron, hook):
    return [run.status for run in reversed(cron.runs(hook))]


def test_the_last_requests_event_starts_and_so_do_its_snooze_retry_and_alert(cron, visit):
    outcomes = [Snooze(0.3), ValueError(), ValueError()]
    cron.hook("alert")(lambda run_id: None)

    @cron.hook(retries=1, backoff=0.3, on_failure="alert")
    def job():
        raise outcomes.pop(0)

    visit(lambda: cron.schedule(job, delay=0.5))
    wait_until(lambda: statuses(cron, "alert") == ["succeeded"])
    assert statuses(cron, "job") == ["snoozed", "failed", "failed"]


def test_its_events_start_as_their_rate_allows(cron, visit):
    cron.hook("job", rate="2/s")(lambda number: None)
    visit(lambda: cron.schedule_many("job", [{"args": [number]} for number in range(5)]))
    wait_until(lambda: statuses(cron, "job") == ["succeeded"] * 5)


def test_a_request_that_comes_too_soon_gets_its_pass_later(cron, visit, make_cron, store_url):
    """Another process stored the event, so only the request can start it."""
    other = make_cron(store_url)
    cron.hook("job")(lambda: None)
    visit(list)
    visit(lambda: other.schedule("job"))
    wait_until(lambda: statuses(cron, "job") == ["succeeded"])


@pytest.fixture
def passes(cron, monkeypatch):
    """When each pass in the background read the store."""
    store, times = services_of(cron).store, []
    read = store.hooks.earliest_due
    monkeypatch.setattr(store.hooks, "earliest_due", lambda *args: (read(*args), times.append(time.monotonic()))[0])
    return times


def test_an_event_starts_though_its_transaction_commits_after_a_pass(cron, visit, store_url, passes):
    cron.hook("job")(lambda: None)
    with sa.create_engine(store_url, poolclass=sa.NullPool).begin() as connection:
        cron.schedule("job", connection=connection)
        if not store_url.startswith("sqlite"):  # There a pass may wait for the one writer.
            before = len(passes)
            wait_until(lambda: len(passes) > before + 1)
    wait_until(lambda: statuses(cron, "job") == ["succeeded"])


def test_an_event_starts_once_another_process_has_let_its_hook_go(cron, visit, make_cron, store_url, passes):
    cron.hook("job")(lambda: None)
    with make_cron(store_url).lock("job"):
        visit(lambda: cron.schedule("job"))
        before = len(passes)
        wait_until(lambda: len(passes) > before + 1)
    wait_until(lambda: statuses(cron, "job") == ["succeeded"])


def test_then_it_makes_no_passes_and_leaves_a_hand_over_to_the_next_trigger(cron, visit, passes):
    done = threading.Event()

    @cron.hook
    def job():
        for _ in current_run().each(range(2)):
            wait_until(lambda: current_run().stopping or done.is_set())

    visit(lambda: cron.schedule("first"))
    wait_until(lambda: len(statuses(cron, "first")) == 2 and passes)
    wait_until(lambda: time.monotonic() - passes[-1] > 1.5 and not services_of(cron).dispatcher.wants_pass())
    store = services_of(cron).store
    on_stored, store.on_stored = store.on_stored, lambda *event: None  # As if another process had scheduled it.
    cron.schedule(job)
    store.on_stored = on_stored
    wait_until(lambda: cron.run_due(budget=0.3).snoozed)
    assert not services_of(cron).dispatcher.wants_pass()
    done.set()
    visit(list)
    wait_until(lambda: statuses(cron, "job") == ["snoozed", "succeeded"])
