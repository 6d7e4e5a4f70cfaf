"""Pages that update by themselves, in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support.waiting import wait_until
from tests.web.dashboard.visitor import PHONE, TOKEN, add_output, add_runs, corrupt, run_row, set_shield_speed

SET_HIDDEN = """hidden => {
    Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
    document.dispatchEvent(new Event("visibilitychange"));
}"""
# Counts in the page, since the test hears of a request only later.
COUNT_REQUESTS = "{ const send = fetch; window.asked = 0; window.fetch = (...given) => (asked++, send(...given)); }"


@pytest.fixture
def update(page, clock):
    """Returns once the page has updated. A tab that comes into view does so at once."""

    def update():
        expect(page.locator("[aria-busy]")).to_have_count(0)
        shown = page.locator("footer").inner_text()
        clock.advance(1)
        page.evaluate(SET_HIDDEN, False)
        expect(page.locator("footer")).not_to_have_text(shown)

    return update


def stop_time(page, address):
    """Opens a page whose timers run only when the test says so."""
    page.clock.install(time=0)
    page.clock.pause_at(3600)
    page.add_init_script(COUNT_REQUESTS)
    page.goto(address)


def requests_within(page, seconds):
    before = page.evaluate("asked")
    page.clock.run_for(round(seconds * 1000))
    return page.evaluate("asked") - before


def test_rows_stay_while_the_pointer_is_on_the_list(page, shop, update):
    page.goto("events?hook=order.remind")
    events = shop.events("order.remind")
    button = page.get_by_label(f"Cancel: event {events[3].id} of order.remind")
    button.hover()
    box = button.bounding_box()
    new = [shop.schedule("order.remind", ["long " * 30 + str(n)], delay="1m") for n in range(2)]
    shop.cancel("order.remind", key=events[0].key)
    update()
    assert button.bounding_box() == pytest.approx(box, abs=1)
    expect(page.locator(f"#event-{events[0].id}")).to_have_class("stale")
    expect(page.locator("#notice")).to_contain_text("More has changed")
    page.get_by_role("button", name="Show", exact=True).click()
    assert page.locator("tbody tr").first.get_attribute("id") == f"event-{new[0].id}"
    assert page.locator(f"#event-{events[0].id}, .stale").count() == 0


@pytest.mark.parametrize("options", [PHONE])
def test_on_a_touch_screen_new_rows_wait_to_be_asked_for(page, shop, update):
    page.goto("events?hook=order.remind")
    last = page.locator("#" + page.locator("tbody tr").last.get_attribute("id"))
    box, new = last.bounding_box(), shop.schedule("order.remind", [1], delay="1m")
    update()
    assert last.bounding_box() == pytest.approx(box, abs=1)
    page.get_by_role("button", name="Show", exact=True).tap()
    expect(page.locator(f"#event-{new.id}")).to_be_visible()


@pytest.mark.parametrize("options", [{**PHONE, "timezone_id": "Europe/Paris"}])
def test_a_row_that_is_held_still_changes_its_status_and_its_zone(page, shop, clock, update):
    [run] = shop.runs(status="running")
    page.goto("runs?hook=i18n.resync")
    row, last = page.locator(f"#run-{run.id}"), page.locator("tbody tr").last
    box = last.bounding_box()
    corrupt(shop, "runs", run.id, status="failed", finished_at=round(clock() * 10**6), error="Oh no. " * 30)
    update()
    assert "Failed" in row.inner_text() and "so far" not in row.inner_text()
    assert last.bounding_box() == pytest.approx(box, abs=1)
    page.context.request.get("zone?utc=1")
    update()
    assert "Times in UTC" in page.locator("header").inner_text() and "14:00:0" in row.inner_text()


def test_output_follows_its_end_unless_it_is_being_read(page, shop, update):
    def print_up_to(last):
        add_output(shop, run.id, "\n".join(f"\x1b[32mline {n}" for n in range(last - 99, last + 1)))
        update()

    [run] = shop.runs(status="running")
    page.goto(f"runs/{run.id}")
    for last in (100, 200):
        print_up_to(last)
    output, line = page.locator("#output"), page.get_by_text("line 150")
    output.evaluate("box => { box.scrollIntoView(); box.scrollTop = -800 }")
    box = line.bounding_box()
    print_up_to(230)
    assert line.bounding_box() == pytest.approx(box, abs=1)
    output.evaluate("box => { box.scrollTop = 0 }")
    print_up_to(300)
    expect(page.get_by_text("line 300")).to_be_in_viewport()


def test_bad_news_shows_above_the_pointer_without_moving_the_row(page, shop, clock, update):
    button = page.get_by_label("Pause: feeds.refresh")
    button.hover()
    box, health = button.bounding_box(), page.locator("#health").inner_text()
    add_runs(shop, [run_row("cache.warm", clock() - 9 + n, status="failed", error="Oh no") for n in range(5)])
    update()
    assert page.locator("#health").inner_text() != health
    assert button.bounding_box() == pytest.approx(box, abs=1)


def test_a_button_that_changes_under_the_pointer_ignores_a_press(page, shop):
    stop_time(page, "./")
    page.get_by_label("Pause: cache.warm").hover()
    set_shield_speed(page, 0)
    shop.pause("cache.warm")
    assert requests_within(page, 2) == 1
    expect(page.get_by_label("Resume: cache.warm")).to_be_visible()
    page.mouse.down()
    page.mouse.up()
    assert page.evaluate("asked") == 1


def test_fields_and_the_focus_outlast_an_update(page, shop, update):
    page.goto("events?hook=order.remind")
    page.get_by_role("textbox", name="Key").fill("order:11")
    page.get_by_role("searchbox").fill("half a wo")
    new = shop.schedule("order.remind", [1], delay="1m", key="moves")
    update()
    expect(page.get_by_role("searchbox")).to_be_focused()
    assert [page.locator(f"[name={name}]").input_value() for name in ("q", "key")] == ["half a wo", "order:11"]
    button = page.get_by_label(f"Cancel: event {new.id} of order.remind")
    button.focus()
    shop.schedule("order.remind", [1], delay="5h", key="moves", if_exists="replace")
    update()
    expect(button).to_be_focused()
    shop.cancel("order.remind", key="moves")
    update()
    expect(button).to_be_focused()
    assert page.locator("tr.stale").count() == 1


def test_a_message_outlasts_an_update_and_a_second_press_queues_nothing(page, shop, update):
    shop.pause("newsletter")
    [event] = shop.events("newsletter")
    label = f"Run now: event {event.id} of newsletter"
    page.goto("events?hook=newsletter")
    page.get_by_label(label).press("Enter")
    expect(page.get_by_role("status")).to_contain_text("Queued")
    update()
    expect(page.get_by_role("status")).to_contain_text("Queued")
    expect(page.get_by_label(label)).to_be_focused()
    stop_time(page, "events?hook=newsletter")
    page.get_by_label(label).press("Enter")
    expect(page.get_by_role("status")).not_to_be_empty()
    page.clock.run_for(500)
    page.keyboard.press("Enter")
    assert page.evaluate("asked") == 1


def test_an_update_leaves_the_message_to_the_next_page(shop, visit):
    visitor = visit(shop)
    address, fields = visitor.get("/").forms["Pause: newsletter"]
    visitor.client.post(address, data=fields)
    assert "on every host" not in visitor.client.get("/", headers={"Hookcron-Update": "1"}).text
    assert "on every host" in visitor.get("/").text


def test_a_hidden_or_paused_tab_asks_for_nothing(page):
    stop_time(page, "runs")
    page.evaluate(SET_HIDDEN, True)
    assert requests_within(page, 600) == 0
    page.evaluate(SET_HIDDEN, False)
    assert requests_within(page, 0.1) == 1
    page.get_by_role("button", name="Live").click()
    assert requests_within(page, 600) == 0


def test_a_slow_page_is_asked_for_less_often_and_an_outage_is_shown(page):
    stop_time(page, "runs")
    held = []
    page.route("**/runs", lambda route: held.append(route))
    assert requests_within(page, 3) == 1  # asked after two seconds, and answered after three
    wait_until(lambda: page.evaluate("1") and held)
    held.pop().fulfill(status=503)
    expect(page.locator("#notice")).to_contain_text("the store is unavailable")
    page.unroute("**/runs")
    assert requests_within(page, 19) == 0
    assert requests_within(page, 2) == 1
    expect(page.locator("#notice")).to_be_hidden()


def test_updates_end_with_the_session(page):
    stop_time(page, "runs?hook=newsletter")
    page.context.clear_cookies(name="hookcron_session")
    assert requests_within(page, 2) == 1
    expect(page.locator("#notice")).to_contain_text("your session has ended")
    page.evaluate(SET_HIDDEN, False)
    assert requests_within(page, 600) == 0
    page.get_by_role("button", name="Sign in").click()
    page.get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.locator("#runs")).to_contain_text("newsletter")
    assert page.url.endswith("/runs?hook=newsletter")


def test_questions_and_the_past_do_not_update(shop, visit):
    def updates(address):
        return "data-update-seconds" in dict(visit(shop).get(address).elements)["body"]

    assert all(map(updates, ["/", "/timeline", "/events", "/runs", "/runs/1"]))
    assert not any(map(updates, ["/runs/retry", "/events/cancel", "/timeline?until=1", "/runs/99999"]))
