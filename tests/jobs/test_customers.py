import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import jobs
from jobs.site import customers


@pytest.fixture
def crm(sandbox, monkeypatch):
    """A CRM on loopback. It gives each of `refusals` in turn before it answers."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers = server.refusals.pop(0) if server.refusals else (200, {})
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps({"name": "Größe 🙂", "plan": "paid"}).encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.refusals = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("SITE_CRM_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def copied(site):
    with site.connect() as connection:
        return {row.id: (row.name, row.plan) for row in connection.execute(customers.select())}


def synced(sandbox):
    return [(run.args[0], run.status, run.attempt) for run in sandbox.run_due(hooks=jobs.sync_customer)]


def test_the_hourly_round_copies_ten_a_second_and_a_changed_customer_first(sandbox, site):
    jobs.seed(pages=0, customers=15)
    sandbox.run_due(hooks=jobs.sync_all_customers)
    jobs.customer_changed(15)
    assert {number for number, _, _ in synced(sandbox)} == {15, *range(1, 10)}
    sandbox.advance("2s")
    assert len(synced(sandbox)) == 5
    assert len(copied(site)) == 15
    assert copied(site)[3] == ("Customer 3", "paid")


def test_a_customer_whom_the_site_is_editing_waits(sandbox, site, crm):
    for number in (1, 2):
        jobs.customer_changed(number)
    with jobs.cron.lock("customer:1"):
        assert synced(sandbox) == [(2, "succeeded", 1)]
    assert synced(sandbox) == [(1, "succeeded", 1)]
    jobs.customer_changed(1)
    assert synced(sandbox) == [(1, "succeeded", 1)]
    assert copied(site) == dict.fromkeys([1, 2], ("Größe 🙂", "paid"))


def test_a_busy_crm_costs_no_attempt_and_a_broken_one_does(sandbox, site, crm):
    crm.refusals += [(429, {"Retry-After": "120"}), (429, {}), (500, {})]
    jobs.customer_changed(1)
    for wait, outcome in [(120, "snoozed"), (30, "snoozed"), (10, "failed")]:
        assert synced(sandbox) == [(1, outcome, 1)]
        sandbox.advance(wait - 1)
        assert synced(sandbox) == []
        sandbox.advance(1)
    assert synced(sandbox) == [(1, "succeeded", 2)]


def test_a_list_with_a_bad_id_schedules_nobody(sandbox, tmp_path):
    jobs.seed(pages=0)
    (tmp_path / "crm" / "customers.json").write_text('[1, "../2"]')
    (run,) = sandbox.run_due(hooks=jobs.sync_all_customers)
    assert "must be a whole number" in run.error
    assert jobs.cron.events(jobs.sync_customer) == []
