"""The dashboard in Chromium, under a path prefix. Any complaint on its console fails the test."""

import os
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.waiting import wait_until
from tests.web.dashboard.visitor import HOSTILE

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
    button.scroll_into_view_if_needed()
    box = button.bounding_box()
    page.mouse.click(box["x"] + 9, box["y"] + 9)
    page.locator("#message p").wait_for()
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


def test_a_question_takes_the_window_and_leads_back(page, shop):
    page.goto("events")
    [event] = shop.events("newsletter")
    page.get_by_label(f"Cancel: event {event.id} of newsletter").scroll_into_view_if_needed()
    top = page.evaluate("scrollY")
    page.get_by_label(f"Cancel: event {event.id} of newsletter").click()
    page.get_by_role("button", name="Cancel the event").click()
    page.wait_for_url("**/events")
    assert top > 0 and shop.events("newsletter") == []
    wait_until(lambda: page.evaluate("scrollY") == top)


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
    for address in ("", "timeline", "events", f"runs/{shop.runs(name)[0].id}", "runs"):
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
    """With HOOKCRON_TEST_PICTURE=docs/dashboard.png, this takes the manual's picture anew."""
    page.set_viewport_size({"width": 1120, "height": 640})
    page.goto("timeline")
    for mark in (".bar.running", ".bar.failed", ".bar.crashed", ".bar.cancelled", ".late:not(.waited)", ".late.waited"):
        assert page.locator(mark).count(), mark
    if picture := os.environ.get("HOOKCRON_TEST_PICTURE"):
        page.screenshot(path=Path(picture), full_page=True, clip={"x": 0, "y": 0, "width": 1120, "height": 640})
