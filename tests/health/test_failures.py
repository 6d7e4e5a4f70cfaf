import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from click.testing import CliRunner
from werkzeug.test import Client

from scheduler.app import services_of
from scheduler.cli import main
from scheduler.cli.application import Application
from scheduler.operations.reports import overview, suspect_events
from scheduler.operations.reports.browsing import Browsing
from scheduler.operations.reports.search import Filter
from scheduler.web import create_app
from tests.support.health import execute, found, rows
from tests.support.waiting import wait_until
from tests.web.dashboard.visitor import add_runs, run_row

GIVEN_UP, FAILING = [("given_up", "sync", "warning")], [("failing", "sync", "warning")]


def failures(cron, *words):
    return CliRunner().invoke(main, ["failures", *words], obj=Application(cron)).output.strip()


def test_a_key_that_keeps_failing_is_found_among_successes(cron, clock):
    broken = {1}
    cron.hook("sync", retries=1, backoff="1s")(lambda n: 1 / (n not in broken))
    for n in range(3):
        cron.schedule("sync", [n], key=f"customer:{n}", every="1h")

    def hour():
        for seconds in (2, 3598):
            cron.schedule("sync", [9], delay=1)  # So that a success is the hook's last run.
            cron.run_due()
            clock.advance(seconds)
        cron.run_due()
        return [finding for finding in cron.health().findings if finding.kind == "failing"]

    assert hour() == []  # Two occurrences and a retry.
    [finding] = hour()
    assert (finding.hook, finding.severity) == ("sync", "warning")
    assert "'customer:1' has failed 3 times" in finding.message
    assert failures(cron, "dismiss", str(cron.runs(status="failed")[0].id)) == "Dismissed 1 failure."
    assert found(cron) == GIVEN_UP
    assert [len(hour()) for _ in range(3)] == [0, 0, 1]
    broken.clear()
    assert (hour(), found(cron)) == ([], [])


def test_thousands_of_keys_make_one_finding(local, clock):
    failed = [run_row("sync", clock() - 9, status="failed", event_key=f"k{n % 1200}") for n in range(3600)]
    add_runs(local, [*failed, run_row("sync", clock() - 5)])
    [finding] = local.health().findings
    assert finding.message.startswith("1,200 keys keep failing.")
    local.pause("sync")
    assert local.health().findings[0].message.startswith("1,000+ runs")
    assert failures(local, "dismiss", "--all") == "Dismissed 3600 failures."


def test_given_up_work_is_a_warning_until_it_is_retried_or_dismissed(cron, clock):
    broken = {1, 2, 3}
    cron.hook("sync")(lambda n: 1 / (n not in broken))
    for n in (1, 2, 0, 3):
        cron.schedule("sync", [n], key="customer")
        cron.run_due()
    cron.pause("sync")
    assert found(cron) == GIVEN_UP and cron.health().ok
    assert failures(cron, "list", "--format=count") == "3"
    assert "in one way" in failures(cron, "dismiss")
    assert "run 3 has not ended in failure" in failures(cron, "dismiss", "1", "3")
    cron.retry(1)
    failures(cron, "dismiss", "2")
    assert found(cron) == GIVEN_UP
    first, second = (failures(cron, "retry", "--hook=sync") for _ in range(2))
    assert first == "Retried 1 failure.\nWarning: paused, so waiting for hookcron resume: 1"
    assert second == "Retried 0 failures."
    assert [(event.args, event.key) for event in cron.events()] == [([1], "customer"), ([3], "customer")]
    assert found(cron) == []


@pytest.mark.parametrize("options", [{"every": "1h"}, {"key": "customer"}])
def test_a_later_success_of_the_same_work_resolves_a_failure(cron, clock, options):
    divisors = [0, 1]
    cron.hook("sync")(lambda: 1 / divisors.pop(0))
    for expected in (GIVEN_UP, []):
        if not cron.events():
            cron.schedule("sync", **options)
        cron.run_due()
        assert found(cron) == expected
        clock.advance(3600)
    cron.pause("sync")
    cron.run_due()
    assert {run.id: run.resolution for run in rows(cron, "runs")} == {1: "superseded", 2: None}


def test_the_failed_occurrences_of_one_event_share_a_retry(local, clock):
    local.hook("sync", every="1h")(lambda: 1 / 0)
    for _ in range(3):
        local.run_due()
        clock.advance(3600)
    assert failures(local, "retry", "--all") == "Retried 3 failures."
    assert sorted(event.attempt for event in local.events()) == [1, 2]


def test_a_run_by_hand_is_no_trigger(local, clock):
    local.hook("sync", every="1d")(print)
    local.run_due()
    clock.advance(3600)
    site = Client(create_app(local, token="sesame-of-some-length"))
    site.post("/events/1/run", headers={"Authorization": "Bearer sesame-of-some-length"})
    wait_until(lambda: len(local.runs(status="succeeded")) == 2)
    services_of(local).dispatcher.wait()
    services_of(local).dispatcher.run_now(local.events())
    assert len(local.runs()) == 3
    assert found(local) == [("no_trigger", None, "warning")]
    local.run_due()
    assert found(local) == []


def test_a_flood_of_health_requests_makes_one_check(local, clock):
    app, checks, together = create_app(local, token="sesame-of-some-length"), [], threading.Barrier(16)
    check = local.health
    local.health = lambda: checks.append(1) or check()

    def ask(_):
        together.wait(60)
        return Client(app).get("/health").status_code

    with ThreadPoolExecutor(16) as pool:
        assert (set(pool.map(ask, range(16))), len(checks)) == ({200}, 1)
        clock.advance(2)
        assert (set(pool.map(ask, range(16))), len(checks)) == ({200}, 2)


def test_housekeeping_finds_what_health_has_no_time_for_in_a_large_store(cron, clock, monkeypatch):
    monkeypatch.setattr(suspect_events, "NEWEST", 5)
    monkeypatch.setattr(suspect_events, "_STRETCH", 8)
    monkeypatch.setattr(overview, "_MANY_EVENTS", 10)
    monkeypatch.setattr(overview, "_COUNTED_OF_MANY", 4)
    cron.hook("sync")(print)
    cron.schedule_many("sync", [{"args": [n], "delay": "9d"} for n in (*range(10), 9, *range(10, 20))])
    cron.schedule_many("other", [{"args": [n], "delay": "9d"} for n in range(5)])
    events = services_of(cron).store.tables.events
    execute(cron, events.update().where(events.c.id == 2).values(kwargs=sa.literal("?")))
    assert "4+ events wait" in cron.health().findings[1].message
    for _ in range(2):
        assert ("duplicate", "sync", "warning") not in found(cron)
        cron.run_due()
        clock.advance(60)
    assert ("duplicate", "sync", "warning") in found(cron)


def after_housekeeping(cron, clock):
    clock.advance(60)
    cron.run_due()
    return found(cron)


def test_a_key_fails_in_a_row_across_housekeeping(cron, clock):
    cron.hook("sync")(print)
    seen = []
    for status in ("failed", "failed", "failed", "succeeded"):
        verdict = "continued" if status == "failed" else status
        run = run_row("sync", clock(), 0, status=status, event_key="k", retry_delay=1, verdict=verdict)
        add_runs(cron, [run, run_row("sync", clock(), 0, retry_delay=1, verdict="succeeded")])
        seen.append((found(cron), after_housekeeping(cron, clock), after_housekeeping(cron, clock)))
    assert seen == [([],) * 3, ([],) * 3, (FAILING,) * 3, ([],) * 3]


def test_runs_that_housekeeping_passed_while_they_were_open_are_still_judged(cron, clock):
    cron.hook("sync")(print)
    runs = services_of(cron).store.tables.runs
    failed = run_row("sync", clock(), 0, status="failed", event_key="k", resolution="retried")
    overdue = run_row("sync", clock(), None, status="timed_out", event_key="k", resolution=None)
    add_runs(cron, [failed, failed, overdue, run_row("sync", clock(), 0, resolution=None)])
    assert found(cron) == after_housekeeping(cron, clock) == [("stuck", "sync", "error")]
    execute(cron, runs.update().where(runs.c.id == 3).values(finished_at=runs.c.started_at))
    assert found(cron) == after_housekeeping(cron, clock) == FAILING
    assert failures(cron, "list", "--format=count") == "1"


def test_given_up_runs_are_listed_page_by_page(cron, clock, monkeypatch):
    monkeypatch.setattr("scheduler.store.failures._BATCH", 2)
    cron.hook("sync")(print)
    batch = [*[run_row("sync", clock(), 0, status="failed")] * 4, run_row("sync", clock(), 0)]
    add_runs(cron, batch)
    after_housekeeping(cron, clock)
    add_runs(cron, batch)
    store, listed, before = services_of(cron).store, [], None
    with store.session() as session:
        for _ in range(3):
            page = Browsing(store).runs(session, wanted=Filter(given_up=True), before=before, size=3)
            listed.append([run.id for run in page.rows])
            before = page.rest and page.rest.id
    assert (listed, before) == ([[9, 8, 7], [6, 4, 3], [2, 1]], None)
    assert failures(cron, "dismiss", "--all") == "Dismissed 8 failures."
