"""What the pages say of an occurrence's life, and the buttons that follow from it."""

import re
import threading

import pytest

from scheduler import Snooze, current_run
from scheduler.operations.reports import overview
from tests.support.waiting import wait_until
from tests.web.dashboard.test_actions import settled

DAY = 86_400


@pytest.fixture
def cron(make_cron, store_url, clock):
    return make_cron(store_url, clock=clock)


def scripted(cron, name, steps, **policies):
    """Each run takes the next of these steps: it raises it, or succeeds for None."""

    @cron.hook(name, **policies)
    def job():
        if (step := steps.pop(0)) is not None:
            raise step


def passes(cron, clock, *gaps):
    for gap in gaps:
        clock.advance(gap)
        cron.run_due()


def occurrence(page):
    """How it ended, and the ids of its runs."""
    text = re.search("This occurrence (It .*) Details", page.text)[1]
    return text.partition(" Run ")[0], [int(n) for n in re.findall(r"Run (\d+)", text)]


def test_a_run_lists_its_own_occurrence_and_how_that_ended(cron, clock, visit):
    error = ValueError("no")
    scripted(cron, "digest", [error, error, Snooze(60), error, None, error, error, None], retries=1, backoff=[60])
    cron.schedule("digest", every="1d")
    passes(cron, clock, 0, 60, DAY - 60, 60, 60, DAY - 120, 60)
    ids, visitor = [None, *sorted(run.id for run in cron.runs())], visit(cron)
    assert "Failed A later run succeeded" in visitor.get(f"/runs/{ids[2]}").text
    visitor.press(visitor.get(f"/runs/{ids[2]}"), f"Run again: run {ids[2]}")
    settled(cron, 8)
    ids.append(cron.runs()[0].id)
    for ended, numbers in [("It succeeded.", [1, 2, 8]), ("It succeeded.", [3, 4, 5]), ("It was given up.", [6, 7])]:
        for number in numbers:
            words, runs = occurrence(visitor.get(f"/runs/{ids[number]}"))
            assert words.startswith(ended) and runs == [ids[n] for n in numbers]
    text = visitor.get(f"/runs/{ids[5]}").text
    assert "Scheduled for 2025-06-16 15:06:40" in text and "Due 2025-06-16 15:08:40" in text
    assert f"Previous occurrence Run {ids[1]} " in text and f"Next occurrence Run {ids[6]} " in text


def test_a_list_says_what_became_of_each_failure(cron, clock, visit):
    scripted(cron, "nightly", [ValueError(), None])
    scripted(cron, "mail", [ValueError()], retries=1, backoff="1h")
    cron.schedule("nightly", every="1d")
    cron.schedule("mail")
    cron.run_due()
    visitor = visit(cron)
    assert "Failed Given up" in (text := visitor.get("/runs").text) and "Failed Retry queued" in text
    cron.cancel("mail")
    passes(cron, clock, 3 * DAY)
    text = visitor.get("/runs").text
    assert "Failed A later run succeeded" in text and "Failed Retry cancelled" in text and "2 d 2 missed" in text
    assert "Failed Given up" not in text and "Retry all" not in text


def test_a_cancelled_run_is_retried_once_however_often_that_is_asked_for(cron, visit):
    release = threading.Event()
    cron.hook("job")(lambda: wait_until(lambda: current_run().cancelled or release.is_set()))
    cron.schedule("job")
    cron.start()
    [run] = wait_until(cron.runs)
    cron.cancel_run(run.id)
    wait_until(lambda: cron.get_run(run.id).finished_at)
    visitor, label = visit(cron), f"Retry: run {run.id}"
    first, second = visitor.get("/runs"), visitor.get("/runs")
    visitor.press(first, label)
    wait_until(lambda: cron.runs(status="running"))
    assert label not in (page := visitor.get("/runs")).forms and "A later attempt has begun" in page.text
    assert "retried already" in visitor.press(second, label).text
    release.set()
    settled(cron, 2)


@pytest.mark.parametrize(("button", "second_start"), [("Retry", 600), ("Start over", None)])
def test_a_retry_goes_on_from_a_checkpoint_unless_it_is_to_start_over(cron, visit, button, second_start):
    starts = []

    @cron.hook()
    def newsletter():
        starts.append(current_run().last_checkpoint)
        if current_run().attempt == 1:
            current_run().checkpoint(600)
            raise OSError

    cron.schedule(newsletter)
    cron.run_due()
    visitor = visit(cron)
    visitor.press(visitor.get("/runs/1"), f"{button}: run 1")
    settled(cron, 2)
    assert starts == [None, second_start]
    assert "Start over" not in visitor.get(f"/runs/{cron.runs()[0].id}").text


def test_one_key_can_be_paused_and_is_not_late_meanwhile(cron, clock, visit):
    cron.hook("report")(lambda: None)
    key, visitor = "customer 7/é", visit(cron)
    cron.schedule("report", key=key, every="1d")
    assert f"Paused the key “{key}” of “report”" in visitor.press(visitor.get("/events"), f"Pause key: {key}").text
    cron.schedule("report", key="other")
    passes(cron, clock, 7200)
    assert [run.key for run in cron.runs()] == ["other"]
    page = visitor.get("/events")
    assert "Waits for its key to be resumed" in page.text and not page.all("td", "overdue")
    assert not visitor.get("/timeline").all("line", "waiting")
    assert "All is well" in (text := visitor.get("/").text) and "1 key paused Paused by key" in text
    visitor.press(visitor.get("/hook", hook="report"), f"Resume key: {key}")
    assert visitor.get("/events").all("td", "overdue") and visitor.get("/timeline").all("line", "waiting")
    assert cron.run_due().ran == 1


def test_a_schedule_behind_its_own_snooze_is_not_late(cron, clock, visit):
    scripted(cron, "sync", [Snooze("1d")])
    cron.schedule("sync", every="1m")
    passes(cron, clock, 0, 7200)
    page = visit(cron).get("/events")
    assert "Waits for an earlier occurrence" in page.text and not page.all("td", "overdue")
    assert not visit(cron).get("/timeline").all("line", "waiting")


def test_retry_all_says_what_will_wait(cron, visit):
    cron.hook("divide")(lambda n: n / 0)
    cron.schedule_many("divide", [{"args": [n], "key": f"k{n}"} for n in range(3)])
    cron.run_due()
    visitor = visit(cron)
    for pause, waiting in (({"key": "k1"}, 1), ({}, 2)):
        cron.pause("divide", **pause)
        question = visitor.get("/runs/retry")
        assert f"the hook or the key: {waiting}." in question.text and "dashboard's process" not in question.text
        [label] = [label for label in question.forms if label.startswith("Retry")]
        assert f"waiting until you resume the hook or the key: {waiting}." in visitor.press(question, label).text
        settled(cron, 5)


def test_dismissing_all_of_a_hooks_failures_clears_its_error_until_it_fails_again(cron, clock, visit):
    def failing():
        return [finding.severity for finding in cron.health().findings if finding.kind == "failing"]

    scripted(cron, "sync", [ValueError()] * 9, retries=1, backoff=[60])
    cron.schedule("sync", every="1h")
    passes(cron, clock, 0, 60, 3540, 60, 3540)  # Two were given up, and the third waits for its retry.
    visitor, oldest = visit(cron), cron.runs()[-2].id
    visitor.press(visitor.get("/runs"), f"Dismiss: run {oldest}")
    assert failing() == ["error"]
    assert "All is well" in visitor.press(visitor.get("/runs/dismiss", back="/"), "Dismiss 1 failure").text
    passes(cron, clock, 60)
    assert failing() == ["error"]


def test_a_groups_progress_is_counted_or_if_it_is_large_estimated(cron, clock, visit, monkeypatch):
    cron.hook("invoice")(lambda n: 1 / n)
    cron.hook("summary")(lambda: None)
    cron.schedule_many("invoice", [{"args": [n], "delay": 60 * (n // 4)} for n in range(8)], then="summary")
    cron.run_due()
    visitor = visit(cron)
    assert "invoice, then summary added now 4 of 8 ended: 3 succeeded, 1 failed" in visitor.get("/").text
    monkeypatch.setattr(overview, "_MEMBERS_READ", 5)
    assert "About 4 of 8 ended Hooks" in visitor.get("/").text
    passes(cron, clock, 60, 1)
    assert "Groups" not in visitor.get("/").text
    assert "8 of 8 ended: 7 succeeded, 1 failed" in visitor.get("/hook", hook="invoice").text
    assert "It follows 8 events of invoice: 7 succeeded" in visitor.get(f"/runs/{cron.runs('summary')[0].id}").text
