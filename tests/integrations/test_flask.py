import threading

import pytest
from flask import Flask, current_app, g
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import text

from scheduler import ConfigurationError, InvalidInput
from scheduler.integrations.flask import HookCron
from scheduler.testing import hookcron as hookcron
from tests.integrations.sites import finish
from tests.support.waiting import wait_until


@pytest.fixture
def cron(make_database):
    cron = HookCron()
    yield cron
    cron.close()


@pytest.fixture
def make_app(tmp_path):
    def make(name="site", **config):
        app = Flask(name, instance_path=str(tmp_path / "instance"))
        app.config.update(config)
        return app

    return make


def test_a_job_has_the_app_and_its_session_and_is_torn_down(cron, make_app, make_database):
    app = make_app(SQLALCHEMY_DATABASE_URI=make_database("postgresql"))
    db, seen, torn_down = SQLAlchemy(app), [], []
    cron.init_app(app)
    app.teardown_appcontext(lambda error: torn_down.append((g.get("job"), type(error))))

    @cron.hook()
    def plain():
        g.job = "plain"
        seen.append((current_app.name, db.session.scalar(text("SELECT COUNT(*) FROM hookcron_runs")) > 0))
        raise ValueError

    @cron.hook()
    async def awaited():
        g.job = "awaited"
        seen.append((current_app.name, db.session.scalar(text("SELECT true"))))

    cron.schedule(plain)
    cron.schedule(awaited)
    cron.run_due()

    assert seen == [("site", True)] * 2
    assert set(torn_down) == {("plain", ValueError), ("awaited", type(None))}
    with app.app_context():
        assert db.engine.pool.checkedout() == 0
        cron.schedule(plain, connection=db.session)
        db.session.rollback()
        db.engine.dispose()
    assert cron.events() == []


def test_a_factory_may_be_called_again(cron, make_app):
    names = []
    cron.hook("who")(lambda: names.append(current_app.name))
    for name in ("first", "second"):
        cron.init_app(make_app(name))
        cron.schedule("who")
        cron.run_due()
    assert names == ["first", "second"]


def test_requests_trigger_hooks_unless_the_app_is_under_test(cron, make_app):
    app, ran = make_app(), threading.Event()
    cron.hook("job")(ran.set)
    cron.init_app(app)
    cron.schedule("job")

    app.testing, threads = True, set(threading.enumerate())
    app.test_client().get("/")
    assert set(threading.enumerate()) <= threads and not ran.is_set()

    app.testing = False
    app.test_client().get("/")
    wait_until(ran.is_set)


def test_an_app_under_test_gets_a_store_of_its_own(cron, make_app, tmp_path):
    cron.init_app(make_app(TESTING=True))
    cron.schedule("job")
    assert len(cron.events()) == 1
    assert not (tmp_path / "instance").exists()


def test_an_app_that_is_made_inside_the_test_kits_sandbox_leaves_its_real_store_alone(
    cron, make_app, hookcron, tmp_path
):
    sandbox = hookcron(cron)
    cron.init_app(make_app(HOOKCRON_URL=f"sqlite:///{tmp_path}/real.db"))
    cron.hook("job")(lambda: current_app.name)
    cron.schedule("job")
    assert [run.status for run in sandbox.run_due()] == ["succeeded"]
    assert not (tmp_path / "real.db").exists()


def test_the_command_line_is_a_flask_command(cron, make_app, sqlite_url, make_cron):
    app = make_app(HOOKCRON_URL=sqlite_url)
    cron.hook("job")(lambda divisor: current_app.name * (1 // divisor))
    cron.init_app(app)
    invoke = app.test_cli_runner().invoke

    for divisor, status in ((1, 0), (0, 1)):
        make_cron(sqlite_url).schedule("job", [divisor])
        assert invoke(args=["hookcron", "tick"]).exit_code == status

    assert "Usage: flask hookcron [OPTIONS] COMMAND" in invoke(args=["hookcron", "--help"]).output
    assert "see flask hookcron event list" in invoke(args=["hookcron", "event", "delete", "nothing"]).output
    assert "Usage: flask hookcron tick" in invoke(args=["hookcron", "tick", "--help"]).output


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"HOOKCRON_THREDS": 2}, "HOOKCRON_THREDS is not a setting: did you mean HOOKCRON_THREADS"),
        ({"HOOKCRON_DRAIN": "soon"}, "HOOKCRON_ configuration, .*drain"),
        ({"HOOKCRON_TIMEZONE": "UTC"}, r"write HookCron\(timezone="),
        pytest.param({"HOOKCRON_SPAWN": "process"}, "set FLASK_APP", marks=pytest.mark.posix),
        ({"SQLALCHEMY_DATABASE_URI": "sqlite://"}, r"call db.init_app\(app\) first"),
    ],
)
def test_wrong_configuration_is_named_with_its_fix(cron, make_app, config, message, monkeypatch):
    monkeypatch.delenv("FLASK_APP", raising=False)
    with pytest.raises(ConfigurationError, match=message):
        cron.init_app(make_app(**config))


def test_misuse_is_refused(cron, make_app):
    with pytest.raises(InvalidInput, match="pass a store as url="):
        HookCron("sqlite:///site.db")
    with pytest.raises(ConfigurationError, match="call your app factory first"):
        cron.schedule("job")
    cron.init_app(app := make_app())
    with pytest.raises(ConfigurationError, match="once for each app"):
        cron.init_app(app)


def test_no_framework_is_imported_unless_its_integration_is(spawn):
    source = """
        import sys, scheduler, scheduler.cli, scheduler.web, scheduler.integrations.asgi
        assert not {"django", "flask", "fastapi", "starlette"} & sys.modules.keys()
        import scheduler.integrations.flask
        assert "django" not in sys.modules
    """
    finish(spawn(source))
