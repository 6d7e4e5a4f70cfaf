import pytest


@pytest.fixture
def cron(timed):
    return timed
