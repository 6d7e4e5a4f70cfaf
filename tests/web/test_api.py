"""The lock endpoint and /tick."""

import contextlib
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
import sqlalchemy as sa
from werkzeug.test import Client

from scheduler import ConfigurationError
from scheduler.app import services_of
from scheduler.web import create_app
from tests.support.endpoint import TOKEN, Endpoint, post
from tests.support.processes import free_port
from tests.support.waiting import wait_until

BEARER = {"Authorization": f"Bearer {TOKEN}"}
ROUTES = ["/lock/acquire", "/lock/renew", "/lock/release", "/tick"]


class Api:
    def __init__(self, cron):
        self.cron = cron
        self.client = Client(create_app(cron, token=TOKEN))

    def __call__(self, path, **fields):
        answer = self.client.post(path, data=fields, headers=BEARER, environ_base={"REMOTE_ADDR": "192.0.2.7"})
        return answer.status_code, answer.json

    def keys(self):
        store = services_of(self.cron).store
        return store.read(lambda session: session.execute(sa.select(store.tables.endpoint_locks.c.name)).all())


@pytest.fixture
def api(make_cron, sqlite_url):
    return Api(make_cron(sqlite_url))


def seconds_left(answer):
    return (datetime.fromisoformat(answer["expires_at"]) - datetime.now(UTC)).total_seconds()


def test_a_lock_is_acquired_renewed_and_released_by_its_owner_alone(make_cron, store_url):
    api = Api(make_cron(store_url, clock=lambda: 0))  # Locks go by the database's time, whatever schedules see.
    status, grant = api("/lock/acquire", lock_key="backup")
    owner = grant["owner"]
    assert status == 200 and 240 < seconds_left(grant) <= 300
    taken = {"error": "somebody else holds this lock", "host": "192.0.2.7", "expires_at": grant["expires_at"]}
    assert api("/lock/acquire", lock_key="backup") == (409, taken)
    for path in ("/lock/renew", "/lock/release"):
        for other in ("0" * 32, "\0é", owner + "0"):
            assert api(path, lock_key="backup", owner=other) == (409, taken)
        for other_key in ("Backup", "backup "):
            assert api(path, lock_key=other_key, owner=owner)[0] == 404
    status, renewed = api("/lock/renew", lock_key="backup", owner=f"{owner}\n", timeout=" 900.5 ")
    assert status == 200 and 840 < seconds_left(renewed) <= 900.5
    assert api("/lock/release", lock_key="backup", owner=owner) == (200, {"released": True})
    assert api("/lock/release", lock_key="backup", owner=owner)[0] == 404
    assert api("/lock/acquire", lock_key="backup")[1]["owner"] != owner


def test_an_expired_lock_is_nobodys_and_its_row_goes(cron):
    api = Api(cron)
    for key in ("a", "b", "🕰" * 191):
        status, grant = api("/lock/acquire", lock_key=key, timeout="0.000001")
        assert status == 200
        assert api("/lock/renew", lock_key=key, owner=grant["owner"])[0] == 404
        assert api("/lock/release", lock_key=key, owner=grant["owner"])[0] == 404
    assert api("/lock/acquire", lock_key="a")[0] == 200
    assert api.keys() == [("a",)]


def test_the_endpoints_locks_are_no_leases(api):
    api.cron.hook("backup")(lambda: None)
    api.cron.schedule("backup")
    api("/lock/acquire", lock_key="backup")
    assert api.cron.run_due().succeeded == 1
    assert api("/lock/acquire", lock_key="backup")[0] == 409


@pytest.mark.slow
def test_of_16_simultaneous_acquires_over_three_servers_one_wins(store_url):
    start = threading.Barrier(16)
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(16) as pool:
        servers = list(pool.map(stack.enter_context, [Endpoint(store_url) for _ in range(3)]))

        def ask(number):
            start.wait()
            return post(f"{servers[number % 3].url}/lock/acquire", lock_key="race")

        for turn in range(6):
            answers = list(pool.map(ask, range(16)))
            assert Counter(status for status, _ in answers) == {200: 1, 409: 15}
            (owner,) = (answer["owner"] for _, answer in answers if "owner" in answer)
            # The next race is by turns for a free key and for an expired row.
            path = "/lock/renew" if turn % 2 else "/lock/release"
            assert post(servers[0].url + path, lock_key="race", owner=owner, timeout="0.000001")[0] == 200


@pytest.mark.parametrize(
    ("path", "fields", "why"),
    [
        ("/lock/acquire", {}, "lock_key is missing"),
        ("/lock/acquire?lock_key=a", {}, "form-encoded"),
        ("/lock/acquire?timeout=5", {"lock_key": "a"}, "timeout is missing from the body"),
        ("/lock/acquire", {"lock_key": ""}, "lock_key is empty"),
        ("/lock/acquire", {"lock_key": "a" * 192}, "the limit is 191"),
        ("/lock/acquire", {"lock_key": "a\0"}, "NUL"),
        ("/lock/acquire", {"lock_key": ["a", "b"]}, "more than once"),
        *(("/lock/acquire", {"lock_key": "a", "timeout": t}, "timeout=") for t in ["", "0", "-1", "nan", "inf", "1,5"]),
        ("/lock/renew", {"lock_key": "a", "owner": "b", "timeout": "soon"}, "not a number of seconds"),
        ("/lock/renew", {"lock_key": "a"}, "owner is missing"),
        ("/lock/release", {"lock_key": "a", "owner": " "}, "owner is empty"),
        ("/tick", {"wait": "maybe"}, "neither 1 nor 0"),
    ],
)
def test_a_bad_field_is_named_and_nothing_is_stored(api, path, fields, why):
    status, answer = api(path, **fields)
    assert status == 400 and why in answer["error"]
    assert api.keys() == []


@pytest.mark.parametrize("path", ROUTES)
def test_every_route_needs_the_token(api, path):
    fields = {"lock_key": "a", "owner": "b", "token": TOKEN}
    for header in ["", "Bearer", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", f"Basic {TOKEN}", TOKEN, "Bearer é"]:
        answer = api.client.post(path, data=fields, headers={"Authorization": header})
        assert (answer.status_code, answer.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert TOKEN not in answer.json["error"]
    assert api.keys() == []
    assert api.client.post(path, data=fields, headers={"Authorization": f"bearer  {TOKEN}"}).status_code != 401


@pytest.mark.parametrize("token", [None, "", " \n"])
def test_an_app_without_a_token_needs_authorize_and_keeps_its_token_routes_shut(api, token):
    with pytest.raises(ConfigurationError, match="needs a token"):
        create_app(api.cron, token=token)
    client = Client(create_app(api.cron, token=token, authorize=lambda request: True))
    for path in ROUTES:
        assert client.post(path, headers={"Authorization": "Bearer "}).status_code == 401


def test_other_refusals_are_json_too(api):
    assert api("/lock/acquire", lock_key="a", padding="x" * 70_000) == (
        413,
        {"error": "the request is larger than the limit of 65536 bytes"},
    )
    wrong_method = api.client.get("/lock/acquire", headers=BEARER)
    assert (wrong_method.status_code, wrong_method.headers["Allow"], list(wrong_method.json)) == (
        405,
        "POST",
        ["error"],
    )
    assert api("/lock/steal")[0] == 404
    assert api.keys() == []


def test_a_store_that_is_down_is_503_until_it_is_back(make_cron, make_proxy, server_url, caplog):
    proxy = make_proxy(server_url)
    api = Api(make_cron(proxy.url_for(server_url)))
    owner = api("/lock/acquire", lock_key="a")[1]["owner"]
    proxy.cut()
    for path in ROUTES:
        status, answer = api(path, lock_key="a", owner=owner, wait="1")
        assert status == 503 and str(proxy.port) not in answer["error"]
    assert str(proxy.port) in caplog.text
    proxy.restore()
    assert api("/lock/renew", lock_key="a", owner=owner)[0] == 200


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_a_tick_answers_before_its_job_ends(api, method):
    go_on = threading.Event()
    api.cron.hook("slow")(lambda: go_on.wait(60))
    api.cron.schedule("slow")
    assert api.client.open("/tick", method=method, headers=BEARER).status_code == 202
    wait_until(lambda: api.cron.runs(status="running"))
    go_on.set()
    wait_until(lambda: api.cron.runs(status="succeeded"))


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_a_tick_that_waits_gives_the_summary(api, method):
    for name, callback in {"good": lambda: None, "bad": lambda: 1 / 0, "held": lambda: None}.items():
        api.cron.hook(name)(callback)
        api.cron.schedule(name)
    with api.cron.lock("held"):
        answer = api.client.open("/tick?wait=1", method=method, headers=BEARER)
    assert answer.status_code == 200
    assert answer.json.items() >= {"ran": 2, "succeeded": 1, "failed": 1, "errors": []}.items()
    assert answer.json["busy"] == ["held"]


def test_ticks_that_come_while_a_pass_is_looking_share_a_later_one(api):
    api.cron.hook("job")(lambda: None)
    for turn in (1, 2):
        looking, looked = threading.Event(), threading.Event()

        def look(looking=looking, looked=looked):
            looking.set()
            looked.wait(60)

        wait_until(lambda: services_of(api.cron).dispatcher.trigger(look))
        assert looking.wait(60)  # Until it has begun, a tick takes its place.
        api.cron.schedule("job")
        api("/tick")  # The first one starts the thread that looks out for the server's stop.
        threads = set(threading.enumerate())
        assert {api("/tick")[0] for _ in range(20)} == {202}
        assert set(threading.enumerate()) <= threads
        looked.set()
        wait_until(lambda turn=turn: len(api.cron.runs(status="succeeded")) == turn)
        assert services_of(api.cron).dispatcher.wait(30)


def test_a_tick_does_not_restart_a_stopped_scheduler(api):
    api.cron.hook("job")(lambda: None)
    api.cron.schedule("job")
    api.cron.stop()
    assert api("/tick")[0] == api("/tick", wait="1")[0] == 503
    assert api.cron.runs() == []


def test_the_app_can_be_mounted_under_a_path_in_asgi(spawn, make_cron, sqlite_url, monkeypatch):
    port, token = free_port(), "une longue clé secrète"
    server = spawn(f"""
        import uvicorn
        from a2wsgi import WSGIMiddleware
        from starlette.applications import Starlette
        from scheduler import Scheduler
        from scheduler.web import create_app

        cron = Scheduler("sqlite:///site.db")
        cron.hook("job", every="1h")(lambda: None)
        app = Starlette()
        app.mount("/cron", WSGIMiddleware(create_app(cron, token={token!r})))
        uvicorn.run(app, port={port})
    """)
    server.wait_for_output("Uvicorn running")
    url, sent = f"http://127.0.0.1:{port}/cron", token.encode().decode("latin-1")
    assert post(f"{url}/tick", sent, wait="1")[1]["succeeded"] == 1
    monkeypatch.setenv("HOOKCRON_TOKEN", token)
    with make_cron(sqlite_url, lock=url).lock("job"):
        assert post(f"{url}/lock/acquire", sent, lock_key="job")[0] == 409
    assert post(f"{url}/lock/acquire", sent, lock_key="job")[0] == 200


@pytest.mark.parametrize("token", ["x", "fifteen-letters", "  fifteen-letters\n"])
def test_a_token_that_could_be_guessed_is_refused_with_a_command_that_makes_one(make_cron, sqlite_url, token):
    with pytest.raises(ConfigurationError, match=r"at least 16 characters.*secrets\.token_hex"):
        create_app(make_cron(sqlite_url), token=token, authorize=lambda request: True)
    create_app(make_cron(sqlite_url), token=token.strip().ljust(16, "!"))
