import pytest


@pytest.fixture
def cron(make_cron, store_url, clock):
    return make_cron(store_url, clock=clock, lease=60, heartbeat=0.2)


@pytest.fixture
def local(make_cron, sqlite_url, clock):
    """For rules whose SQL other tests cover on every store."""
    return make_cron(sqlite_url, clock=clock, lease=60, heartbeat=0.2)
