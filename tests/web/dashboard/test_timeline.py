import re

import pytest

from scheduler.operations.reports import scans, timeline
from tests.web.dashboard.visitor import add_runs, run_row

NOW = 1_750_000_000


@pytest.fixture
def cron(make_cron, store_url, clock):
    return make_cron(store_url, clock=clock)


def bars(page):
    """By address: a bar's classes, where it is, and where its line of lateness starts."""
    found = {}
    for tag, attributes in page.elements:
        if tag == "a":
            bar = found.setdefault(attributes["href"], {}) if "bar" in attributes.get("class", "") else {}
            bar["kind"] = attributes.get("class")
        elif tag == "rect":
            bar.update({name: float(attributes[name].rstrip("%")) for name in ("x", "width", "y")})
        elif tag == "line" and "late" in attributes["class"]:
            bar.update(due=float(attributes["x1"].rstrip("%")), waited="waited" in attributes["class"])
    return found


def test_each_run_in_the_window_is_a_bar_at_its_time(cron, visit):
    add_runs(
        cron,
        [
            run_row("stuck", NOW - 90_000, None),
            run_row("sync", NOW - 9000),
            run_row("sync", NOW - 7200, 3960),
            run_row("sync", NOW - 3240, 360, late=180, status="failed"),
            run_row("sync", NOW - 1800, 36, late=360),
            run_row("wide", NOW - 900, 720),
            run_row("wide", NOW - 720, 36),
        ],
    )
    cron.schedule("sync", at=NOW - 900)
    visitor = visit(cron)
    page = visitor.get("/timeline", span="1h")
    assert bars(page) == {
        "/runs/1": {"kind": "bar running", "x": 0, "width": 100, "y": 8},
        "/runs/3": {"kind": "bar succeeded", "x": 0, "width": 10, "y": 8},
        "/runs/4": {"kind": "bar failed", "x": 10, "width": 10, "y": 8, "due": 5, "waited": True},
        "/runs/5": {"kind": "bar succeeded", "x": 50, "width": 1, "y": 8, "due": 40, "waited": False},
        "/runs/6": {"kind": "bar succeeded", "x": 75, "width": 20, "y": 8},
        "/runs/7": {"kind": "bar succeeded", "x": 80, "width": 1, "y": 18},
    }
    assert "3 runs, 1 failed, up to 6 min late; waiting for 15 min" in page.text
    assert [line["x1"] for line in page.all("line", "waiting")] == ["75.0%"]
    assert bars(visitor.get(page.links["Earlier"])).keys() == {"/runs/1", "/runs/3"}


def test_a_busy_lane_keeps_its_counts_its_gap_and_its_one_failure(cron, visit, monkeypatch):
    monkeypatch.setattr(timeline, "BARS_IN_LANE", 50)
    monkeypatch.setattr(scans, "_FIRST_BATCH", 100)
    rows = [run_row("busy", NOW - ago) for ago in range(4000, 0, -5) if not 1800 < ago <= 2700]
    rows[-100]["status"] = "failed"
    add_runs(cron, [run_row("calm", NOW - 4001, 500), *rows])
    visitor = visit(cron)
    page = visitor.get("/timeline", span="1h")
    assert "540 runs, 1 failed" in page.text
    groups = [bar for bar in bars(page).values() if "group" in bar["kind"]]
    assert len(groups) <= timeline.CELLS
    assert not [bar for bar in groups if bar["x"] < 50 and bar["x"] + bar["width"] > 25]
    assert [bar["href"] for bar in page.all("a", "failed")] == [f"/runs/{len(rows) - 98}"]
    zoomed = visitor.get(page.all("a", "group")[5]["href"])
    assert zoomed.all("a", "bar") and not zoomed.all("a", "group")

    monkeypatch.setattr(scans, "SCAN_SECONDS", 0)
    page = visitor.get("/timeline", span="1h")
    assert "100+ runs, 1 failed" in page.text and "calm 1 run" in page.text
    assert [round(float(part["width"][:-1])) for part in page.all("rect", "uncounted")] == [86]
    assert f"until={(NOW - 500) * 10**6}" in page.links["Go on from there"]


def test_a_window_in_which_nothing_ran_shows_what_was_overdue(cron, visit):
    noon = NOW - 7200
    add_runs(cron, [run_row("calm", noon + 2200, late=1), run_row("sync", noon + 2400, late=2400)])
    page = visit(cron).get("/timeline", span="15m", until=(noon + 2100) * 10**6)
    assert "sync No runs; by then overdue for 35 min" in page.text and "calm No runs sync" in page.text
    assert [line["x1"] for line in page.all("line", "waiting")] == ["0%"]


def test_lanes_are_paged(lite, visit):
    for n in range(30):
        lite.hook(f"hook-{n:02}")(print)
    assert [len(page.all("a", "name")) for page in visit(lite).pages("/timeline")] == [25, 5]


def test_ticks_stay_on_the_wall_clock_when_it_changes(make_cron, sqlite_url, clock, visit):
    clock.set(1_743_336_000)  # 2025-03-30 14:00 in Paris, where that day has 23 hours
    cron = make_cron(sqlite_url, clock=clock, timezone="Europe/Paris")
    cron.hook("sync")(print)
    ticks = re.findall(r'<text x="(\d+)[^>]*>([^<]+)', visit(cron).get("/timeline", span="24h").response.text)
    assert ticks == [
        ("12", "16:00"),
        ("29", "20:00"),
        ("45", "30 Mar"),
        ("58", "04:00"),
        ("75", "08:00"),
        ("91", "12:00"),
    ]
