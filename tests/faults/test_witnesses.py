"""Ways in which databases can undo a lock, a lease or a claim."""

import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import pytest
import sqlalchemy as sa

from scheduler import current_run
from scheduler.app import services_of
from scheduler.errors import LockBusy, StoreUnavailable
from scheduler.store.connection.database import Database
from scheduler.store.leases import LeaseKey
from tests.faults.matrix import DEFAULTS, cases
from tests.faults.stage import LONG_LEASE
from tests.support.servers import MariaDB
from tests.support.waiting import wait_until


def _is_free(cron, name):
    """Asks the lock alone, since the lease would hide its answer."""
    if held := services_of(cron).lock.acquire(name, 10):
        held.release()
    return held is not None


def test_a_lock_is_refused_to_its_own_holder_and_is_free_the_moment_it_is_released(make_cron, store_url):
    cron = make_cron(store_url, lease=LONG_LEASE)
    for _ in range(3):
        with cron.lock("job"):
            assert not _is_free(cron, "job")
        assert _is_free(cron, "job")


def test_locks_are_apart_for_each_database_prefix_and_exact_name(make_cron, make_database, store_url, request):
    cron, long = make_cron(store_url, lease=LONG_LEASE), "é" * 190
    elsewhere = make_cron(make_database(request.node.callspec.params["store_url"]))
    with cron.lock("job"), cron.lock(long + "a"):
        assert not _is_free(make_cron(store_url), long + "a")
        assert [_is_free(cron, name) for name in ("Job", "job ", "jöb", long + "b")] == [True] * 4
        assert _is_free(elsewhere, "job")
        assert _is_free(make_cron(store_url, table_prefix="other_"), "job")


def test_a_lock_takes_nothing_from_the_applications_pool_and_survives_its_disposal(make_cron, server_url):
    engine = sa.create_engine(server_url, pool_size=1, max_overflow=0, pool_timeout=1, pool_recycle=0)
    cron = make_cron(engine, lease=LONG_LEASE)
    with cron.lock("job"):
        with engine.connect() as connection:
            connection.execute(sa.text("SELECT 1"))
        engine.dispose()
        assert not _is_free(make_cron(server_url), "job")


def test_a_lock_file_is_kept_after_its_release(make_cron, sqlite_url):
    folder = Path(sa.make_url(sqlite_url).database + ".locks")
    with make_cron(sqlite_url).lock("job"):
        held = {file.stat().st_ino for file in folder.iterdir()}
    assert held
    assert {file.stat().st_ino for file in folder.iterdir()} == held


def test_a_statement_that_gets_no_answer_ends(make_cron, make_proxy, server_url):
    proxy = make_proxy(server_url)
    session = services_of(make_cron(proxy.url_for(server_url))).store.database.dedicated(2)
    proxy.blackhole()
    with pytest.raises(StoreUnavailable), session:
        session.run("SELECT 1")
    assert session.closed


def test_a_busy_hook_costs_a_trigger_no_connection_for_the_lock(make_cron, store_url, monkeypatch):
    holder, cron, opened = make_cron(store_url, lease=LONG_LEASE), make_cron(store_url), []
    cron.hook("job")(lambda: None)
    cron.schedule("job")
    with holder.lock("job"):
        real = Database.dedicated
        monkeypatch.setattr(Database, "dedicated", lambda *args: opened.append(args) or real(*args))
        assert cron.run_due().busy == ("job",)
        with pytest.raises(LockBusy), cron.lock("job"):
            pass
    assert opened == []


def test_a_holder_whose_pid_looks_dead_from_here_keeps_its_hook(make_stage):
    """So it does from another PID namespace."""
    stage = make_stage("sqlite", "lease", lease=LONG_LEASE)
    holder = stage.holder()
    with subprocess.Popen(["true"]) as dead:
        dead.wait()
    stage.sql(f"UPDATE hookcron_leases SET pid = {dead.pid}")
    stage.schedule()
    stage.let_try(stage.rival(), after=1)
    stage.release(holder)
    stage.verify()


def _expired_lease(store, token):
    with store.session() as session:
        assert store.leases.take(session, [LeaseKey("job", 0, token)], "host", 1, -1)
        [lease] = store.leases.read(session)
    return lease


def test_when_a_renewal_races_an_eviction_exactly_one_wins(cron):
    store, together = services_of(cron).store, threading.Barrier(2)

    def race(step):
        with store.session() as session:
            together.wait()
            return step(session)

    for number in range(30):
        lease = _expired_lease(store, f"token-{number}")
        with store.session() as session:
            store.leases.suspect(session, lease)
        steps = [
            lambda session, lease=lease: bool(store.leases.renew(session, [lease], 10**8)),
            lambda session, lease=lease: store.leases.evict(session, lease, 0) is not None,
        ]
        with ThreadPoolExecutor(2) as pool:
            renewed, evicted = pool.map(race, steps)
        assert renewed != evicted
        assert len(services_of(cron).guard.leases()) == renewed
        with store.session() as session:
            store.leases.release(session, [LeaseKey(*lease[:3])])


def test_a_challenger_never_waits_for_a_leases_row_and_so_never_writes_a_stale_time(make_cron, server_url):
    cron = make_cron(server_url)
    store = services_of(cron).store
    lease = _expired_lease(store, "token")
    with store.session() as session, session.transaction():
        store.leases.await_claims(session, lease)
        services_of(cron).guard.challenge(lease)
        assert services_of(cron).guard.leases()[0].suspected_at is None
        freed = store.now(session)
    services_of(cron).guard.challenge(lease)
    assert services_of(cron).guard.leases()[0].suspected_at >= freed


def test_the_stores_time_moves_on_inside_a_transaction(cron):
    store = services_of(cron).store
    with store.session() as session, session.transaction():
        first = store.now(session)
        time.sleep(0.05)
        assert store.now(session) - first >= 50_000


def test_the_stores_time_is_right_in_the_hour_that_the_servers_zone_repeats(make_cron, monkeypatch):
    monkeypatch.setenv("TZ", "EST5EDT,M3.2.0,M11.1.0")
    with MariaDB() as server:
        cron = make_cron(server.url)
        with services_of(cron).store.session() as session:
            for hour in (5, 6):
                instant = int(datetime(2025, 11, 2, hour, 30, tzinfo=UTC).timestamp())
                session.run(f"SET timestamp = {instant}")
                assert str(session.run("SELECT NOW()").fetchone()[0]) == "2025-11-02 01:30:00"
                assert services_of(cron).store.now(session) == instant * 10**6


def test_an_open_fence_holds_up_neither_the_heartbeat_nor_the_record_of_a_timeout(make_cron, server_url):
    cron = make_cron(server_url, lease=LONG_LEASE, grace=60)

    @cron.hook(timeout=0.5)
    def job():
        with sa.create_engine(server_url, poolclass=sa.NullPool).begin() as connection:
            current_run().fence(connection)
            wait_until(lambda: current_run().cancelled)
            for _ in range(3):
                before = services_of(cron).guard.leases()[0].heartbeat_at
                wait_until(lambda before=before: services_of(cron).guard.leases()[0].heartbeat_at > before)

    cron.schedule(job)
    assert cron.run_due().timed_out == 1
    assert "Traceback" not in cron.runs()[0].error


@cases(
    [*(f"{case}-replaced" for case in DEFAULTS), "sqlite-default-cancelled"],
    locks=["default"],
    change=["replaced", "cancelled"],
)
def test_an_event_that_changes_between_the_read_and_the_claim_is_not_started(stage, change):
    """On SQLite, the new event would get the cancelled one's id, were ids used again."""
    number = stage.schedule(key="only")
    worker = stage.worker("tick", pause_at="before the claim", settings={"lease": LONG_LEASE})
    stage.wait_for("paused")
    if change == "cancelled":
        stage.cron.cancel("job")
    stage.cron.schedule("job", [number], delay="1h", key="only", if_exists="replace")
    stage.open_gate("step")

    assert stage.wait_for("ticked", pid=worker).ran == 0
    assert len(stage.cron.events()) == 1
    stage.verify()
