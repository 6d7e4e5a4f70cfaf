"""Each kind of outside monitor is told in its own form."""

import threading
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from scheduler import Snooze
from scheduler.domain.ping_urls import ping_url
from tests.support.waiting import wait_until


@pytest.fixture
def monitor():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            parts = urlsplit(self.path)
            pairs = parse_qsl(parts.query)
            assert len(pairs) == len(dict(pairs))
            server.pings.append((parts.path, dict(pairs)))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.pings, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def job(how):
    if how != "succeed":
        raise Snooze("1h") if how == "snooze" else ValueError


def told(make_cron, url, monitor, path, count):
    cron = make_cron(url)
    cron.hook("job", ping=monitor.url + path)(job)
    cron.schedule_many("job", [{"args": [how]} for how in ("succeed", "fail", "snooze")])
    cron.run_due()
    wait_until(lambda: len(monitor.pings) == count)
    return monitor.pings


def test_uptime_kuma_hears_of_ends_in_place_of_what_its_url_says(make_cron, sqlite_url, monitor):
    pings = told(make_cron, sqlite_url, monitor, "/api/push/token?status=up&msg=OK&ping=", 3)
    ends = [("up", "succeeded"), ("down", "failed"), ("up", "snoozed")]
    assert pings == [("/api/push/token", {"status": status, "msg": message}) for status, message in ends]


@pytest.mark.parametrize(
    ("path", "parameter", "pairing", "words"),
    [
        ("/p/key/nightly", "state", "series", ("run", "complete", "fail")),
        ("/api/7/cron/nightly/key/", "status", "check_in_id", ("in_progress", "ok", "error")),
    ],
    ids=["cronitor", "sentry"],
)
def test_a_monitor_gets_its_words_in_the_query(make_cron, sqlite_url, monitor, path, parameter, pairing, words):
    start, success, failure = words
    pings = told(make_cron, sqlite_url, monitor, f"{path}?{parameter}={success}&environment=live", 6)
    assert {(where, query["environment"]) for where, query in pings} == {(path, "live")}
    assert [query[parameter] for _, query in pings] == [start, success, start, failure, start, success]
    ids = [query[pairing] for _, query in pings]
    assert ids[::2] == ids[1::2] and len(set(ids)) == 3


def test_cronitors_short_urls_are_known_by_their_host():
    assert ping_url("https://cronitor.link/d3x0c1", "crashed", 1).startswith("https://cronitor.link/d3x0c1?state=fail&")


def test_healthchecks_can_pair_overlapping_runs_and_a_snooze_closes_its_start(make_cron, sqlite_url, monitor):
    cron, together = make_cron(sqlite_url), threading.Barrier(3)

    @cron.hook(ping=f"{monitor.url}/check", concurrency=3)
    def overlap(how):
        together.wait(30)
        job(how)

    cron.schedule_many("overlap", [{"args": [how]} for how in ("succeed", "fail", "snooze")])
    cron.run_due()
    wait_until(lambda: len(monitor.pings) == 6)
    runs = {}
    for path, query in monitor.pings:
        runs.setdefault(uuid.UUID(query["rid"]), []).append(path)
    assert sorted(runs.values()) == [["/check/start", end] for end in ("/check", "/check", "/check/fail")]
