import os
import time

import pytest

from scheduler import current_run
from scheduler.app import services_of
from tests.support.health import rows
from tests.web.dashboard.test_actions import settled
from tests.web.dashboard.visitor import Page, add_runs, run_row


def test_cancel_names_the_work_and_can_be_undone_once(cron, visit):
    event = cron.schedule("remind", [4711], delay="1h", key="order:4711", priority=3, lock_name="customer:7")
    visitor, label = visit(cron), f"Cancel: event {event.id} of remind"
    before = visitor.get("/events")
    page = visitor.get("/events")
    lost, after = visitor.press(page, label), visitor.press(page, label)
    assert "Cancelled event 1 of “remind” (key “order:4711”, arguments [4711])" in after.text
    assert cron.events() == []
    for _ in range(2):
        assert "is back" in visitor.press(after, "Undo").text
    assert "nothing to undo" in visitor.press(lost, "Undo").text
    assert "has changed since" in visitor.press(before, label).text
    assert cron.events() == [event]


def test_undo_does_not_double_a_key_and_is_forgotten_after_an_hour(make_cron, store_url, clock, visit):
    cron = make_cron(store_url, clock=clock)
    cron.schedule("remind", [1], delay="9h", key="order")
    visitor = visit(cron)
    after = visitor.press(visitor.get("/events"), "Cancel: event 1 of remind")
    newer = cron.schedule("remind", [2], delay="9h", key="order")
    assert "so this one stays cancelled" in visitor.press(after, "Undo").text
    assert cron.events() == [newer]
    clock.advance(3700)
    cron.run_due()
    assert rows(cron, "cancelled_events") == []


@pytest.mark.parametrize("every", [None, "1h"])
@pytest.mark.parametrize("button", ["Run now", "Cancel"])
def test_an_event_that_was_replaced_is_left_alone(lite, visit, every, button):
    lite.schedule("remind", [1], delay="1h", key="order", every=every)
    visitor = visit(lite)
    page = visitor.get("/events")
    event = lite.schedule("remind", [2], delay="1h", key="order", every=every, if_exists="replace")
    assert "has changed since" in visitor.press(page, f"{button}: event 1 of remind").text
    assert lite.events() == [event]


@pytest.mark.parametrize("key", [None, "order"])
def test_a_queued_retry_is_offered_instead_of_a_second(cron, visit, key):
    cron.hook("divide", retries=1, backoff="1h")(lambda: 1 / (current_run().attempt - 1))
    cron.schedule("divide", key=key)
    cron.run_due()
    visitor = visit(cron)
    assert "Run it now: the retry of run 1" in visitor.get("/runs").forms
    csrf = visitor.client.get_cookie("hookcron_csrf").value
    answer = Page(visitor.client.post("/runs/1/retry", data={"csrf": csrf}, follow_redirects=True))
    assert "is queued already, due in" in answer.text
    visitor.press(answer, "Run it now")
    settled(cron, 2)
    assert cron.events() == []


def test_a_retry_keeps_its_key_and_resolves_the_failure(cron, visit):
    cron.hook("divide")(lambda n: 1 / (current_run().attempt - 1))
    cron.schedule("divide", [7], key="order:7")
    cron.run_due()
    visitor = visit(cron)
    assert "1 run was given up" in visitor.get("/").text and "All is well" not in visitor.get("/").text
    page = visitor.get("/runs/1")
    assert f"(pid {os.getpid()}), runs it unless" in page.text and "That process started at" in page.text
    assert page.text.index("ZeroDivisionError") < page.text.index("Arguments") < page.text.index("Holder")
    visitor.press(page, "Retry: run 1")
    settled(cron, 2)
    second = cron.runs()[0].id
    assert "Failed A later attempt succeeded" in visitor.get("/runs/1").text
    assert "It succeeded. Run 1 Failed" in visitor.get(f"/runs/{second}").text
    assert visitor.get("/runs", key="order:7").run_ids == visitor.get("/runs", q="order:7").run_ids == [second, 1]
    assert "All is well" in visitor.get("/").text


def test_a_failure_that_was_retried_runs_once_more_only_on_purpose(lite, visit):
    lite.hook("divide")(lambda: 1 / (current_run().attempt - 1))
    lite.schedule("divide")
    lite.run_due()
    visitor = visit(lite)
    page = visitor.get("/runs/1")
    visitor.press(visitor.get("/runs/1"), "Retry: run 1")
    settled(lite, 2)
    assert not visitor.get("/runs/1").all("form", "action")
    assert "retried already" in visitor.press(page, "Retry: run 1").text
    settled(lite, 2)
    visitor.press(visitor.get("/runs/2"), "Run again: run 2")
    settled(lite, 3)


def test_a_retry_from_code_is_linked_too(lite, visit):
    lite.hook("divide")(lambda n: n / (current_run().attempt - 1))
    lite.schedule_many("divide", [{"args": [1]}, {"args": [2]}])
    lite.run_due()
    lite.retry(1)
    visitor = visit(lite)
    assert "A retry is queued already" in visitor.get("/runs/1").text
    lite.run_due()
    text = visitor.get("/runs/1").text
    assert "Its latest attempt is run 3" in text and "Run 2" not in text
    assert "It succeeded. Run 1 Failed" in visitor.get("/runs/3").text


@pytest.mark.parametrize(("verb", "done", "queued"), [("Retry", "Retried", 120), ("Dismiss", "Dismissed", 0)])
def test_a_bulk_action_takes_just_the_failures_that_it_counted(cron, visit, verb, done, queued):
    def failure(n, error="Gateway"):
        return run_row("sync", time.time() - 900 + n, status="failed", origin_id=n, error=error, args=f"[{n}]")

    add_runs(cron, [*map(failure, range(120)), failure(200, "Other")])
    visitor = visit(cron)
    question = visitor.get(visitor.get("/runs", q="gateway").links[f"{verb} all failures"])
    add_runs(cron, [failure(201)])
    for _ in range(2):
        assert f"{done} 120 failures." in visitor.press(question, f"{verb} 120 failures").text
    services_of(cron).dispatcher.wait()
    assert len(cron.events()) == queued
    assert len(visitor.get("/runs", status="given_up").run_ids) == 2


def test_a_bulk_cancel_spares_what_has_changed_since_the_question(cron, visit):
    cron.schedule_many("remind", [{"key": f"k{n}", "lock_name": f"c{n % 2}", "delay": "1h"} for n in range(6)])
    visitor = visit(cron)
    question = visitor.get(visitor.get("/events", lock_name="c0").links["Cancel all that match"])
    cron.schedule("remind", key="k0", delay="2h", if_exists="replace")
    for _ in range(2):
        assert "Cancelled 2 events. Left out: 1" in visitor.press(question, "Cancel 3 events").text
    assert [event.key for event in cron.events()] == ["k1", "k3", "k5", "k0"]


def test_a_browser_gets_a_page_for_a_wrong_address(lite, visit):
    client = visit(lite).client
    chrome = (
        "text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,*/*;q=0.8,application/signed-exchange;v=b3"
    )
    for address, status, words in (("/nothing", 404, "no page at this address"), ("/pause", 405, "is not a page")):
        page = Page(client.get(address, headers={"Accept": chrome}))
        assert (page.status, words in page.text) == (status, True)
        assert client.get(address).is_json and client.get(address, headers={"Accept": "*/*"}).is_json
