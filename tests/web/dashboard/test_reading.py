"""What the pages say about runs and hooks."""

import re
import time

import pytest

from scheduler.app import services_of
from scheduler.domain.times import SECOND
from scheduler.operations.reports import suspect_events, timeline
from scheduler.store.leases import LeaseKey
from scheduler.web.dashboard import run_text
from tests.cli.commands import write_app
from tests.support.waiting import wait_until
from tests.web.dashboard.visitor import add_runs, run_row


def test_a_row_has_the_whole_message_or_says_that_it_was_cut(lite, visit):
    @lite.hook("save")
    def save(detail):
        raise ValueError(f"duplicate key\nDETAIL: {detail}")

    for detail in ("order 7 exists", "x" * 400):
        lite.schedule(save, [detail])
    lite.run_due()
    text = visit(lite).get("/runs").text
    assert "ValueError: duplicate key DETAIL: order 7 exists 1 Failed" in text and "xxx… Read all 2 Failed" in text


@pytest.mark.parametrize("error", [KeyError("k"), ExceptionGroup("several", [KeyError("k")])])
def test_a_runs_page_starts_with_the_error_in_the_apps_own_frames(lite, visit, error, monkeypatch):
    # Release 2 stored the frames by which it called the app.
    monkeypatch.setattr("scheduler.execution.calling._from_the_apps_code", lambda error: error.__traceback__)

    @lite.hook("save")
    def save():
        raise error

    lite.schedule(save)
    lite.run_due()
    own, whole = re.findall(r"<pre.*?</pre>", visit(lite).get("/runs/1").response.text, re.DOTALL)
    assert own.count("File ") == 1 and "in save\n" in own and "raise error" in own and "KeyError" in own
    assert whole.count("File ") > 1


@pytest.mark.parametrize(
    ("printed", "shown"),
    [
        ("10%\r55%\r100%\r\ndone\r", "100%\ndone"),
        ("copying\rOK", "OKpying"),
        ("copying\rOK\x1b[K", "OK"),
        ("copying\x1b[2K\x1b[1GOK", "OK"),
        ("a\x1b[1;31m<b>\nc\x1b[0m\td", 'a<span class="fg1 bold">&lt;b&gt;</span>\n<span class="fg1 bold">c</span>\td'),
        ("\x1b[38;2;0;200;0mok\x1b[39m \u202e", '<span class="fg2">ok</span> \\u202e'),
    ],
)
def test_output_is_shown_as_a_terminal_would(printed, shown):
    assert run_text.as_terminal(printed) == shown


def test_every_page_says_that_a_holder_is_silent(cron, visit):
    add_runs(cron, [run_row("sync", time.time() - 600, None)])
    store, visitor = services_of(cron).store, visit(cron)
    with store.session() as session:
        store.leases.take(session, [LeaseKey("sync", 0, "0" * 32)], "web-1", 4242, 3600 * SECOND)
        assert "Running" in visitor.get("/runs/1").text
        heard = (store.tables.runs.select().with_only_columns(store.tables.runs.c.started_at)).scalar_subquery()
        session.execute(store.tables.leases.update().values(heartbeat_at=heard + 90_500_000, expires_at=1))
    assert "Holder silent" in (text := visitor.get("/runs").text) and "1 min 30 s or more" in text
    assert "has been silent since" in (text := visitor.get("/runs/1").text) and "Running" not in text
    assert "silent" in (text := visitor.get("/").text) and "Running" not in text
    page = visitor.get("/timeline", span="15m")
    assert "1 run, 1 holder silent" in page.text and page.all("a", "holder_silent")
    assert [round(float(found["width"][:-1])) for tag, found in page.elements if tag == "rect"] == [10]


@pytest.mark.posix
@pytest.mark.parametrize("is_busy", [False, True])
def test_every_page_says_at_once_that_a_killed_worker_is_silent(
    lite, sqlite_url, visit, spawn, tmp_path, monkeypatch, is_busy
):
    if is_busy:  # The timeline counts such a lane by cell.
        monkeypatch.setattr(timeline, "BARS_IN_LANE", 0)
    write_app(tmp_path, sqlite_url, "import time\ncron.hook('sync')(lambda: time.sleep(600))", lease=3600)
    lite.schedule("sync")
    worker, visitor = spawn(["hookcron", "work"]), visit(lite)
    wait_until(lite.runs, 60)

    def texts():
        """Without the timeline's legend and the filter's choices, which name every status."""
        pages = map(visitor.get, ("/", "/runs", "/runs/1", "/timeline?span=15m"))
        return [re.sub("succeeded ?running.*|any status.*? search", "", page.text.lower()) for page in pages]

    assert all("running" in text and "silent" not in text for text in texts())
    worker.kill()
    worker.wait()
    for text in texts():
        assert "silent" in text and "running" not in text and "so far" not in text and "all is well" not in text
    lite.hook("sync")(lambda: None)
    lite.run_due()
    assert "Crashed" in (text := visitor.get("/runs").text) and "or less" in text and "silent" not in text
    assert "Finished Unknown. The crash was noticed at" in visitor.get("/runs/1").text
    assert "Longest" not in visitor.get("/hook", hook="sync").text


def test_a_repeated_hour_shows_its_offset(make_cron, sqlite_url, clock, visit):
    change = 1_761_440_400  # 2025-10-26 03:00 in Paris, which becomes 02:00
    clock.set(change + 1800)
    cron = make_cron(sqlite_url, clock=clock, timezone="Europe/Paris")
    add_runs(cron, [run_row("sync", change + offset) for offset in (-5400, -1800, 1800)])
    started = re.findall(r"ago 2025-10-26 (.*?) 0 ms|now 2025-10-26 (.*?) 0 ms", visit(cron).get("/runs").text)
    assert list(map("".join, started)) == ["02:30:00 +01:00", "02:30:00 +02:00", "01:30:00"]
    assert "02:50 CEST02:00 CET02:10 CET" in visit(cron).get("/timeline", span="1h").text


def test_a_hooks_page_has_its_schedule_its_policies_and_its_trend(make_cron, sqlite_url, clock, visit):
    cron = make_cron(sqlite_url, clock=clock)
    policies = {"retries": 2, "timeout": "1h", "catch_up": True, "formerly": "dump"}
    cron.hook("backup", crontab="0 3 * * *", ping="http://127.0.0.1:9/secret", **policies)(lambda: None)
    rows = [run_row("backup", clock() - 86_400 * (9 - n), 60 * (n + 1)) for n in range(8)]
    add_runs(cron, [*rows, run_row("backup", clock() - 9, 1, status="failed"), run_row("other", clock() - 5)])
    visitor = visit(cron)
    page = visitor.get(visitor.get("/runs/1").links["backup"])
    assert "The last 4 successful runs typically took 6 min, and the 4 before them 2 min" in page.text
    for words in ("03:00", "retries 2", "timeout 1 h", "catch_up Every missed", "formerly dump", "ping Set"):
        assert words in page.text
    assert "secret" not in page.response.text
    heights = [float(found["height"]) for tag, found in page.elements if tag == "rect"]
    assert heights == [15, 30, 45, 60, 75, 90, 105, 120, 4] and page.all("a", "failed")[0]["href"] == "/runs/9"
    assert visitor.press(page, "Pause: backup").forms["Resume: backup"]
    assert "has not loaded" in visitor.get("/hook", hook="other").text
    assert visitor.get("/hook", hook="unheard of").status == 404


def test_the_overview_does_not_say_that_all_is_well_from_a_sample(lite, visit, monkeypatch):
    lite.hook("mail")(print)
    lite.schedule_many("mail", [{"args": [number], "delay": "1h"} for number in range(21)])
    lite.run_due()
    assert "All is well" in (text := visit(lite).get("/").text) and "sample" not in text
    monkeypatch.setattr(suspect_events, "NEWEST", 20)
    assert "All is well" not in (text := visit(lite).get("/").text)
    assert "No problem was found" in text and "only a sample" in text
