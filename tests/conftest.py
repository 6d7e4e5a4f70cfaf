"""Fixtures for every test. A server starts when a test first needs it, once for each pytest worker."""

import contextlib
import gc
import itertools
import os
import signal
import threading
import zlib
from collections import defaultdict

import pytest
from hypothesis import HealthCheck, settings
from sqlalchemy import make_url

from tests.support.clock import Clock
from tests.support.drivers import require_mysqlclient
from tests.support.processes import WINDOWS, Spawner
from tests.support.proxy import Proxy
from tests.support.servers import MariaDB, Memcached, MySQL, PgBouncer, PostgreSQL, Redis
from tests.support.servers.base import scratch_directory
from tests.support.waiting import TIMINGS

SERVERS = ["mariadb", "mysql", "postgresql"]
_SERVER_NAMES = {*SERVERS, "pgbouncer", "redis", "redis_server", "memcached", "memcached_server"}

# All of these would be deselected on Windows, where they cannot be imported.
_POSIX_ONLY = [
    "benchmarks",
    "crontab",
    "failover",
    "faults",
    "processes",
    "examples/test_deploy.py",
    "store/dialects/test_sqlite_sharing.py",
    "web/dashboard/test_browser.py",
    "web/dashboard/test_deployments.py",
    "web/dashboard/test_live.py",
    "web/spawn/test_servers.py",
    "web/spawn/test_stopping.py",
]
_NOT_UNDER_WINE = ["test_arguments.py"]  # Pydantic's compiled core does not load under Debian 12's Wine.
collect_ignore = [*_POSIX_ONLY, *_NOT_UNDER_WINE] if WINDOWS else []

# The short form, which CI runs, gives a test that runs on several servers just one of them. These keep them all.
_SHORT_FORM = os.environ.get("HOOKCRON_TEST_SERVERS", "").strip().lower() == "one"
_ON_EVERY_SERVER = (
    "tests/following/test_checkpoints.py::test_an_open_transaction",
    "tests/locks/",
    "tests/occurrences/",
    "tests/store/dialects/",
    "tests/upgrades/test_schemas.py::test_a_released_step",
)

# CI's further runs of the quick tests, with the lowest versions and under Wine, take one in so many.
_SAMPLE = int(os.environ.get("HOOKCRON_TEST_SAMPLE", "1"))

_finished_tests = itertools.count(1)

# On a busy disk one SQLite commit can outlast the tests' short leases.
if not WINDOWS:
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", str(scratch_directory(durable=False)))

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would every program that the tests send it to.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _parameters(item):
    return item.callspec.id.split("-") if hasattr(item, "callspec") else []


def pytest_runtest_setup(item):
    if "mysqldb" in _parameters(item):
        require_mysqlclient()


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(config, items):
    """A test is slow if it starts processes, or names a server in its fixtures, its parameters or its own code."""
    for item in items:
        names = {*item.fixturenames, *_parameters(item), *item.function.__code__.co_consts}
        starts_endpoint = {"http", "http_server", "Endpoint"} & {
            *item.fixturenames,
            *_parameters(item),
            *item.function.__code__.co_names,
        }
        if starts_endpoint or names & {*_SERVER_NAMES, "spawn", "nursery", "browser", "tls_only"}:
            item.add_marker("slow")
        if item.get_closest_marker("slow") and not item.get_closest_marker("windows"):
            item.add_marker("posix")  # The servers, and the ways in which processes are signalled, are POSIX's.
    if foreign := [item for item in items if item.get_closest_marker("posix" if WINDOWS else "windows")]:
        _deselect(config, items, foreign)
    if _SHORT_FORM:
        _deselect(config, items, _on_further_servers(items))
    quick = [item for item in items if not (item.get_closest_marker("slow") or item.get_closest_marker("windows"))]
    _deselect(config, items, [item for item in quick if zlib.crc32(item.name.partition("[")[0].encode()) % _SAMPLE])


def _deselect(config, items, unwanted):
    config.hook.pytest_deselected(items=unwanted)
    unwanted = set(unwanted)
    items[:] = [item for item in items if item not in unwanted]


def _on_further_servers(items):
    """A test's name picks its server, so the tests of one feature spread over all three."""
    alike = defaultdict(list)
    for item in items:
        others = [each for each in _parameters(item) if each not in SERVERS]
        if len(others) < len(_parameters(item)) and not item.nodeid.startswith(_ON_EVERY_SERVER):
            alike[f"{item.nodeid.partition('[')[0]}{others}"].append(item)
    for name, group in alike.items():
        del group[zlib.crc32(name.encode()) % len(group)]
    return [item for group in alike.values() for item in group]


def _freeze_survivors():
    """A full collection of a large heap stops every thread for seconds, perhaps in the middle of a write."""
    gc.collect()
    gc.freeze()


def pytest_collection_finish():
    _freeze_survivors()


def pytest_runtest_logfinish():
    if next(_finished_tests) % 100 == 0:  # Some survivors were only held by a thread that has ended since.
        gc.unfreeze()
    _freeze_survivors()


def _fail_skip_in_ci(report):
    if report.skipped and os.environ.get("CI", "").lower() == "true" and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"Nothing may be skipped in CI. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_skip_in_ci((yield))


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("HOOKCRON_") and not name.startswith("HOOKCRON_TEST_"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def mariadb():
    with MariaDB() as server:
        yield server


@pytest.fixture(scope="session")
def mysql():
    with MySQL() as server:
        yield server


@pytest.fixture(scope="session")
def postgresql():
    with PostgreSQL() as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer(postgresql):
    with PgBouncer(postgresql) as server:
        yield server


@pytest.fixture(scope="session")
def redis_server():
    with Redis() as server:
        yield server


@pytest.fixture(scope="session")
def memcached_server():
    with Memcached() as server:
        yield server


@pytest.fixture
def make_database(request, tmp_path):
    """`make_database("mysql")` returns the URL of an empty database that is dropped after the test."""
    created = []
    numbers = itertools.count(1)

    def make(kind):
        if kind == "sqlite":
            return f"sqlite:///{tmp_path}/store-{next(numbers)}.db"
        server = request.getfixturevalue(kind).start()
        created.append((server, server.create_database()))
        return created[-1][1]

    yield make
    # close() does not wait for a pass that is still looking. It would find its store gone, and log in the next test.
    for thread in threading.enumerate():
        if thread.name == "hookcron-pass" and thread.is_alive():
            thread.join(30)
    for server, url in created:
        server.start().drop_database(url)  # the test may have left it stopped


@pytest.fixture(params=["sqlite", *SERVERS])
def store_url(request, make_database):
    return make_database(request.param)


@pytest.fixture(params=SERVERS)
def server_url(request, make_database):
    return make_database(request.param)


@pytest.fixture
def sqlite_url(make_database):
    return make_database("sqlite")


@pytest.fixture
def database_server(request):
    """The server behind the test's `store_url` or `server_url`; `None` for SQLite."""
    parameters = request.node.callspec.params
    kind = parameters.get("server_url") or parameters["store_url"]
    return None if kind == "sqlite" else request.getfixturevalue(kind).start()


# Each fixture below asks for `make_database` or `make_cron` to fix the order of teardown: first processes
# and proxies, which could hold a scheduler up, then schedulers, then their databases.


@pytest.fixture
def make_cron(make_database):
    """`make_cron(url, **settings)` returns a scheduler with the tests' timings that is closed after the test."""
    with contextlib.ExitStack() as stack:

        def make(url, **overrides):
            from scheduler import Scheduler

            cron = Scheduler(url, **TIMINGS | overrides)
            stack.callback(cron.close)
            return cron

        yield make


@pytest.fixture
def cron(make_cron, store_url):
    return make_cron(store_url)


@pytest.fixture
def spawn(make_cron, tmp_path, tmp_path_factory):
    """`spawn(argv_or_python_source, env=, cwd=tmp_path)` returns a process that is killed after the test."""
    with Spawner(tmp_path_factory.mktemp("processes"), cwd=tmp_path) as spawner:
        yield spawner
    for process in spawner.processes:
        if output := process.output():  # pytest shows it if the test failed
            print(f"--- process {process.pid} ---\n{output[-4000:]}")


@pytest.fixture
def make_proxy(make_cron):
    """`make_proxy(url_or_port)` returns a proxy in front of that port that is closed after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda to: stack.enter_context(Proxy(to if isinstance(to, int) else make_url(to).port))


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def timed(make_cron, store_url, clock):
    """A scheduler on each store, on the test's clock."""
    return make_cron(store_url, clock=clock)


@pytest.fixture
def local(make_cron, sqlite_url, clock):
    """A scheduler on the test's clock, for rules that involve no SQL of their own."""
    return make_cron(sqlite_url, clock=clock)
