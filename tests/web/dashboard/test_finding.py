import pytest

from tests.web.dashboard.visitor import add_output, add_runs, run_row

NOW = 1_750_000_000


def test_a_whole_number_comes_before_longer_ones_and_filters_are_exact(cron, visit):
    cron.hook("remind")(lambda n: None)
    for n in (47110, 47111, 4711, 14711, 47112):
        cron.schedule("remind", [n], key=f"order:{n}", lock_name=f"customer:{n}", at=NOW)
    visitor = visit(cron)
    assert [n for page in visitor.pages("/events", q="4711", size=2) for n in page.event_ids] == [3, 1, 2, 4, 5]
    for query in ({"key": "order:4711"}, {"lock_name": "customer:4711"}):
        assert visitor.get("/events", **query).event_ids == [3]
    cron.run_due()
    exact = next(run.id for run in cron.runs() if run.args == [4711])
    found = [n for page in visitor.pages("/runs", q="4711", size=2) for n in page.run_ids]
    assert (found[0], len(found), len(set(found))) == (exact, 5, 5)
    for query in ({"key": "order:4711"}, {"lock_name": "customer:4711", "status": "succeeded"}):
        assert visitor.get("/runs", **query).run_ids == [exact]


def test_a_pasted_traceback_finds_its_run(lite, visit):
    @lite.hook("charge")
    def charge(order):
        raise ValueError(f"order {order} was declined: " + " ".join(f"reason-{chr(97 + n % 26)}" for n in range(900)))

    lite.schedule_many("charge", [{"args": [n]} for n in (123456, 654321)])
    lite.run_due()
    visitor, run = visit(lite), lite.runs()[0]
    page = visitor.press(visitor.get("/runs"), "Search", q=run.error)
    assert page.run_ids == [run.id]
    assert len(page.response.request.query_string) < 1000


def test_an_exception_group_is_summarised_by_its_members(lite, visit):
    @lite.hook("fetch")
    def fetch():
        try:
            int("x")
        except ValueError as error:
            raise ExceptionGroup("outer", [error, ExceptionGroup("inner", [KeyError("k"), KeyError("k")])]) from None

    lite.schedule("fetch")
    lite.run_due()
    summary = "ValueError: invalid literal for int() with base 10: 'x' | KeyError: 'k' "
    assert summary + "Found in: error" in visit(lite).get("/runs", q=summary).text


def test_lateness_shows_at_every_zoom(make_cron, sqlite_url, clock, visit):
    cron = make_cron(sqlite_url, clock=clock)
    add_runs(cron, [run_row("sync", clock() - 30, late=660)])
    for span in ("1h", "24h", "30d"):
        page = visit(cron).get("/timeline", span=span)
        [line] = page.all("line", "late")
        assert float(line["x2"][:-1]) - float(line["x1"][:-1]) > 1
        assert "up to 11 min late" in page.text


def test_an_unknown_zone_falls_back_to_the_schedulers(lite, visit):
    visitor = visit(lite)
    for zone in ("Nowhere", "../x", "Europe", ""):
        visitor.client.set_cookie("hookcron_zone", zone)
        assert "Times in UTC" in visitor.get("/").text


def test_a_search_understands_what_people_type(cron, visit):
    cron.hook("remind")(lambda order_id: None)
    cron.hook("greet")(lambda customer_id: None)
    frames = 'Traceback (most recent call last):\n  File "jobs.py", line 87, in greet\n    send()\nOSError: down'
    add_runs(
        cron,
        [
            run_row("remind", NOW - 86_400, args="[87]"),
            run_row("remind", NOW + 1, args="[4711]", status="timed_out"),
            run_row("ship", NOW + 2, kwargs='{"order_id":"4711"}'),
            run_row("greet", NOW + 3, args="[4711]"),
            run_row("greet", NOW + 4, args="[2]", status="failed", error=frames),
            run_row("backup", NOW + 5, status="failed", error="The command exited with status 9."),
            run_row("ship", NOW + 6, kwargs='{"order_id":47110}'),
        ],
    )
    add_output(cron, 6, "pg_dump: No space left on device\n" + "é" * 2000 + "\n\x1b[31mgiving up\x1b[0m\n\n")
    searches = {
        "#4711": [4, 3, 2, 7],
        '"4711"': [4, 3, 2, 7],
        "\u201c4711\u201d": [4, 3, 2, 7],
        "order_id=4711": [3, 2],
        "4711 failed": [2],
        "timed out": [2],
        "run #6": [6],
        "2": [5, 2],
        "87": [1, 5],
        "remind 2025-06-14": [1],
        "SPACE": [6],
    }
    visitor = visit(cron)
    assert {text: visitor.get("/runs", q=text).run_ids for text in searches} == searches
    assert "status 9. giving up Found in: output pg_dump: No space left on" in visitor.get("/runs", q="space").text
    assert 'Found in: error File "jobs.py", line 87' in visitor.get("/runs", q="87").text
    assert "status 9. giving up 6 Failed" in visitor.get("/runs").text


def test_a_date_is_a_day_in_the_viewers_zone(cron, visit):
    midnight = 1_750_024_800  # 2025-06-16 00:00 in Paris
    times = [midnight - 1, midnight, midnight + 86_399, midnight + 86_400]
    add_runs(cron, [run_row("sync", at, status="failed") for at in times])
    cron.schedule_many("sync", [{"at": at, "args": [at], "key": f"k{n}"} for n, at in enumerate(times)])
    visitor = visit(cron)
    assert visitor.get("/runs", date="2025-06-16").run_ids == [4, 3]
    visitor.client.set_cookie("hookcron_zone", "Europe/Paris")
    page = visitor.press(visitor.get("/runs"), "Search", date="2025-06-16")
    assert page.run_ids == [3, 2] and "Dismiss 2 failures" in visitor.get(page.links["Dismiss all failures"]).forms
    for query in ({"date": "2025-06-16"}, {"q": "sync 2025-06-16"}):
        assert visitor.get("/events", **query).event_ids == [2, 3]
    assert "Date must be a day such as" in visitor.get("/runs", date="2025-02-30").text


@pytest.mark.parametrize("address", ["/events", "/runs"])
def test_each_page_leads_back_to_the_one_before(cron, visit, address):
    add_runs(cron, [run_row("sync", NOW + n, args=f"[{n}]", host="web") for n in range(1, 20)])
    cron.schedule_many("sync", [{"at": NOW + n % 2, "args": [n]} for n in range(1, 20)])
    visitor = visit(cron)
    pages = list(visitor.pages(address, q="1", size=3))
    forth = [page.event_ids if address == "/events" else page.run_ids for page in pages]
    page, back = pages[-1], []
    while links := [found["href"] for _, found in page.elements if found.get("rel") == "prev"]:
        page = visitor.get(links[0])
        back.insert(0, page.event_ids if address == "/events" else page.run_ids)
    assert sorted(n for ids in forth for n in ids) == [1, *range(10, 20)] and back == forth[:-1]
