import threading

import pytest
from prometheus_client.parser import text_string_to_metric_families
from werkzeug.test import Client

from scheduler.web import create_app
from tests.support.health import Gated
from tests.support.processes import free_port

TOKEN = {"Authorization": "Bearer sesame-of-some-length"}


def client(cron):
    return Client(create_app(cron, token="sesame-of-some-length"))


def scrape(cron):
    answer = client(cron).get("/metrics", headers=TOKEN)
    assert answer.status_code == 200
    samples = [sample for family in text_string_to_metric_families(answer.text) for sample in family.samples]
    return {(sample.name.removeprefix("hookcron_"), *sample.labels.values()): sample.value for sample in samples}


@pytest.fixture
def cron(make_cron, store_url, clock):
    return make_cron(store_url, clock=clock)


def test_when_every_trigger_stops_health_gives_503_and_names_the_hook_to_the_token(make_cron, sqlite_url, clock):
    cron = make_cron(sqlite_url, clock=clock)
    cron.hook("digest", every="1m")(print)
    cron.run_due()
    site = client(cron)
    assert (site.get("/health").status_code, site.head("/health").status_code) == (200, 200)

    clock.advance(3600)

    for headers in ({}, {"Authorization": "Bearer wrong"}):
        answer = site.get("/health", headers=headers)
        assert (answer.status_code, answer.json) == (503, {"ok": False})
    answer = site.get("/health", headers=TOKEN)
    assert (answer.status_code, answer.json["findings"][0]["hook"]) == (503, "digest")
    assert len(cron.runs()) == 1


def test_a_store_out_of_reach_gives_503_and_metrics_need_the_token(make_cron):
    site = client(make_cron(f"mysql+pymysql://app@127.0.0.1:{free_port()}/site"))
    assert (site.get("/health").status_code, site.get("/health").json) == (503, {"ok": False})
    assert site.get("/metrics", headers=TOKEN).status_code == 503
    assert site.get("/metrics").status_code == 401


def test_any_worker_gives_the_metrics_and_pruning_lowers_none(cron, make_cron, store_url, clock):
    name, began = 'say "hi"\\\n<b>😀', clock()
    cron.hook(name)(lambda seconds: clock.advance(seconds) or 1 / seconds)
    for seconds in (2, 0, 100):
        cron.schedule(name, [seconds])
    cron.run_due()
    cron.schedule(name, [1], at=clock() - 7)
    cron.schedule(name, [1], delay="365 days")
    worker = make_cron(store_url, clock=clock)

    before = scrape(worker)

    assert before["runs_total", name, "succeeded"] == 2
    assert (before["runs_total", name, "failed"], before["runs_total", name, "crashed"]) == (1, 0)
    assert [before["run_duration_seconds_bucket", name, le] for le in ("1.0", "5.0", "300.0", "+Inf")] == [1, 2, 3, 3]
    assert before["run_duration_seconds_sum", name] == 102
    assert before["last_success_timestamp_seconds", name] == began + 102
    assert (before["pending_events", name], before["due_events", name]) == (2, 1)
    assert before["oldest_lateness_seconds", name] == 7

    cron.pause(name)
    clock.advance(31 * 86400)
    cron.run_due()

    after = scrape(worker)
    assert len(cron.runs()) == 1
    assert after["paused", name] == 1
    lasting = [key for key in before if key[0].startswith(("run", "last_success"))]
    assert {key: after[key] for key in lasting} == {key: before[key] for key in lasting}


def test_a_run_that_outlasts_a_roll_up_is_counted_once_when_it_ends(cron, clock):
    job = Gated()
    cron.hook("long")(job)
    cron.schedule("long")
    with job.running(cron):
        clock.advance(3600)
        cron.run_due()
        assert (scrape(cron)["runs_total", "long", "succeeded"], scrape(cron)["open_runs", "long"]) == (0, 1)
    for _ in range(3):
        assert scrape(cron)["runs_total", "long", "succeeded"] == 1
        clock.advance(60)
        cron.run_due()


def test_counters_never_fall_or_overshoot_while_runs_are_rolled_up_and_pruned(make_cron, store_url, clock):
    cron = make_cron(store_url, clock=clock, keep_runs=1)
    called = []
    cron.hook("step", concurrency=2)(called.append)

    def work():
        for batch in range(8):
            cron.schedule_many("step", [{"args": [batch * 5 + n]} for n in range(5)])
            clock.advance(3600)
            cron.run_due()

    worker, counts = threading.Thread(target=work), [0]
    cron.run_due()
    worker.start()
    try:
        while worker.is_alive():
            counts.append(scrape(cron)["runs_total", "step", "succeeded"])
            assert counts[-2] <= counts[-1] <= len(called)
    finally:
        worker.join()
    assert scrape(cron)["runs_total", "step", "succeeded"] == 40 > len(cron.runs())
