"""The dashboard in Chromium as it is deployed: on database servers, behind a proxy, and inside Django."""

import ssl
import sys
import threading

import pytest
import trustme
from playwright.sync_api import expect
from werkzeug.exceptions import NotFound
from werkzeug.middleware.http_proxy import ProxyMiddleware
from werkzeug.middleware.proxy_fix import ProxyFix

from scheduler import current_run
from scheduler.web import create_app
from tests.integrations.sites import Site, copy_example, finish
from tests.support.waiting import wait_until
from tests.web.dashboard.visitor import TOKEN


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_progress_output_and_waiting_show_without_a_reload(make_cron, make_database, open_dashboard, tmp_path, kind):
    cron, go_on = make_cron(make_database(kind)), threading.Event()
    script = "echo '<b>first'; until [ -e go ]; do sleep 0.1; done; echo second; sleep 300"
    cron.command("backup", script, cwd=tmp_path)

    @cron.hook("import")
    def import_rows(number):
        current_run().progress(1200, 4800, "orders")
        go_on.wait(120)

    page = open_dashboard(cron)
    page.goto("events")
    cron.schedule("import", [1], lock_name="shop")
    cron.schedule("import", [2], lock_name="shop")
    cron.schedule("backup")
    cron.start()
    try:
        expect(page.locator("#events")).to_contain_text("Waits for the lock name shop")
        page.goto("runs")
        expect(page.locator("#runs .progress")).to_have_text("1,200 of 4,800: orders")
        assert page.get_by_role("progressbar").evaluate("bar => bar.position") == 0.25
    finally:
        go_on.set()
    page.get_by_role("link", name="backup").click()
    expect(page.get_by_label("Output")).to_have_text("<b>first")
    (tmp_path / "go").touch()
    expect(page.get_by_label("Output")).to_contain_text("second")
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("Cancelled")


def test_https_behind_a_proxy_that_strips_a_prefix(shop, serve, open_tab):
    port = serve(ProxyFix(create_app(shop, token=TOKEN), x_proto=1, x_prefix=1))
    headers = {"X-Forwarded-Proto": "https", "X-Forwarded-Prefix": "/ops/cron"}
    target = {"target": f"http://127.0.0.1:{port}/", "remove_prefix": True, "host": None, "headers": headers}
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    proxy = serve(ProxyMiddleware(NotFound(), {"/ops/cron/": target}), ssl_context=tls)
    page = open_tab(f"https://127.0.0.1:{proxy}/ops/cron/", ignore_https_errors=True)

    page.goto("events?hook=order.remind")
    page.get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")
    page.locator("#events").wait_for()
    event = shop.schedule("order.remind", [7], delay="1m")
    page.get_by_label(f"Cancel: event {event.id} of").click()
    expect(page.get_by_role("status")).to_contain_text("Cancelled event")
    cookies = {cookie["name"]: cookie for cookie in page.context.cookies()}
    for name in ("hookcron_session", "hookcron_csrf"):
        assert (cookies[name]["secure"], cookies[name]["path"]) == (True, "/ops/cron")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()


def test_django_under_asgi(spawn, tmp_path, make_cron, open_tab):
    copy_example("django_site", tmp_path)
    setup = (
        "import django; django.setup(); from django.core.management import call_command; call_command('migrate');"
        "from django.contrib.auth.models import User; User.objects.create_superuser('ops', password='a password')"
    )
    finish(spawn([sys.executable, "-c", setup], env={"DJANGO_SETTINGS_MODULE": "shop.settings"}))
    cron = make_cron(f"sqlite:///{tmp_path}/shop.hookcron.db")
    event = cron.schedule("order.remind", [7], delay="1h")
    page = open_tab(Site(spawn, "uvicorn", "shop.asgi:application").url + "/cron/")
    for unserved in ("**/static/**", "**/favicon.ico"):
        page.route(unserved, lambda route: route.fulfill(body=""))

    def sign_in():
        page.get_by_label("Username").fill("ops")
        page.get_by_label("Password").fill("a password")
        page.keyboard.press("Enter")
        page.wait_for_url(lambda url: url.endswith("/cron/events") and "login" not in url)

    page.goto("events")
    sign_in()
    page.context.clear_cookies(name="sessionid")
    expect(page.locator("#notice")).to_contain_text("your session has ended")
    page.get_by_label(f"Cancel: event {event.id} of").click()
    sign_in()
    assert cron.events("order.remind") == [event]
    page.get_by_label(f"Cancel: event {event.id} of").click()
    wait_until(lambda: not cron.events("order.remind"))

    page.get_by_role("link", name="Site admin").click()
    expect(page.get_by_role("heading", name="Site administration")).to_be_visible()
    page.goto("./")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Username")).to_be_visible()
    page.goto("events")
    assert "/admin/login/" in page.url
