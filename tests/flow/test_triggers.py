"""Triggers that serve some of the hooks, or have only so much time."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from flask import Flask
from werkzeug.test import Client
from werkzeug.wrappers import Response

from scheduler import InvalidInput
from scheduler.app import services_of
from scheduler.integrations.asgi import running
from scheduler.integrations.flask import HookCron
from scheduler.web import ASGIMiddleware, WSGIMiddleware, create_app
from scheduler.wp import WPCron
from tests.cli.commands import hookcron, write_app
from tests.support.health import rows
from tests.support.waiting import wait_until
from tests.web.dashboard.visitor import Visitor

QUEUES = {"page": None, "mail": "mail", "a,b": "mail", "import": "heavy"}
BEARER = {"Authorization": "Bearer secret-of-some-length"}


def fill(cron):
    """One due event for each hook. Returns the callbacks."""
    callbacks = {hook: cron.hook(hook, queue=queue)(lambda: None) for hook, queue in QUEUES.items()}
    for hook in QUEUES:
        cron.schedule(hook)
    return callbacks


def ran(cron):
    return {run.hook for run in cron.runs(status="succeeded")}


def settles_on(cron, hooks):
    wait_until(lambda: ran(cron) >= hooks)
    assert cron.stop(60)
    assert {event.hook for event in cron.events()} == QUEUES.keys() - hooks


@pytest.fixture
def cron(make_cron, sqlite_url):
    return make_cron(sqlite_url)


@pytest.mark.parametrize(
    ("only", "expected"),
    [
        ({}, set(QUEUES)),
        ({"queues": "default"}, {"page"}),
        ({"queues": " default, heavy,"}, {"page", "import"}),
        ({"queues": {"mail"}}, {"mail", "a,b"}),
        ({"hooks": "a,b"}, {"a,b"}),
        ({"hooks": "page, import"}, {"page", "import"}),
        ({"hooks": ["mail"], "queues": ["mail", "heavy"]}, {"mail"}),
        ({"hooks": []}, set()),
    ],
)
def test_run_due_serves_only_what_it_names(cron, only, expected):
    fill(cron)
    assert cron.run_due(**only).ran == len(expected)
    assert ran(cron) == expected


def test_hooks_may_be_given_as_functions(cron):
    callbacks = fill(cron)
    cron.run_due(hooks=callbacks["page"])
    cron.run_due(hooks=[callbacks["mail"], "import"])
    assert ran(cron) == {"page", "mail", "import"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hooks": "Improt"}, r"no hook 'Improt' \(did you mean 'import'\?\)"),
        ({"queues": "Heavy"}, r"did you mean 'heavy'\?\); the queues are default, heavy, mail"),
        ({"hooks": "import", "queues": "mail"}, "is in the queue 'heavy'"),
        ({"hooks": print}, "not registered"),
        ({"queues": " "}, "queue is empty"),
        ({"queues": 3}, "must be text"),
        ({"budget": -1}, "negative"),
    ],
)
def test_a_slip_is_refused_and_nothing_runs(cron, options, cause):
    fill(cron)
    with pytest.raises(InvalidInput, match=cause):
        cron.run_due(**options)
    assert cron.runs() == []


def test_a_budget_also_runs_what_comes_due_and_returns_when_nothing_is(cron):
    cron.hook("step")(lambda left: left and cron.schedule("step", [left - 1]))
    cron.schedule("step", [4])
    cron.schedule("step", [0], delay="10m")
    assert cron.run_due().ran == 1
    assert cron.run_due(budget="1h").ran == 4


def test_nothing_starts_once_the_budget_is_spent_and_the_run_in_progress_ends(cron):
    cron.hook("slow")(time.sleep)
    cron.schedule_many("slow", [{"args": [1]}] * 3)
    assert cron.run_due(budget=0).ran == 0
    assert wait_until(lambda: cron.run_due(budget=0.9).succeeded) == 1  # A stall can spend it before any start.
    assert len(cron.events()) == 2


def test_only_a_budget_waits_for_the_rate_and_only_if_that_comes_in_time(cron):
    for hook, rate in [("soon", "1/500ms"), ("later", "1/40s"), ("never", "1/2h")]:
        cron.hook(hook, rate=rate)(lambda: None)
        cron.schedule_many(hook, [{}] * 3)
    assert cron.run_due(hooks="later,never").ran == 2
    cron.cancel("later")
    assert cron.run_due(budget="1h").ran == 3
    assert [event.hook for event in cron.events()] == ["never"] * 2


def test_a_stop_ends_the_wait_for_a_rate(cron):
    cron.hook("sync", rate="1/50m")(lambda: None)
    cron.schedule_many("sync", [{}] * 2)
    with ThreadPoolExecutor(1) as pool:
        passing = pool.submit(cron.run_due, budget="1h")
        wait_until(lambda: ran(cron))
        services_of(cron).dispatcher.stop()
        assert passing.result(60).ran == 1


def test_tick_takes_hooks_queues_and_a_budget(cron):
    fill(cron)
    assert "did you mean 'heavy'" in hookcron(cron, "tick", "--queue", "haevy", status=2).output
    assert "did you mean 'page'" in hookcron(cron, "work", "--hook", "pages", status=2).output
    assert "threads must be" in hookcron(cron, "tick", "--threads", "0", status=2).output
    hookcron(cron, "tick", "--budget", "0")
    hookcron(cron, "tick", "--hook", "page", "--hook", "a,b", "--budget", "1m")
    assert ran(cron) == {"page", "a,b"}
    hookcron(cron, "tick", "--queue", "heavy,default")
    assert ran(cron) == {"page", "a,b", "import"}


def test_tick_takes_more_threads_than_the_app_has(cron):
    cron.hook("meet", concurrency=7)(threading.Barrier(7, timeout=30).wait)
    cron.schedule_many("meet", [{}] * 7)
    hookcron(cron, "tick", "--threads", "7")
    assert [run.status for run in cron.runs()] == ["succeeded"] * 7


APP = f"""
for hook, queue in {QUEUES!r}.items():
    cron.hook(hook, queue=queue)(lambda: None)
"""


def test_work_serves_its_queue(cron, sqlite_url, spawn, tmp_path):
    fill(cron)
    write_app(tmp_path, sqlite_url, APP)
    worker = spawn(["hookcron", "work", "--queue", "mail", "--threads", "2"])
    wait_until(lambda: len(ran(cron)) >= 2, message=worker.output)
    worker.terminate()
    assert (worker.wait(60), ran(cron)) == (0, {"mail", "a,b"})
    assert "working on 2 hooks" in worker.output()


def test_the_endpoint_takes_a_budget_and_waits(cron):
    cron.hook("step")(lambda left: left and cron.schedule("step", [left - 1]))
    cron.schedule("step", [2])
    client = Client(create_app(cron, token="secret-of-some-length"))
    for query, cause in [
        ("budget=soon", "is not a duration"),
        ("budget=", "is not a duration"),
        ("budget=5&wait=0", "does not go with"),
    ]:
        answer = client.post(f"/tick?{query}", headers=BEARER)
        assert answer.status_code == 400 and cause in answer.json["error"]
    assert client.post("/tick?budget=0", headers=BEARER).json["ran"] == 0
    assert client.post("/tick?budget=50", headers=BEARER).json["ran"] == 3


def test_wsgi_requests_trigger_only_their_queues_and_a_slip_is_logged(cron, caplog):
    app = WSGIMiddleware(Response(), cron, queues=["default", "mial"])
    fill(cron)
    Client(app).get("/")
    settles_on(cron, {"page"})
    assert "did you mean 'mail'" in caplog.text
    with pytest.raises(InvalidInput, match="HOOKCRON_DISABLE"):
        WSGIMiddleware(Response(), cron, queues=[])


def test_asgi_requests_trigger_only_their_queues(cron):
    fill(cron)
    asyncio.run(ASGIMiddleware(lambda *_: asyncio.sleep(0), cron, queues="heavy")({"type": "http"}, None, None))
    settles_on(cron, {"import"})


def test_a_lifespan_serves_only_its_queues(cron):
    async def serve(queues):
        async with running(cron, queues=queues):
            await asyncio.to_thread(settles_on, cron, {"page"})

    fill(cron)
    with pytest.raises(InvalidInput, match="did you mean 'default'"):
        asyncio.run(serve("defualt"))
    asyncio.run(serve("default"))


def test_flask_reads_the_queues_from_its_configuration(sqlite_url):
    app = Flask("site")
    app.config.update(HOOKCRON_URL=sqlite_url, HOOKCRON_QUEUES="default, heavy")
    cron = HookCron(app)
    fill(cron)
    app.test_client().get("/")
    settles_on(cron, {"page", "import"})
    cron.close()


def test_no_other_route_runs_a_heavy_hook_in_a_web_worker(cron):
    WSGIMiddleware(Response(), cron, queues="default")
    fill(cron)
    app = create_app(cron, token="secret-of-some-length", authorize=lambda request: True)
    visitor = Visitor(app)
    assert "does not serve the queue “heavy”" in visitor.press(visitor.get("/"), "Run now: import").text
    visitor.press(visitor.get("/"), "Run now: page")
    for query in ("", "?wait=1"):
        Client(app).post(f"/tick{query}", headers=BEARER)
    services_of(cron).dispatcher.wait()
    WPCron(cron).spawn_cron()
    services_of(cron).dispatcher.wait()
    settles_on(cron, {"page"})


SITES = {
    "wsgi": """
        from werkzeug.test import Client
        from werkzeug.wrappers import Response
        from jobs import cron
        from scheduler.web import WSGIMiddleware
        client = Client(WSGIMiddleware(Response(), cron, spawn="process", queues=["default", "heavy"]))
    """,
    "django": """
        import os, django, django.test
        os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
        django.setup()
        client = django.test.Client()
    """,
}


@pytest.mark.parametrize("site", SITES)
def test_a_child_process_gets_the_queues(cron, sqlite_url, spawn, tmp_path, site):
    fill(cron)
    write_app(tmp_path, sqlite_url, APP)
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop" / "hooks.py").write_text("from scheduler.integrations.django import cron" + APP)
    (tmp_path / "settings.py").write_text(
        f"HOOKCRON = {{'URL': {sqlite_url!r}, 'SPAWN': 'process', 'QUEUES': ['default', 'heavy']}}\n"
        "INSTALLED_APPS = ['scheduler.integrations.django', 'shop']\n"
        "MIDDLEWARE = ['scheduler.integrations.django.middleware.Middleware']\n"
        "SECRET_KEY, ROOT_URLCONF, urlpatterns, ALLOWED_HOSTS = 'x', 'settings', [], ['*']\n"
    )
    web = spawn(SITES[site] + "    client.get('/')\n        import time; time.sleep(120)")
    wait_until(lambda: len(ran(cron)) >= 2, 60, web.output)
    (child,) = {run.pid for run in cron.runs()}
    wait_until(lambda: not psutil.pid_exists(child))
    assert child != web.pid
    assert ran(cron) == {"page", "import"}


@pytest.mark.posix
def test_no_child_is_started_for_an_event_that_waits_for_its_name(cron, tmp_path):
    cron.hook("sync")(print)
    started = tmp_path / "started"
    app = WSGIMiddleware(Response(), cron, spawn="process", interval=0.01, command=["touch", str(started)])
    with cron.lock("customer:1"):
        cron.schedule("sync", lock_name="customer:1")
        Client(app).get("/")
        wait_until(lambda: rows(cron, "hooks") and rows(cron, "hooks")[0].seen_at)
        time.sleep(0.3)  # What must not happen gives nothing to wait for.
        assert not started.exists()
        cron.schedule("sync", lock_name="customer:2")
        wait_until(lambda: Client(app).get("/") and started.exists())
