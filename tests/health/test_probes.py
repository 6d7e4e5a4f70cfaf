from sqlalchemy import make_url

from scheduler.app import services_of
from scheduler.locks import HeldLock, Lock
from scheduler.operations.health import check_health
from tests.support.health import Gated, everything, rows
from tests.support.processes import free_port


def checked(cron):
    services = services_of(cron)
    return check_health(services.store, services.registry, services.settings, probe=services.lock)


def probed(cron):
    return [(finding.kind, finding.severity) for finding in checked(cron).findings]


def test_checking_changes_nothing_and_runs_nothing(cron, tmp_path):
    cron.hook("due")(print)
    cron.hook("declared", every="1m")(print)
    cron.schedule("due")
    before, files = everything(cron), sorted(tmp_path.rglob("*"))

    assert probed(cron) == [("unscheduled", "warning")]

    assert everything(cron) == before
    assert sorted(tmp_path.rglob("*")) == files


def test_probing_leaves_a_running_hook_alone(cron):
    job = Gated()
    cron.hook("import")(job)
    cron.schedule("import")
    with job.running(cron):
        assert probed(cron) == []
        assert [lease.name for lease in rows(cron, "leases")] == ["import"]
    assert [run.status for run in cron.runs()] == ["succeeded"]


def test_a_pooler_is_found_before_any_hook_is_due(make_cron, make_database, pgbouncer):
    url = make_url(make_database("postgresql")).set(port=pgbouncer.start().port)
    [finding] = checked(make_cron(url)).findings
    assert (finding.kind, finding.severity) == ("misconfigured", "error")
    assert 'lock="lease"' in finding.message
    assert probed(make_cron(url, lock="lease")) == []


def test_a_store_that_cannot_be_written_is_found(make_cron, make_database):
    url = make_database("postgresql")
    make_cron(url).run_due()
    replica = make_cron(f"{url}?options=-c default_transaction_read_only%3Don")
    assert replica.health().ok
    assert probed(replica) == [("store_unreachable", "error")]


def test_a_lock_service_that_is_down_is_found(make_cron, sqlite_url):
    cron = make_cron(sqlite_url, lock=f"mysql+pymysql://app:secret@127.0.0.1:{free_port()}/site")
    assert probed(cron) == [("lock_unreachable", "error")]
    assert "secret" not in repr(checked(cron))


def test_a_lock_that_keeps_nobody_out_is_found(make_cron, sqlite_url):
    class Open(Lock, HeldLock):
        holders = 0

        def acquire(self, name, ttl):
            self.holders += 1
            return self

        def renew(self):
            return True

        def release(self):
            self.holders -= 1

    lock = Open()
    assert probed(make_cron(sqlite_url, lock=lock)) == [("misconfigured", "error")]
    assert lock.holders == 0
