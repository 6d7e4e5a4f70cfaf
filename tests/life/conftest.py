import pytest


@pytest.fixture
def timed(make_cron, store_url, clock):
    """A scheduler on each store, on the test's clock."""
    return make_cron(store_url, clock=clock)


@pytest.fixture
def local(make_cron, sqlite_url, clock):
    """A scheduler on the test's clock, for rules that involve no SQL of their own."""
    return make_cron(sqlite_url, clock=clock)
