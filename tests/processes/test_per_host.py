"""``per_host=True``: once on each host, and no alarm for ever about a host that has gone."""

import pytest

from tests.support.health import found

DAY = 86_400


@pytest.fixture
def boot(make_cron, sqlite_url, clock, monkeypatch):
    def boot(host, command="true"):
        monkeypatch.setattr("socket.gethostname", lambda: host)
        cron = make_cron(sqlite_url, clock=clock)
        cron.command("clean", command, per_host=True, every="1h")
        return cron

    return boot


def test_it_runs_once_on_each_host_and_its_name_means_this_hosts(boot):
    assert [boot(host).run_due().succeeded for host in ("web1", "web2", "web1")] == [1, 1, 0]
    cron = boot("web2")
    assert sorted(run.hook for run in cron.runs()) == ["clean@web1", "clean@web2"]
    assert cron.schedule("clean").hook == "clean@web2"
    assert (boot("web1").run_due().succeeded, cron.run_due().succeeded) == (0, 1)


def test_a_host_that_has_gone_is_a_warning_then_forgotten_and_may_return(boot, clock):
    for _ in range(3):
        clock.advance(3600)
        boot("web1").run_due()
        boot("web2", "false").run_due()
    assert ("failing", "clean@web2", "error") in found(boot("web1"))

    def later(seconds):
        clock.advance(seconds)
        (cron := boot("web1")).run_due()
        return cron

    assert ("failing", "clean@web2", "error") in found(later(1800))
    assert found(later(3600)) == [("host_gone", "clean@web2", "warning")]
    cron = later(31 * DAY)
    assert (found(cron), [event.hook for event in cron.events()]) == ([], ["clean@web1"])
    assert boot("web2").run_due().succeeded == 1
