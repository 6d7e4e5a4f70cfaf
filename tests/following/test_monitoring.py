from tests.support.health import Gated, found
from tests.web.test_monitoring import scrape


def test_a_run_that_ignores_a_cancel_is_stuck_and_its_duration_counts(make_cron, store_url, clock):
    cron, job = make_cron(store_url, clock=clock, late_after="1m"), Gated()
    cron.hook("import")(job)
    cron.schedule("import")
    with job.running(cron):
        clock.advance(100)
        cron.cancel_run(cron.runs()[0].id)
        clock.advance(60)
        assert found(cron) == []
        clock.advance(1)
        assert found(cron) == [("stuck", "import", "error")]
        assert "was cancelled" in cron.health().findings[0].message
    assert "stuck" not in [kind for kind, _, _ in found(cron)]
    assert scrape(cron)["run_duration_seconds_sum", "import"] == 161


def test_an_on_failure_hook_that_no_process_knows_shows_before_any_failure(make_cron, sqlite_url):
    cron, other = make_cron(sqlite_url), make_cron(sqlite_url)
    cron.hook("job", on_failure="alert")(lambda: 1 / 0)
    assert found(cron) == [("unknown_hook", "alert", "warning")]
    cron.schedule("job")
    cron.run_due()
    assert found(cron).count(("unknown_hook", "alert", "warning")) == 1
    other.hook("alert")(print)
    other.run_due()
    assert "unknown_hook" not in [kind for kind, _, _ in found(cron)]
