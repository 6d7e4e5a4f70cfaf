from tests.web.dashboard.visitor import add_runs, run_row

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
    assert summary + "1" in visit(lite).get("/runs", q=summary).text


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
