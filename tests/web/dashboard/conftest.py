import pytest

from scheduler.web import create_app
from tests.web.dashboard.visitor import Visitor


@pytest.fixture
def visit():
    """`visit(cron)` returns a visitor whom the host app lets in."""
    return lambda cron: Visitor(create_app(cron, authorize=lambda request: True))


@pytest.fixture
def lite(make_cron, sqlite_url):
    return make_cron(sqlite_url)
