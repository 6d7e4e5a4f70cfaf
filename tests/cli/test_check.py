import json

import pytest
from click.testing import CliRunner

from scheduler.cli import main
from scheduler.cli.application import Application
from tests.support.processes import free_port


def check(cron, *options):
    return CliRunner().invoke(main, ["check", *options], obj=Application(cron), catch_exceptions=False)


@pytest.fixture
def cron(make_cron, sqlite_url, clock):
    return make_cron(sqlite_url, clock=clock)


def test_when_every_trigger_stops_check_fails_and_names_the_hook(cron, clock):
    cron.hook("digest", every="1m")(print)
    cron.run_due()
    assert (check(cron).exit_code, check(cron).stdout[:3]) == (0, "OK:")

    clock.advance(3600)

    text, as_json = check(cron), check(cron, "--format", "JSON")
    assert text.exit_code == as_json.exit_code == 1
    assert text.stdout.startswith("NOT OK: 1 error and 1 warning")
    assert "error: late, hook 'digest'" in text.stdout
    report = json.loads(as_json.stdout)
    assert report["ok"] is False
    assert list(report["findings"][0]) == ["kind", "hook", "severity", "message", "advice"]
    assert report["findings"][0]["hook"] == "digest"
    assert len(cron.runs()) == 1


def test_warnings_exit_zero_and_names_cannot_steer_the_terminal(cron):
    cron.schedule("\x1b]0;title\x07\nOK")
    result = check(cron)
    assert result.exit_code == 0
    assert r"hook '\x1b]0;title\x07\nOK'" in result.stdout


def test_a_store_out_of_reach_exits_3_with_a_report(spawn, tmp_path):
    (tmp_path / "site_jobs.py").write_text("from scheduler import Scheduler\ncron = Scheduler()\n")
    url = f"mysql+pymysql://app:secret@127.0.0.1:{free_port()}/site"
    process = spawn(["hookcron", "--app", "site_jobs", "check", "--format", "json"], env={"HOOKCRON_URL": url})
    assert process.wait(60) == 3
    assert json.loads(process.stdout_text())["findings"][0]["kind"] == "store_unreachable"
    assert "secret" not in process.output()
