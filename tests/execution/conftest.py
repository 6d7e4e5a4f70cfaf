import pytest


@pytest.fixture
def local(make_cron, sqlite_url):
    return make_cron(sqlite_url)
