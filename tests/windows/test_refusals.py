"""What cannot keep its promise on Windows is refused by name, before any event is claimed."""

import pytest
from click.testing import CliRunner

from scheduler import ConfigurationError
from scheduler.cli import main
from scheduler.web import ASGIMiddleware, WSGIMiddleware

pytestmark = pytest.mark.windows


def job():
    pass


def test_an_isolated_hook_is_refused_and_its_events_wait(cron):
    cron.schedule("job")
    with pytest.raises(ConfigurationError, match=r"isolate=True \(hook 'job'\) is not available on Windows"):
        cron.hook("job", isolate=True)(job)
    assert cron.run_due().ran == 0
    cron.hook("job", isolate=False)(job)
    assert cron.run_due().succeeded == 1


def test_a_command_is_refused(cron):
    with pytest.raises(ConfigurationError, match=r"cron.command \(hook 'backup'\) is not available on Windows"):
        cron.command("backup", ["cmd", "/c", "dir"])


@pytest.mark.parametrize("middleware", [WSGIMiddleware, ASGIMiddleware])
def test_spawning_processes_is_refused(cron, middleware):
    with pytest.raises(ConfigurationError, match='spawn="process" is not available on Windows'):
        middleware(None, cron, spawn="process")


@pytest.mark.parametrize(
    ("arguments", "name"),
    [("lock backup -- cmd /c dir", "hookcron lock NAME -- COMMAND"), ("--crontab crontab tick", "--crontab")],
)
def test_the_command_line_refuses(sqlite_url, tmp_path, monkeypatch, arguments, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "crontab").write_text("* * * * * dir\n")
    result = CliRunner().invoke(main, arguments, env={"HOOKCRON_URL": sqlite_url})
    assert result.exit_code == 2
    assert f"{name} is not available on Windows" in result.stderr
