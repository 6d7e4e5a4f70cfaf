import contextlib
import shutil
import threading

import pytest
from werkzeug.exceptions import NotFound
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.serving import make_server

from scheduler.web import create_app
from tests.web.dashboard import sample
from tests.web.dashboard.visitor import TOKEN, Visitor, set_shield_speed

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(autouse=True)
def _unhurried(monkeypatch):
    """How much a page finds must not depend on the machine's speed."""
    monkeypatch.setattr("scheduler.operations.reports.scans.SCAN_SECONDS", 600)


@pytest.fixture
def visit():
    """`visit(cron)` returns a visitor whom the host app lets in."""
    return lambda cron: Visitor(create_app(cron, authorize=lambda request: True))


@pytest.fixture
def lite(make_cron, sqlite_url):
    return make_cron(sqlite_url)


@pytest.fixture(scope="module")
def browser():
    # For the module only: Playwright keeps an event loop running, which would get in other tests' way.
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("chromium is missing: install Debian's chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def shop(make_cron, sqlite_url, clock):
    clock.set(sample.NOW)
    cron = make_cron(sqlite_url, clock=clock)
    sample.fill(cron)
    return cron


@pytest.fixture
def options():
    """Of the browser. A test may parametrize them."""
    return {}


@pytest.fixture
def serve(make_cron):
    """`serve(app)` returns the port of a server that ends with the test."""
    with contextlib.ExitStack() as stack:

        def start(app, **settings):
            server = make_server("127.0.0.1", 0, app, threaded=True, **settings)
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
            stack.callback(server.server_close)
            stack.callback(server.shutdown)
            return server.port

        yield start


@pytest.fixture
def open_tab(browser, options, serve):
    """`open_tab(base_url)` returns a page. A complaint on its console, or a request to elsewhere, fails the test."""
    complaints = []

    def note(message):
        if not any(f"status of {status}" in message.text for status in (401, 502, 503)):
            complaints.append(message.text)

    with contextlib.ExitStack() as stack:

        def open_(base_url, **more):
            page = stack.enter_context(browser.new_context(base_url=base_url, **options, **more)).new_page()
            page.set_default_timeout(60_000)
            set_shield_speed(page, 20)
            page.on("console", note)
            page.on("pageerror", complaints.append)
            page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
            origin = "/".join(base_url.split("/")[:3]) + "/"
            page.on("request", lambda request: request.url.startswith(origin) or complaints.append(request.url))
            return page

        yield open_
    assert complaints == []


@pytest.fixture
def open_dashboard(serve, open_tab):
    """`open_dashboard(cron)` returns a page that is signed in, under a path prefix."""

    def open_(cron):
        port = serve(DispatcherMiddleware(NotFound(), {"/ops/cron": create_app(cron, token=TOKEN)}))
        page = open_tab(f"http://127.0.0.1:{port}/ops/cron/")
        page.goto("/ops/cron")
        page.get_by_label("Token").fill(TOKEN)
        with page.expect_navigation():
            page.keyboard.press("Enter")
        return page

    return open_


@pytest.fixture
def page(shop, open_dashboard):
    return open_dashboard(shop)
