import time

import pytest
from werkzeug.exceptions import NotFound, abort
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.utils import redirect

from scheduler.app import services_of
from scheduler.web import create_app
from tests.web.dashboard.visitor import TOKEN, Page, Visitor

PAGES = ["/", "/timeline", "/events", "/runs", "/runs/1", "/hook?hook=sync"]
ACTIONS = ["/pause?hook=backup", "/resume?hook=backup", "/events/1/run", "/events/1/cancel", "/runs/1/retry"]


@pytest.fixture
def shop(lite):
    lite.hook("backup")(lambda: None)
    lite.hook("sync")(lambda: None)
    lite.schedule("backup", delay="1h")
    return lite


def signed_in(app, address="/"):
    visitor = Visitor(app)
    assert visitor.press(visitor.get(address), "Sign in", token=TOKEN).status == 200
    return visitor


def is_paused(cron):
    store = services_of(cron).store
    return any(row.paused for row in store.read(store.hooks.read).values())


def test_a_stranger_sees_and_changes_nothing(shop):
    visitor, before = Visitor(create_app(shop, token=TOKEN)), shop.events()
    csrf = visitor.get("/").forms["Sign in"][1]["csrf"]
    for page in [*map(visitor.get, PAGES), *(Page(visitor.client.post(to, data={"csrf": csrf})) for to in ACTIONS)]:
        assert page.status == 401
        assert "backup" not in page.response.text
    assert shop.events() == before
    assert not is_paused(shop)


@pytest.mark.parametrize("wrong", ["", "x", TOKEN[:-1], TOKEN + "é"])
def test_a_wrong_token_is_refused(shop, wrong):
    visitor = Visitor(create_app(shop, token=TOKEN))
    assert "That is not the token" in visitor.press(visitor.get("/"), "Sign in", token=wrong).text
    assert visitor.get("/").status == 401


def test_signing_in_leads_to_the_page_that_was_asked_for_and_holds_in_another_process(shop):
    visitor = Visitor(create_app(shop, token=TOKEN))
    refused = visitor.press(visitor.get("/events?q=back"), "Sign in", token="no")
    page = visitor.press(refused, "Sign in", token=f" {TOKEN} ")
    assert page.response.request.full_path == "/events?q=back"
    visitor.client.application = create_app(shop, token=TOKEN)
    assert "Paused" in visitor.press(visitor.get("/"), "Pause: backup").text
    assert visitor.press(page, "Sign out").status == 401


def test_the_cookie_is_guarded_and_does_not_hold_the_token(shop):
    app = DispatcherMiddleware(NotFound(), {"/ops/cron": create_app(shop, token=TOKEN)})
    visitor = Visitor(app)
    visitor.press(visitor.get("/ops/cron"), "Sign in", {"X-Forwarded-Proto": "https"}, token=TOKEN)
    cookie = visitor.client.get_cookie("hookcron_session", path="/ops/cron")
    assert (cookie.http_only, cookie.secure, cookie.same_site, cookie.max_age) == (True, True, "Lax", 12 * 3600)
    assert TOKEN not in cookie.value


def test_a_session_ends_with_time_with_a_new_token_and_when_it_is_altered(shop, monkeypatch):
    app = create_app(shop, token=TOKEN)
    visitor = signed_in(app)
    with monkeypatch.context() as later:
        later.setattr(time, "time", lambda now=time.time(): now + 12 * 3600 + 5)  # noqa: B008
        assert visitor.get("/runs").status == 401
    visitor.client.application = create_app(shop, token="another-horse-battery")
    assert visitor.get("/runs").status == 401
    visitor.client.application = app
    assert visitor.get("/runs").status == 200
    for value in ("x" + visitor.client.get_cookie("hookcron_session").value, "é..", ""):
        visitor.client.set_cookie("hookcron_session", value)
        assert visitor.get("/runs").status == 401


def test_a_bearer_header_needs_no_cookie(shop):
    client, headers = Visitor(create_app(shop, token=TOKEN)).client, {"Authorization": f"Bearer {TOKEN}"}
    answer = client.post("/pause?hook=backup", headers=headers)
    assert (answer.status_code, is_paused(shop)) == (303, True)
    assert answer.text.startswith("Paused “backup”")
    assert client.get("/events", headers=headers).status_code == 200


@pytest.mark.parametrize("verdict", [False, None, "no", print])
def test_only_true_from_the_host_app_lets_in(shop, verdict):
    visitor = Visitor(create_app(shop, authorize=lambda request: verdict))
    assert [visitor.get(address).status for address in PAGES] == [403] * len(PAGES)
    assert visitor.client.post("/sign-in", data={"token": ""}).status_code == 403


def test_the_host_app_may_redirect_to_its_own_sign_in(shop):
    answer = Visitor(create_app(shop, authorize=lambda request: abort(redirect("/login")))).client.get("/")
    assert (answer.status_code, answer.location) == (302, "/login")


@pytest.mark.parametrize(
    ("headers", "changes", "accepted"),
    [
        ({}, {}, True),
        ({"Origin": "http://localhost"}, {}, True),
        ({"Origin": "http://shop.example", "X-Forwarded-Host": "shop.example"}, {}, True),
        ({"Origin": "https://shop.example", "Sec-Fetch-Site": "same-origin"}, {}, True),
        ({}, {"csrf": ""}, False),
        ({}, {"csrf": "0" * 32}, False),
        ({}, {"csrf": "é"}, False),
        ({"Sec-Fetch-Site": "cross-site"}, {}, False),
        ({"Sec-Fetch-Site": "same-site"}, {}, False),
        ({"Origin": "http://other.example"}, {}, False),
        ({"Origin": "null"}, {}, False),
        ({"Origin": "http://["}, {}, False),
    ],
)
def test_a_post_must_come_from_our_own_page_whichever_process_gets_it(shop, visit, headers, changes, accepted):
    visitor = visit(shop)
    page = visitor.get("/")
    visitor.client.application = visit(shop).client.application
    assert visitor.press(page, "Pause: backup", headers, **changes).status == (200 if accepted else 403)
    assert is_paused(shop) == accepted


def test_no_action_works_without_the_form_or_by_get(shop, visit):
    client, before = visit(shop).client, shop.events()
    assert {client.post(address).status_code for address in ACTIONS} == {403}
    assert {client.get(address).status_code for address in ACTIONS} == {405}
    assert shop.events() == before


@pytest.mark.parametrize("back", ["//other.example", "https://other.example", "/\\other.example", "/?\r\nA: b", "/x"])
def test_a_form_returns_only_to_our_own_pages(shop, visit, back):
    visitor = visit(shop)
    address, fields = visitor.get("/").forms["Pause: backup"]
    assert visitor.client.post(address, data={**fields, "back": back, "row": back}).location == "/"


@pytest.mark.parametrize("address", ["/ops/my%20cron", "/ops/my%20cron/"])
def test_every_address_stays_under_the_prefix(shop, address):
    visitor = signed_in(DispatcherMiddleware(NotFound(), {"/ops/my cron": create_app(shop, token=TOKEN)}), address)
    assert visitor.client.get(address).status_code == 200  # A redirect would lose a proxy's scheme and host.
    for path in PAGES:
        for _, found in visitor.get("/ops/my%20cron" + path).elements:
            assert found.get("href", found.get("action", "#")).startswith(("/ops/my%20cron/", "#", "data:"))
    assert "Paused “backup”" in visitor.press(visitor.get(address), "Pause: backup").text


def test_every_page_forbids_foreign_scripts_frames_and_caching(shop, visit):
    for page in [*map(visit(shop).get, PAGES), Visitor(create_app(shop, token=TOKEN)).get("/")]:
        policy = page.response.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        assert page.response.headers["Cache-Control"] == "no-store"


def get_only(request):
    return request.method == "GET"


def viewers_app(cron, way):
    if way == "as Django does":
        app = create_app(cron, authorize=lambda request: True)
        return lambda environ, respond: app({**environ, "hookcron.view_only": True}, respond)
    authorize = (lambda request: get_only(request) or abort(403)) if way == "abort" else get_only
    return create_app(cron, token=TOKEN if way == "beside a token" else None, authorize=authorize)


@pytest.fixture
def failed(lite):
    lite.hook("divide")(lambda: 1 / 0)
    lite.schedule("divide", every="1h", key="k")
    lite.run_due()
    return lite


@pytest.mark.parametrize("way", ["as Django does", "False", "abort", "beside a token"])
def test_a_viewer_can_search_and_is_shown_no_button_that_acts(failed, way):
    visitor = Visitor(viewers_app(failed, way))
    assert visitor.press(visitor.get("/runs"), "Search", q="ZeroDivision").run_ids == [1]
    for address in ("/", "/hook?hook=divide", "/events?q=d", "/runs", "/runs/1", "/runs/retry", "/events/cancel"):
        page = visitor.get(address)
        assert not page.all("form", "action") and "Retry or dismiss" not in page.links
        assert not [label for label in page.links if " all " in label]
        assert ("Sign in" in page.links) == (way == "beside a token")
    assert (page.status, "but not use its buttons" in page.text) == (403, True)


def test_a_viewer_gets_the_buttons_by_signing_in_with_the_token(failed):
    visitor = Visitor(viewers_app(failed, "beside a token"))
    page = visitor.press(visitor.get(visitor.get("/runs/1").links["Sign in"]), "Sign in", token=TOKEN)
    assert "Dismissed run 1" in visitor.press(page, "Dismiss: run 1").text and "Sign in" not in page.links


def test_only_the_buttons_that_the_host_app_refuses_are_hidden(failed):
    app = create_app(failed, authorize=lambda request: get_only(request) or request.path.endswith("/dismiss"))
    visitor = Visitor(DispatcherMiddleware(NotFound(), {"/ops 1": app}))
    page = visitor.get("/ops%201/runs")
    assert [form["action"] for form in page.all("form", "action")] == ["/ops%201/runs/1/dismiss"]
    assert [label for label in page.links if " all " in label] == ["Dismiss all failures"]
    assert "Dismissed run 1" in visitor.press(page, "Dismiss: run 1").text


def test_a_refusal_for_one_hook_does_not_hide_the_button_of_another(failed):
    failed.hook("mine")(print)
    app = create_app(failed, authorize=lambda request: get_only(request) or request.args.get("hook") == "mine")
    assert [form["action"] for form in Visitor(app).get("/").all("form", "action")] == ["/pause?hook=mine"]


def test_a_trial_that_authorize_fails_on_costs_neither_the_page_nor_the_button(failed):
    audited = []

    def audit(request):
        if request.method == "POST" and not request.environ.get("hookcron.trial"):
            audited.append(request.path)
        return get_only(request) or "back" in dict(request.form) or 1 / 0  # A trial has no form.

    visitor = Visitor(create_app(failed, authorize=audit))
    assert "Dismissed run 1" in visitor.press(visitor.get("/runs/1"), "Dismiss: run 1").text
    assert audited == ["/runs/1/dismiss"]
