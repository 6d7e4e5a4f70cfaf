import contextlib
import secrets
import socketserver
import threading

import pytest

from scheduler.app import services_of
from tests.support.endpoint import TOKEN, Endpoint

EXPIRING = ["redis", "memcached", "http"]
SERVICES = [*EXPIRING, "mariadb", "mysql", "postgresql"]
KINDS = [*SERVICES, "sqlite"]


@pytest.fixture(autouse=True)
def _token(_clean_environment, monkeypatch):
    monkeypatch.setenv("HOOKCRON_TOKEN", TOKEN)


@pytest.fixture(scope="session")
def http_server():
    with Endpoint() as server:
        yield server


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


def only(kinds):
    return pytest.mark.parametrize("kind", kinds)


@pytest.fixture
def service(kind, request):
    return request.getfixturevalue(f"{kind}_server").start()


@pytest.fixture
def lock_url(kind, request, make_database):
    return request.getfixturevalue("service").url if kind in EXPIRING else make_database(kind)


@pytest.fixture
def name():
    """A lock name that no earlier test has left in a shared server."""
    return f"job-{secrets.token_hex(4)}"


@pytest.fixture
def make_site(make_cron, make_database):
    """`make_site(lock_url, **settings)` returns a scheduler with a store of its own."""
    return lambda lock, **settings: make_cron(make_database("sqlite"), lock=lock, **settings)


@pytest.fixture
def make_lock(make_site):
    return lambda lock, **settings: services_of(make_site(lock, **settings)).lock


@pytest.fixture
def listen():
    """`listen(talk)` calls `talk(socket)` for each connection to the loopback port that it returns."""
    with contextlib.ExitStack() as stack:

        def start(talk):
            class Handler(socketserver.BaseRequestHandler):
                def handle(self):
                    with contextlib.suppress(OSError):
                        talk(self.request)

            server = stack.enter_context(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler))
            server.daemon_threads = True
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            return server.server_address[1]

        yield start


def due_hook(cron, name):
    """Give the scheduler a hook with a due event; return the list that each run adds to."""
    calls = []
    cron.hook(name)(lambda: calls.append(name))
    cron.schedule(name)
    return calls


def assert_stays_due(cron, name, caplog, why):
    calls = due_hook(cron, name)
    summary = cron.run_due()
    assert (calls, cron.runs(), [event.hook for event in cron.events()]) == ([], [], [name])
    assert why in summary.errors[0]
    assert f"hook {name!r} stays due: {summary.errors[0]}" in caplog.text
    assert TOKEN not in caplog.text
    return calls
