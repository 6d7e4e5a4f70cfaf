"""The dashboard in Chromium, under a path prefix. Any complaint on its console fails the test."""

import os
import re
from pathlib import Path
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from scheduler import current_run
from tests.support.waiting import wait_until
from tests.web.dashboard.visitor import HOSTILE, PHONE, set_shield_speed

# The weakest contrast, by WCAG's formula, between any text and what lies behind it.
WEAKEST_CONTRAST = """() => {
    const pen = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const light = colour => {
        pen.fillStyle = colour;
        pen.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map(v => ((v / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = element => {
        const colour = getComputedStyle(element).backgroundColor;
        return colour == "rgba(0, 0, 0, 0)" ? behind(element.parentElement) : colour;
    };
    const pairs = new Set([...document.querySelectorAll("body :not(svg *)")]
        .filter(element => [...element.childNodes].some(node => node.nodeType == 3 && node.data.trim()))
        .map(element => getComputedStyle(element).color + "|" + behind(element)));
    return Math.min(...[...pairs].map(pair => pair.split("|").map(light)).map(([a, b]) => Math.max(a / b, b / a)));
}"""


def enter(page):
    with page.expect_navigation():
        page.keyboard.press("Enter")


def tab_to(page, label):
    focused = (
        "(e => [e.ariaLabel || e.name || e.textContent, getComputedStyle(e).outlineStyle])(document.activeElement)"
    )
    for _ in range(60):
        page.keyboard.press("Tab")
        name, outline = page.evaluate(focused)
        wrapping = page.evaluate("document.activeElement == document.body")
        assert wrapping or outline != "none", f"{name} has the focus and does not show it"
        if name == label:
            return
    raise AssertionError(f"the Tab key never reached {label}")


def test_it_can_be_worked_by_keyboard_alone(page, shop):
    tab_to(page, "Pause: cache.warm")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("Paused “cache.warm”")
    expect(page.get_by_label("Resume: cache.warm")).to_be_focused()
    tab_to(page, "Runs")
    enter(page)
    tab_to(page, "q")
    page.keyboard.type("gateway")
    enter(page)
    tab_to(page, f"Retry: run {shop.runs(status='failed')[0].id}")
    page.keyboard.press("Enter")
    wait_until(lambda: shop.runs("stock.import")[0].attempt == 2)
    tab_to(page, "Sign out")
    enter(page)
    page.goto("runs")
    assert page.get_by_role("heading").inner_text() == "Sign in"


def press_twice(page, label):
    """The second press comes as soon as the first has been answered. Returns where the button was."""
    button = page.get_by_label(label)
    button.hover()
    box = button.bounding_box()
    page.mouse.click(box["x"] + 9, box["y"] + 9)
    page.locator("#message p", has_not_text="Waiting").wait_for()
    page.mouse.click(box["x"] + 9, box["y"] + 9)
    return box


@pytest.mark.parametrize("button", ["Cancel", "Run now"])
def test_nothing_moves_under_the_pointer(page, shop, button):
    page.goto("events?hook=order.remind")
    events = shop.events("order.remind")
    label = f"{button}: event {events[25].id} of order.remind"
    box = press_twice(page, label)
    expect(page.locator("tr[aria-busy]")).to_have_count(0)
    assert page.get_by_label(label).bounding_box() == pytest.approx(box, abs=1)
    wait_until(lambda: shop.events("order.remind") == events[:25] + events[26:])
    if button == "Cancel":
        page.get_by_role("button", name="Undo").click()
        expect(page.get_by_role("status")).to_contain_text("is back")
        expect(page.get_by_label(label)).to_be_enabled()
        assert shop.events("order.remind") == events


@pytest.mark.parametrize("options", [{"java_script_enabled": False}])
def test_the_buttons_work_without_javascript(page, shop):
    page.goto("events?hook=order.remind")
    events = shop.events("order.remind")
    page.get_by_label(f"Cancel: event {events[25].id} of order.remind").click()
    expect(page.get_by_role("status")).to_contain_text("Cancelled event")
    expect(page.get_by_label(f"Cancel: event {events[26].id} of order.remind")).to_be_in_viewport()
    page.get_by_role("button", name="Undo").press("Enter")
    wait_until(lambda: shop.events("order.remind") == events)


def hits(page, control):
    """Whether a press on the control's middle would reach it."""
    return control.evaluate(
        "e => (({x, y, width, height}) => document.elementFromPoint(x + width / 2, y + height / 2))"
        "(e.getBoundingClientRect()) == e"
    )


@pytest.mark.parametrize("options", [PHONE])
def test_a_question_cannot_be_answered_unseen_and_leads_back_to_its_row(page, shop):
    page.goto("events")
    [event] = shop.events("newsletter")
    cancel = page.get_by_label(f"Cancel: event {event.id} of newsletter")
    cancel.scroll_into_view_if_needed()
    top = page.evaluate("scrollY")
    cancel.tap()
    page.get_by_role("link", name="Keep it").wait_for()
    set_shield_speed(page, 0)
    page.get_by_role("link", name="Keep it").press("Enter")
    page.wait_for_url("**/events#*")
    wait_until(lambda: page.evaluate("scrollY") == top)
    assert top > 0 and not hits(page, cancel)
    cancel.press("Enter")
    confirm = page.get_by_role("button", name="Cancel the event")
    assert not hits(page, confirm)
    set_shield_speed(page, 20)
    confirm.tap()
    expect(page.get_by_role("status")).to_contain_text("Cancelled event")
    assert shop.events("newsletter") == []
    wait_until(lambda: page.evaluate("scrollY") == top)


@pytest.mark.parametrize("options", [PHONE])
def test_a_tap_closes_the_message_and_presses_nothing_behind_it(page, shop):
    page.goto("events?hook=order.remind")
    buttons, events = page.get_by_role("button", name="Run now"), shop.events()
    page.get_by_label(re.compile("^Cancel: ")).first.press("Enter")
    page.get_by_role("button", name="Undo").wait_for()
    expect(page.locator("[aria-busy]")).to_have_count(0)
    page.get_by_role("button", name="Undo").press("Enter")
    expect(page.get_by_role("status")).to_contain_text("is back")
    buttons.nth(9).evaluate("e => scrollBy(0, e.getBoundingClientRect().bottom - innerHeight + 30)")
    box = buttons.nth(9).bounding_box()
    set_shield_speed(page, 0)
    page.touchscreen.tap(box["x"] + 20, box["y"] + 20)
    expect(page.get_by_role("status")).to_be_empty()
    assert not hits(page, buttons.nth(9)) and shop.events() == events


def test_a_second_click_in_one_spot_does_not_press_what_has_taken_that_place(lite, open_dashboard):
    @lite.hook()
    def job():
        wait_until(lambda: current_run().cancelled or current_run().id > 1)

    lite.schedule(job)
    lite.start()
    wait_until(lite.runs)
    page = open_dashboard(lite)
    page.goto("runs/1")
    page.get_by_label("Cancel: run 1").click(position={"x": 50, "y": 10})
    x, y = page.evaluate("(({x, y}) => [x, y])(JSON.parse(sessionStorage['hookcron press']))")
    expect(page.get_by_role("status")).to_contain_text("asked to stop")
    wait_until(lambda: lite.get_run(1).finished_at)
    page.reload()  # An update would leave the button alone while the pointer is on it.
    retry = page.get_by_role("button", name=re.compile("(Retry|Run again): run 1"))
    wait_until(lambda: page.evaluate("Date.now() > JSON.parse(sessionStorage['hookcron press']).at + 1000"))
    for words, runs in (("has taken the place", 1), ("Queued", 2)):
        wait_until(lambda: hits(page, retry))
        page.mouse.click(x, y)
        expect(page.get_by_role("status")).to_contain_text(words)
        wait_until(lambda: len(lite.runs()) == runs)  # noqa: B023


def test_a_press_whose_answer_is_lost_says_so_and_can_be_sent_again(page, shop):
    page.goto("events?hook=order.remind")
    events = shop.events("order.remind")
    page.route("**/cancel?*", lambda route: (route.fetch(max_redirects=0), route.fulfill(status=502)), times=1)
    page.get_by_label(f"Cancel: event {events[0].id} of order.remind").click()
    expect(page.get_by_role("status")).to_contain_text("may or may not have been done")
    assert shop.events("order.remind") == events[1:]
    expect(page.locator("[aria-busy]")).to_have_count(0)
    page.get_by_role("button", name="Try again").click()
    expect(page.get_by_role("status")).to_contain_text("Cancelled event")
    expect(page.get_by_role("button", name="Undo")).to_be_visible()


@pytest.mark.parametrize("options", [{"timezone_id": "Asia/Tokyo"}])
def test_times_are_in_the_viewers_zone_and_utc_is_a_click_away(page):
    expect(page.locator("footer")).to_have_text("As of 2026-03-10 23:12:00. Times are in Asia/Tokyo.")
    page.get_by_role("link", name="Show UTC").click()
    expect(page.locator("footer")).to_have_text("As of 2026-03-10 14:12:00. Times are in UTC.")
    page.get_by_role("link", name="Show Asia/Tokyo").click()
    expect(page.locator("header")).to_contain_text("Times in Asia/Tokyo")


def test_a_bar_leads_to_its_run(page):
    page.goto("timeline")
    page.locator(".bar.timed_out rect").click()
    page.wait_for_url("**/runs/*")
    assert "Timed out" in page.get_by_role("heading", level=1).inner_text()


def test_every_page_fits_a_phone_and_is_legible_in_light_and_dark_with_hostile_text(page, shop):
    name = f"{HOSTILE}\n{'W' * 100}"

    @shop.hook(name)
    def fail(text):
        raise ValueError(text)

    shop.schedule(name, [HOSTILE + "W" * 400], key=name, every="1h")
    shop.run_due()
    for address in ("", "timeline", "events", f"hook?hook={quote(name)}", f"runs/{shop.runs(name)[0].id}", "runs"):
        page.goto(f"./{address}")
        assert HOSTILE in page.locator("main").inner_text()
        assert page.locator("body script, img").count() == 0
        backgrounds = set()
        for width, scheme in ((320, "dark"), (940, "light")):
            page.set_viewport_size({"width": width, "height": 700})
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate("document.documentElement.scrollWidth") <= width, address
            assert page.evaluate(WEAKEST_CONTRAST) >= 4.5, (address, scheme)
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2
    page.locator("select[name=pick]").select_option(index=1)
    page.get_by_role("searchbox").focus()
    enter(page)
    assert page.locator("tbody tr").count() == 1


def test_the_sample_shows_what_the_manual_describes(page):
    """With HOOKCRON_TEST_PICTURE=docs/how-to/dashboard.png, this takes the manual's picture anew."""
    page.set_viewport_size({"width": 1120, "height": 640})
    page.goto("timeline")
    for mark in (".bar.running", ".bar.failed", ".bar.crashed", ".bar.cancelled", ".late:not(.waited)", ".late.waited"):
        assert page.locator(mark).count(), mark
    if picture := os.environ.get("HOOKCRON_TEST_PICTURE"):
        page.screenshot(path=Path(picture), full_page=True, clip={"x": 0, "y": 0, "width": 1120, "height": 640})
