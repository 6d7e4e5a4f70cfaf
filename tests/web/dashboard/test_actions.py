import threading
from concurrent.futures import ThreadPoolExecutor

from scheduler import current_run
from scheduler.app import services_of
from tests.support.health import rows
from tests.support.waiting import wait_until
from tests.web.dashboard.visitor import HOSTILE, corrupt


def settled(cron, runs):
    """Waits for so many runs to end, then makes sure that no other follows."""
    wait_until(lambda: sum(run.finished_at is not None for run in cron.runs()) >= runs)
    services_of(cron).dispatcher.wait()
    cron.run_due()
    assert len(cron.runs()) == runs


def test_run_now_runs_once_for_a_double_click_and_leaves_the_schedule(cron, visit):
    calls = []
    cron.hook("sync")(lambda site, deep: calls.append((site, deep)))
    event = cron.schedule("sync", ["é"], {"deep": True}, delay="1h", every="1h")
    visitor = visit(cron)
    page = visitor.get("/")
    colleagues_page = visitor.get("/")
    for _ in range(2):
        assert "to run now. Its schedule stays" in visitor.press(page, "Run now: sync").text
        settled(cron, 1)
    assert "not queued a second time" in visitor.press(colleagues_page, "Run now: sync").text
    settled(cron, 1)
    visitor.press(visitor.get("/"), "Run now: sync")
    settled(cron, 2)
    assert calls == [("é", True)] * 2
    assert cron.events() == [event]


def test_old_clicks_are_forgotten(cron, visit):
    cron.hook("sync")(lambda: None)
    event, store = cron.schedule("sync", delay="1h", every="1h"), services_of(cron).store
    store.write(lambda session: store.shared_values.lock(session, "run now", "of 1970"))
    store.write(lambda session: session.execute(store.tables.answers.insert().values(request="old", asked_at=1)))
    visitor = visit(cron)
    visitor.press(visitor.get("/"), "Run now: sync")
    marks = store.read(lambda session: session.execute(store.tables.marks.select()).all())
    assert [mark.name for mark in marks if mark.kind == "run now"] == [str(event.id)]
    [answer] = rows(cron, "answers")
    assert "Queued" in answer.answer


def test_simultaneous_clicks_run_once(cron, visit):
    cron.hook("sync")(lambda: None)
    cron.schedule("sync", delay="1h", every="1h")
    visitor = visit(cron)
    address, fields = visitor.get("/").forms["Run now: sync"]
    with ThreadPoolExecutor(6) as pool:
        answers = set(pool.map(lambda _: visitor.client.post(address, data=fields).text, range(6)))
    assert len(answers) == 1 and answers.pop().startswith("Queued “sync” to run now.")
    settled(cron, 1)


def test_run_now_brings_a_one_off_forward_and_does_not_wait_for_it(cron, visit):
    release = threading.Event()
    cron.hook("slow")(lambda: release.wait(60))
    cron.schedule("slow", delay="1h")
    visitor = visit(cron)
    page = visitor.get("/")
    visitor.press(visitor.get("/"), "Run now: slow")
    [run] = wait_until(lambda: cron.runs(status="running"))
    assert f"{run.host} (pid {run.pid}) Running for" in visitor.get("/").text
    assert "no longer pending" in visitor.press(page, "Run now: slow").text
    release.set()
    settled(cron, 1)
    assert cron.events() == []


def test_run_now_adds_nothing_to_an_occurrence_that_is_due(lite, visit):
    lite.hook("sync")(lambda: None)
    lite.schedule("sync", every="1h")
    visitor = visit(lite)
    visitor.press(visitor.get("/"), "Run now: sync")
    settled(lite, 1)


def test_run_now_runs_an_event_that_would_have_expired(make_cron, sqlite_url, clock, visit):
    cron = make_cron(sqlite_url, clock=clock)
    cron.hook("greet", expires="1h")(lambda: None)
    cron.schedule("greet")
    clock.advance(7200)
    visitor = visit(cron)
    visitor.press(visitor.get("/"), "Run now: greet")
    settled(cron, 1)
    assert cron.runs()[0].status == "succeeded"


def test_run_now_is_kept_while_the_hook_is_busy_unknown_or_paused(make_cron, sqlite_url, visit):
    worker, web = make_cron(sqlite_url), make_cron(sqlite_url)
    worker.hook("sync")(lambda: None)
    worker.schedule("sync", delay="1h", every="1h")

    def press(cron):
        visitor = visit(cron)
        return visitor.press(visitor.get("/events"), "Run now: event 1 of sync").text

    assert "does not know the hook" in press(web)
    with web.lock("sync"):
        assert "The hook is busy on" in press(worker)
        worker.pause("sync")
    assert "The hook is paused" in press(worker)
    assert (worker.runs(), len(worker.events())) == ([], 2)
    worker.resume("sync")
    worker.run_due()
    settled(worker, 1)


def test_pause_and_resume_take_any_name(cron, visit):
    name, visitor = HOSTILE + " \n ", visit(cron)
    cron.hook(name)(lambda: None)
    cron.schedule(name)
    label = HOSTILE + " \\n "
    paused = visitor.press(visitor.get("/"), f"Pause: {label}")
    assert f"Paused “{label}”" in paused.text
    assert "on every host" not in visitor.get("/").text
    assert cron.run_due().ran == 0
    visitor.press(paused, f"Resume: {label}")
    assert cron.run_due().ran == 1


def test_cancel_removes_just_that_event_and_asks_first_if_it_recurs(cron, visit):
    once, kept, recurring = (cron.schedule("sync", delay="1h", every=every) for every in (None, None, "1h"))
    visitor = visit(cron)
    page = visitor.get("/events?q=sync")
    assert "Cancelled event" in visitor.press(visitor.get("/events"), f"Cancel: event {once.id} of sync").text
    assert "no longer pending" in visitor.press(page, f"Cancel: event {once.id} of sync").text
    visitor.press(page, f"Run now: event {recurring.id} of sync")
    question = visitor.press(page, f"Cancel: event {recurring.id} of sync")
    assert "all of its future occurrences" in question.text
    assert len(cron.events()) == 3
    assert visitor.press(question, "Cancel the event").response.request.full_path == "/events?q=sync"
    assert cron.events() == [kept]


def test_cancel_warns_that_a_declared_schedule_comes_back_and_keeps_nothing_to_undo(lite, visit):
    lite.hook("sync", every="1h")(lambda: None)
    lite.run_due()
    visitor = visit(lite)
    question = visitor.press(visitor.get("/events"), "Cancel: event 1 of sync")
    assert "it comes back" in question.text
    assert "Undo" not in visitor.press(question, "Cancel the event").forms
    assert lite.events() == rows(lite, "cancelled_events") == []


def test_retry_runs_the_same_arguments_once(cron, visit):
    cron.hook("divide")(lambda number: number / (current_run().attempt - 1))
    cron.schedule("divide", [7])
    cron.run_due()
    [failed], visitor = cron.runs(), visit(cron)
    page = visitor.get(f"/runs/{failed.id}")
    assert "ZeroDivisionError" in page.text
    for _ in range(2):
        visitor.press(page, f"Retry: run {failed.id}")
        settled(cron, 2)
    assert (cron.runs()[0].status, cron.runs()[0].args) == ("succeeded", [7])


def test_a_run_tells_of_the_retry_that_is_queued_already(cron, visit):
    cron.hook("divide", retries=1, backoff="1h")(lambda: 1 / 0)
    cron.schedule("divide")
    cron.run_due()
    assert "A retry is queued already, due in " in visit(cron).get("/runs/1").text


def test_a_corrupt_event_cannot_be_run_but_can_be_cancelled(lite, visit):
    lite.schedule("sync", delay="1h", every="1h")
    corrupt(lite, "events", 1, args="[1,")
    visitor = visit(lite)
    page = visitor.get("/events")
    for _ in range(2):
        assert "Event 1 cannot run: its arguments are not JSON" in visitor.press(page, "Run now: event 1 of sync").text
    assert visitor.press(visitor.press(page, "Cancel: event 1 of sync"), "Cancel the event").event_ids == []
