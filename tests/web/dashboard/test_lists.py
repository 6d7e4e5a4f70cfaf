import pytest

from scheduler.domain import limits
from scheduler.operations.reports import browsing, scans
from tests.web.dashboard.visitor import HOSTILE, add_runs, corrupt, run_row

NOW = 1_750_000_000


@pytest.fixture
def hurried(monkeypatch):
    """Each page may read one short batch of rows."""
    monkeypatch.setattr(scans, "SCAN_SECONDS", 0)
    monkeypatch.setattr(scans, "_FIRST_BATCH", 10)
    monkeypatch.setattr(browsing, "_FEW", 10)


def test_search_finds_text_wherever_it_is_and_however_it_is_typed(cron, visit):
    @cron.hook("Mail/Ünï")
    def mail(*args, **kwargs):
        if args == (3,):
            raise ValueError("Mailbox full")

    cron.schedule(mail, ["Émile 🎉"], key="order:42")
    cron.schedule(mail, ["100%", 'say "hi"', "a\\b"], {"user_id": 7})
    cron.schedule(mail, [3], key="userXid")
    searches = {
        "": [1, 2, 3],
        "mail/Ünï": [1, 2, 3],
        "émile": [1],
        " ÉMILE  🎉": [1],
        "ORDER:42": [1],
        "%": [2],
        "user_id": [2],
        '"user_id": 7': [2],
        '"hi"': [2],
        "a\\b": [2],
        "order:42 100": [],
        "' OR 1=1 --": [],
    }
    visitor = visit(cron)
    assert {text: visitor.get("/events", q=text).event_ids for text in searches} == searches
    assert '["Émile 🎉"]' in visitor.get("/events").text
    cron.run_due()
    searches["mailbox FULL"] = [3]
    assert {text: visitor.get("/runs", q=text).run_ids[::-1] for text in searches} == searches
    assert "ValueError: Mailbox full" in visitor.get("/runs").text


def test_paging_meets_each_run_once_even_when_the_search_must_stop(cron, visit, hurried):
    statuses = {n: "crashed" if n % 30 == 0 else "failed" if n % 4 == 0 else "succeeded" for n in range(1, 71)}
    add_runs(cron, [run_row("ab"[n % 2], NOW + n, status=statuses[n], args=f"[{n % 23}000]") for n in statuses])
    visitor = visit(cron)
    for query, wanted in [
        ({}, lambda n: True),
        ({"hook": "b"}, lambda n: n % 2),
        ({"status": "Crashed"}, lambda n: statuses[n] == "crashed"),
        ({"status": "failed"}, lambda n: statuses[n] == "failed"),
        ({"status": "succeeded", "pick": "a"}, lambda n: statuses[n] == "succeeded" and n % 2 == 0),
        ({"q": "[1"}, lambda n: str(n % 23).startswith("1")),
        ({"q": "[7000", "hook": "b"}, lambda n: n in (7, 53)),
    ]:
        pages = list(visitor.pages("/runs", size=8, **query))
        assert [n for page in pages for n in page.run_ids] == [n for n in range(70, 0, -1) if wanted(n)], query
    assert "Older ones may match too" in pages[0].text and "Search on" in pages[0].links
    assert "may match" not in pages[-1].text


def test_paging_meets_each_event_once_even_when_the_search_must_stop(cron, visit, hurried):
    for n in range(1, 41):
        cron.schedule("ab"[n % 2], [f"x{n % 13}y"], at=NOW + n % 3)
    visitor, by_time = visit(cron), sorted(range(1, 41), key=lambda n: n % 3)
    for query, wanted in [
        ({}, lambda n: True),
        ({"hook": "a", "q": "x1"}, lambda n: n % 2 == 0 and n % 13 in (1, 10, 11, 12)),
        ({"q": "x5y"}, lambda n: n % 13 == 5),
    ]:
        pages = list(visitor.pages("/events", size=7, **query))
        assert [n for page in pages for n in page.event_ids] == list(filter(wanted, by_time)), query
    assert "Later ones may match too" in pages[0].text


def test_hostile_text_is_shown_as_text(lite, visit):
    @lite.hook(HOSTILE)
    def fail(*args):
        raise ValueError(HOSTILE + "\x1b[31m\u202e")

    lite.schedule(fail, [HOSTILE, "\0\ud800"], key=HOSTILE, every="1h")
    lite.run_due()
    for address in ("/", "/timeline", "/events", "/runs", "/runs/1"):
        page = visit(lite).get(address)
        assert HOSTILE in page.text
        assert [tag for tag, _ in page.elements if tag in ("script", "img")] == ["script"]
        assert not set(page.text) & set("\0\x1b\u202e")
    assert "\\x1b[31m\\u202e" in page.text and "\\u0000\\ud800" in page.text


def test_corrupt_rows_block_no_page(make_cron, store_url, clock, visit):
    cron = make_cron(store_url, clock=clock)
    damage = {
        "events": [{"args": "{"}, {"recurrence": "?"}, {"due_at": 2**62}, {"due_at": -(2**62)}],
        "runs": [{"args": "{"}, {"status": '"><b>'}, {"started_at": 2**62}, {"due_at": -5}, {"finished_at": -1}],
    }
    if store_url.startswith("sqlite"):
        damage["events"] += [{"due_at": "soon"}, {"attempt": "x"}]
        damage["runs"] += [{"started_at": "then"}, {"finished_at": "x"}, {"due_at": "x"}]
    add_runs(cron, [run_row("sync", NOW - 100 + 2 * n) for n in range(12)])
    cron.schedule_many("sync", [{"args": [n]} for n in range(8)])
    for table, changes in damage.items():
        for row_id, values in enumerate(changes, 2):
            corrupt(cron, table, row_id, **values)
    visitor = visit(cron)
    assert {
        visitor.get(address).status for address in ["/", "/hook?hook=sync", *(f"/runs/{n}" for n in range(1, 13))]
    } == {200}
    assert len(visitor.get("/runs").run_ids) == 12
    assert len(visitor.get("/events").event_ids) == 8
    assert {"/runs/1", "/runs/12"} <= {bar["href"] for bar in visitor.get("/timeline").all("a", "bar")}


@pytest.mark.parametrize(
    ("address", "status", "words"),
    [
        (f"/runs?size={limits.PAGE_SIZE + 1}", 400, f"from 1 to {limits.PAGE_SIZE}"),
        ("/events?size=0", 400, "Size must be"),
        ("/runs?before=" + "9" * 19, 400, "Before must be a whole number"),
        ("/runs?status=lost", 400, "Unknown status 'lost'"),
        ("/runs?q=" + "x" * 201, 200, "No run matches"),
        ("/runs?q=%00", 400, "NUL"),
        ("/events?hook=%00", 400, "NUL"),
        ("/runs/x", 400, "An id must be a whole number"),
        ("/runs/7", 404, "There is no run 7"),
        ("/timeline?span=1y", 400, "Span must be one of"),
        ("/timeline?until=0&span=30d", 200, "1970-01-01"),
        ("/events", 200, "Nothing is scheduled"),
    ],
)
def test_an_odd_address_gets_a_page_that_explains(lite, visit, address, status, words):
    page = visit(lite).get(address)
    assert page.status == status
    assert words in page.text


def test_the_overview_puts_findings_first(make_cron, sqlite_url, clock, visit):
    cron = make_cron(sqlite_url, clock=clock, timezone="Europe/Paris")
    cron.hook("backup", every="2h")(lambda: None)
    cron.run_due()
    page = visit(cron).get("/")
    assert "All is well" in page.text
    assert "backup Every 2 hours in 1 h 59 min 2025-06-15 19:06:00 1 event Succeeded" in page.text
    clock.advance(5 * 3600)
    text = visit(cron).get("/").text
    assert cron.health().findings
    for finding in cron.health().findings:
        assert text.index(finding.advice.replace("`", "")) < text.index("Hook and schedule")


def test_a_store_that_is_down_gives_a_page_without_its_address(make_cron, make_database, make_proxy, visit):
    url = make_database("postgresql")
    proxy = make_proxy(url)
    visitor = visit(make_cron(proxy.url_for(url)))
    assert visitor.get("/runs").status == 200
    proxy.cut()
    for page in map(visitor.get, ("/", "/timeline", "/events", "/runs", "/runs/1")):
        assert (page.status, page.response.mimetype) == (503, "text/html")
        assert "The store is unavailable" in page.text and "127.0.0.1" not in page.text
