import sys
import threading
from datetime import UTC, datetime, timedelta
from wsgiref.util import setup_testing_defaults

import pytest
import sqlalchemy as sa

from scheduler import GiveUp, InvalidInput, Scheduler, current_run, testing
from scheduler.app import services_of
from scheduler.web import WSGIMiddleware

hookcron = testing.hookcron


@pytest.fixture
def cron(tmp_path):
    """As in production, with a store and a lock that the tests must leave alone."""
    yield Scheduler(f"sqlite:///{tmp_path}/real.db", lock=f"sqlite:///{tmp_path}/real-lock.db")
    assert list(tmp_path.glob("real*")) == []


def test_an_hour_passes_without_sleeping(cron, hookcron):
    cron.hook("resync", every="hourly")(lambda: None)
    sandbox = hookcron(cron)
    assert [run.status for run in sandbox.run_due()] == ["succeeded"]
    sandbox.advance("59m")
    assert sandbox.run_due() == []
    sandbox.advance(timedelta(minutes=1))
    assert [run.started_at for run in sandbox.run_due()] == [sandbox.now] == [datetime(2030, 1, 7, 1, tzinfo=UTC)]


def test_a_calendar_counts_from_the_start_of_the_test(cron, hookcron):
    cron.hook("mornings", crontab="0 7 * * *")(lambda: None)
    sandbox = hookcron(cron, now=datetime(2025, 3, 1, tzinfo=UTC))
    assert cron.runs() == []
    sandbox.set(datetime(2025, 3, 1, 8, tzinfo=UTC))
    assert [run.due_at for run in sandbox.run_due()] == [datetime(2025, 3, 1, 7, tzinfo=UTC)]


def test_runs_come_in_order_and_listeners_have_heard(cron, hookcron):
    heard = []
    cron.hook("divide")(lambda by: 1 / by)
    cron.on("failed")(heard.append)
    sandbox = hookcron(cron)
    for by in (1, 0):
        cron.schedule("divide", [by])
    runs = sandbox.run_due()
    assert [(run.args, run.status) for run in runs] == [([1], "succeeded"), ([0], "failed")]
    assert heard == runs[1:]


def test_middleware_made_earlier_spawns_nothing(cron, request):
    cron.hook("resync", every="hourly")(lambda: None)
    app, environ = WSGIMiddleware(lambda environ, start: [b"page"], cron), {}
    setup_testing_defaults(environ)
    sandbox = request.getfixturevalue("hookcron")(cron)
    before = set(threading.enumerate())
    assert list(app(environ, lambda *answer: None)) == [b"page"]
    assert set(threading.enumerate()) <= before
    assert cron.runs() == []
    assert len(sandbox.run_due()) == 1


@pytest.fixture
def database_in_use(make_cron, store_url):
    real = make_cron(store_url)
    event = real.schedule("job", ["real"])
    engine = sa.create_engine(services_of(real).store.database.url, poolclass=sa.NullPool)
    tables = sa.inspect(engine).get_table_names()
    yield store_url
    assert real.events() == [event]
    assert sa.inspect(engine).get_table_names() == tables


def test_a_given_database_is_left_as_it_was(store_url, database_in_use, cron, hookcron):
    cron.hook("job")(lambda text: None)
    sandbox = hookcron(cron, url=database_in_use)
    engine = sa.create_engine(sandbox.url, poolclass=sa.NullPool)
    with engine.begin() as connection:
        cron.schedule("job", ["test"], connection=connection)
    assert [run.args for run in sandbox.run_due()] == [["test"]]


def test_bad_input(cron, hookcron):
    with pytest.raises(InvalidInput, match="takes your Scheduler"):
        hookcron("jobs:cron")
    with pytest.raises(InvalidInput, match="negative"):
        hookcron(cron).advance(-1)


def test_a_users_project_enables_it_with_one_line(spawn, tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["scheduler.testing"]\n')
    (tmp_path / "test_site.py").write_text(
        """
import os
import pytest
from scheduler import Scheduler

cron = Scheduler()

@pytest.mark.parametrize("again", range(2))
def test_each_starts_empty(hookcron, again):
    hookcron(cron)
    cron.schedule("job")
    assert len(cron.events()) == 1
    assert not os.path.exists("hookcron.db")

def test_all_is_restored():
    assert "HOOKCRON_DISABLE" not in os.environ
    assert cron.events() == []
    assert os.path.exists("hookcron.db")
"""
    )
    process = spawn([sys.executable, "-m", "pytest", "-q"], env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert process.wait(120) == 0
    assert "3 passed" in process.output()


def test_missed_days_a_give_up_and_a_summary_can_be_tried(hookcron):
    app, billed = Scheduler(), []

    @app.hook(crontab="0 2 * * *", catch_up=True, retries=3, formerly="charge")
    def bill():
        billed.append(current_run().scheduled_for.day)
        if len(billed) == 2:
            raise GiveUp("a holiday")

    app.hook("member")(lambda: None)
    app.hook("summary")(lambda: billed.append(current_run().group.succeeded))
    sandbox = hookcron(app)
    sandbox.advance("3d")
    runs = sandbox.run_due()
    assert [run.verdict for run in runs] == ["succeeded", "given_up", "succeeded"]
    app.retry(runs[1].id)
    assert [run.occurrence_id for run in sandbox.run_due()] == [runs[1].id]
    app.schedule_many("member", [{}, {}], then="summary")
    assert [[run.hook for run in sandbox.run_due()] for _ in range(2)] == [["member", "member"], ["summary"]]
    assert billed == [7, 8, 9, 8, 2]
