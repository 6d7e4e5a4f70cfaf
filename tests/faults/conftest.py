import contextlib
import itertools

import pytest

from tests.faults.stage import Nursery, Stage
from tests.support.endpoint import Endpoint

SERVICES = {"redis": "redis_server", "memcached": "memcached_server", "http": "lock_endpoint"}


@pytest.fixture(scope="session")
def nursery(tmp_path_factory):
    with Nursery(tmp_path_factory.mktemp("nursery")) as nursery:
        yield nursery


@pytest.fixture(scope="session")
def lock_endpoint():
    with Endpoint() as server:
        yield server


@pytest.fixture
def make_stage(request, nursery, make_database, tmp_path):
    """`make_stage(store, lock, **timings)` returns a stage whose workers are killed after the test."""
    numbers = itertools.count(1)

    def make(store, lock="default", *, url=None, **timings):
        server = None if store == "sqlite" else request.getfixturevalue(store)
        service = lock_url = None
        if lock == "database":
            other = "mariadb" if store == "postgresql" else "postgresql"
            service, lock_url = request.getfixturevalue(other), make_database(other)
        elif lock in SERVICES:
            service = request.getfixturevalue(SERVICES[lock]).start()
            lock_url = service.url
        stage = Stage(
            nursery,
            tmp_path / f"stage-{next(numbers)}",
            url or make_database(store),
            lock=lock,
            lock_url=lock_url,
            server=server,
            service=service,
            **timings,
        )
        stack.callback(lambda: print(stage.logs()))  # pytest shows them if the test failed
        stack.enter_context(stage).cron.events()  # Makes the tables.
        return stage

    with contextlib.ExitStack() as stack:
        yield make


@pytest.fixture
def stage(make_stage, store, lock):
    return make_stage(store, lock)
