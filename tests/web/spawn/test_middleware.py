"""The middleware, called in this process."""

import asyncio
import threading

import pytest
import sqlalchemy as sa

from scheduler import InvalidInput
from scheduler.app import services_of
from scheduler.web import ASGIMiddleware, WSGIMiddleware
from tests.support.waiting import wait_until

BODY = iter([b"page"])


def page(environ, start_response):
    return BODY


@pytest.fixture
def cron(make_cron, sqlite_url):
    return make_cron(sqlite_url)


@pytest.fixture
def triggers(cron, monkeypatch):
    """One entry for each pass that is asked for."""
    asked, trigger = [], services_of(cron).dispatcher.trigger
    monkeypatch.setattr(services_of(cron).dispatcher, "trigger", lambda *a, **k: asked.append(trigger(*a, **k)))
    return asked


def test_a_request_gets_the_apps_own_body_and_does_no_sql(cron):
    threads, ran = set(), threading.Event()
    cron.hook("job", every="hourly")(lambda: ran.set())

    def note(connection):
        threads.add(threading.current_thread())

    sa.event.listen(sa.Engine, "engine_connect", note)
    try:
        assert WSGIMiddleware(page, cron)({}, None) is BODY
        assert ran.wait(30)
    finally:
        sa.event.remove(sa.Engine, "engine_connect", note)
    assert threads
    assert threading.current_thread() not in threads


def test_requests_within_the_interval_share_one_pass(cron, triggers):
    app = WSGIMiddleware(page, cron, interval="1h")
    for _ in range(100):
        app({}, None)
    assert triggers == [True]


@pytest.mark.parametrize(
    ("value", "passes"),
    [
        *((on, 0) for on in ("1", "true", "TRUE", "yes", " On ")),
        *((off, 1) for off in ("", "0", "False", "no ", "off")),
    ],
)
def test_hookcron_disable(cron, triggers, monkeypatch, caplog, value, passes):
    monkeypatch.setenv("HOOKCRON_DISABLE", value)
    assert WSGIMiddleware(page, cron)({}, None) is BODY
    assert len(triggers) == passes
    assert "HOOKCRON_DISABLE" not in caplog.text


def test_an_unclear_hookcron_disable_is_reported(cron, triggers, monkeypatch, caplog):
    monkeypatch.setenv("HOOKCRON_DISABLE", "ture")
    WSGIMiddleware(page, cron)({}, None)
    assert triggers
    assert "HOOKCRON_DISABLE='ture'" in caplog.text


def test_no_failure_of_the_trigger_reaches_a_response(cron, monkeypatch, caplog):
    monkeypatch.setattr(services_of(cron).dispatcher, "trigger", lambda *args, **more: 1 / 0)
    app = WSGIMiddleware(page, cron, interval=1e-6)
    assert all(app({}, None) is BODY for _ in range(100))
    assert len(caplog.records) == 1


@pytest.mark.parametrize("middleware", [WSGIMiddleware, ASGIMiddleware])
@pytest.mark.parametrize("option", [{"spawn": "fork"}, {"interval": 0}, {"drain": -1}, {"cron": page}])
def test_a_bad_option_is_refused_by_name(cron, middleware, option):
    with pytest.raises(InvalidInput, match=next(iter(option))):
        middleware(page, **{"cron": cron, **option})


async def live(app, visit):
    """One life of an ASGI app, which checks that each message comes through as it was."""
    inbox, outbox = asyncio.Queue(), asyncio.Queue()
    lifespan = asyncio.create_task(app({"type": "lifespan"}, inbox.get, outbox.put))
    for message in ({"type": "lifespan.startup"}, {"type": "lifespan.shutdown"}):
        await inbox.put(message)
        assert await outbox.get() is message
        await app({"type": "http"}, None, None)
        if message["type"] == "lifespan.startup":
            await visit()
    await lifespan


async def echo(scope, receive, send):
    if scope["type"] == "lifespan":
        await send(await receive())
        await send(await receive())


@pytest.fixture
def loops(cron):
    """The loop that each run of the hook "job" was on."""
    seen = []

    @cron.hook
    async def job():
        seen.append(asyncio.get_running_loop())

    return seen


async def expect_a_run_on_this_loop(app, loops):
    loop = asyncio.get_running_loop()

    def visited_and_ran():
        asyncio.run_coroutine_threadsafe(app({"type": "http"}, None, None), loop).result()
        return loop in loops

    await asyncio.to_thread(wait_until, visited_and_ran)


def test_a_later_startup_reopens_and_lends_the_new_loop(cron, loops):
    app = ASGIMiddleware(echo, cron, interval=0.02)
    for _ in range(2):
        cron.schedule("job")
        asyncio.run(live(app, lambda: expect_a_run_on_this_loop(app, loops)))
        assert services_of(cron).dispatcher.stopped
    assert [run.status for run in cron.runs()] == ["succeeded"] * 2


def test_without_a_lifespan_the_loop_of_a_request_is_lent(cron, loops):
    async def main():
        await expect_a_run_on_this_loop(ASGIMiddleware(echo, cron), loops)
        await asyncio.to_thread(cron.stop)

    cron.schedule("job")
    asyncio.run(main())
    assert len(loops) == 1


def test_without_a_lifespan_the_first_view_already_has_its_loop_lent(cron, loops):
    async def view(scope, receive, send):
        await asyncio.to_thread(cron.run_due)
        assert loops == [asyncio.get_running_loop()]

    cron.schedule("job")
    asyncio.run(ASGIMiddleware(view, cron)({"type": "http"}, None, None))


def test_disabled_it_leaves_the_other_triggers_alone(cron, triggers, monkeypatch):
    monkeypatch.setenv("HOOKCRON_DISABLE", "1")
    asyncio.run(live(ASGIMiddleware(echo, cron), lambda: asyncio.sleep(0)))
    assert not triggers
    assert not services_of(cron).dispatcher.stopped


def test_it_needs_no_extra(spawn):
    script = spawn("""
        import sys
        sys.modules.update(dict.fromkeys(["werkzeug", "jinja2", "a2wsgi", "waitress", "urllib3"]))
        from scheduler import Scheduler
        from scheduler.web import WSGIMiddleware
        print(WSGIMiddleware(lambda *request: "page", Scheduler("sqlite:///store.db"))({}, None))
    """)
    assert script.wait(60) == 0
    assert script.output() == "page\n"
