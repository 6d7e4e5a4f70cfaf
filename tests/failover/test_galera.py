"""Three Galera nodes that all take writes. They share no row locks: of two conflicting commits, the later fails."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from scheduler import current_run
from scheduler.app import services_of
from scheduler.domain.policies import parse_rate
from scheduler.errors import ConfigurationError, StoreUnavailable
from scheduler.store.claim_conditions import Claim
from scheduler.store.claim_statements import RunStart
from scheduler.store.leases import LeaseKey
from scheduler.wp import WPCron
from tests.faults.matrix import FULL
from tests.faults.stage import LONG_LEASE
from tests.support.racing import race
from tests.support.servers.galera import Galera
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow
EVENTS = 600 if FULL else 150
LEASE = LeaseKey("job", 0, "0" * 32)


@pytest.fixture(scope="module")
def clusters():
    with contextlib.ExitStack() as stack:
        yield stack, []


@pytest.fixture
def galera(clusters):
    stack, started = clusters
    if not started or not all(node.running for node in started[-1].nodes):
        stack.close()
        started.append(stack.enter_context(Galera()))
    return started[-1]


@pytest.fixture
def urls(galera):
    return galera.create_database()


@pytest.fixture
def crons(urls, make_cron):
    """One on each node."""
    crons = [make_cron(url, lock="lease", lease=LONG_LEASE) for url in urls]
    assert [cron.events() for cron in crons] == [[], [], []]
    return crons


def connect(url):
    return sa.create_engine(url, poolclass=sa.NullPool).begin()


def test_a_first_boot_on_every_node_at_once_makes_one_store(galera, spawn, tmp_path, make_cron):
    source = """
def main(urls, number, note):
    cron = scheduler.Scheduler(urls.split()[number % 3], lock="lease")
    cron.schedule("job", [number])
    note(scheduler.app.services_of(cron).store.ready())
"""
    for _ in range(10 if FULL else 1):
        urls = galera.create_database()
        launch = f"import scheduler, sys\nURLS = {' '.join(urls)!r}\n" + source.replace("urls.split", "URLS.split")
        ids = race(spawn, tmp_path, launch, urls[0], processes=6)
        assert ids == [ids[0]] * 6
        assert sorted(event.args for event in make_cron(urls[2], lock="lease").events()) == [[n] for n in range(6)]


def test_reads_that_another_nodes_schema_change_interrupts_are_repeated(crons, urls):
    store, stop = services_of(crons[1]).store, threading.Event()

    def read_on():
        while not stop.is_set():
            with store.session() as session:
                assert session.run("DESCRIBE hookcron_marks").fetchone()[0] == "kind"
                session.execute(sa.select(store.tables.marks)).all()

    with ThreadPoolExecutor() as pool, connect(urls[0]) as changing:
        readers = [pool.submit(read_on) for _ in range(3)]
        try:
            for _ in range(40):
                changing.exec_driver_sql("CREATE INDEX extra ON hookcron_marks (value)")
                changing.exec_driver_sql("DROP INDEX extra ON hookcron_marks")
        finally:
            stop.set()
    assert [reader.exception() for reader in readers] == [None] * 3


def test_the_default_lock_is_refused_by_name(urls, make_cron):
    cron = make_cron(urls[0])
    cron.hook("job")(lambda: None)
    cron.schedule("job")
    with pytest.raises(ConfigurationError, match='grants its own locks: set lock="lease"'):
        cron.run_due()


@pytest.mark.parametrize("kill", [False, True], ids=["all well", "a node is killed"])
def test_workers_on_every_node_run_each_event_once_and_alone(galera, urls, stage_on, kill):
    stage = stage_on(urls[0], galera.nodes[0], lock="lease", lease=LONG_LEASE)
    stage.hooks = {"job": {"concurrency": 4}, "lone": {}, "rated": {"concurrency": 4, "rate": "50/s"}}
    stage.schedule_many([{"seconds": 0.01}] * EVENTS)
    stage.schedule_many([{}] * (EVENTS // 5), hook="lone")
    stage.schedule_many([{}] * (EVENTS // 5), hook="rated")
    balancer = stage.proxy_to(urls[2])
    for url in (urls[0], urls[1], balancer.url_for(urls[2])):
        stage.worker("tick", url=url, settings={"threads": 2}, interval=0.05)
    stage.feed_until_started(stage.workers)
    if kill:
        balancer.target = galera.nodes[1].port
        galera.nodes[2].kill()
    stage.verify()
    assert {run.status for run in stage.cron.runs(limit=None)} == {"succeeded"}
    if not kill:
        assert [tick.errors for tick in stage.journal.find("ticked") if tick.errors] == []
        assert stage.journal.find("tick_failed") == []
    assert "back in time" not in stage.logs()


@pytest.mark.parametrize("act", ["hold_inside_fence", "hold_then_write"])
def test_a_displaced_holders_fenced_write_does_not_commit(galera, urls, stage_on, act):
    stage = stage_on(urls[0], galera.nodes[0], lock="lease")
    first = stage.holder(act)
    stage.freeze(first.pid)
    second = stage.schedule("write")
    stage.rival(url=urls[1])
    second = stage.wait_for("start", number=second)
    stage.wait_for("end", run=second.run)
    stage.thaw(first.pid)
    stage.release(first)
    stage.verify()
    assert stage.writes() == {second.run}
    assert stage.status_of(first) == "crashed"


def test_a_fence_fails_to_commit_if_its_node_has_not_heard_of_the_takeover(urls, crons):
    """A node that has heard ends the fenced transaction by itself. One that has not learns only from a changed row."""
    written = []

    @crons[0].hook("job")
    def job():
        with connect(urls[0]) as connection:
            current_run().fence(connection)
            written.append(connection.exec_driver_sql("SHOW SESSION STATUS LIKE 'Handler_update'").one()[1])

    crons[0].schedule("job")
    assert crons[0].run_due().succeeded == 1
    assert int(written[0]) > 0
    assert crons[1].runs()[0].attempt == 1


@pytest.fixture
def claiming(crons):
    """A store on the first node, a connection that has taken the lease, and a claim that is ready to send."""
    event, store = crons[0].schedule("job"), services_of(crons[0]).store
    with contextlib.closing(store.database.dedicated(10)) as session:
        store.write(lambda own: store.hooks.add(own, {"job"}))
        store.leases.take(session, [LEASE], "host", 1, 10**9)
        now = store.now(session)
        yield store, session, Claim(RunStart(event.id, 0, "job", now, None, now, None, 0, None, *LEASE, "host", 1))


def test_a_claim_changes_its_lease_so_that_it_conflicts_with_a_takeover_on_another_node(claiming):
    store, session, claim = claiming

    def rows_updated():
        return int(session.run("SHOW SESSION STATUS LIKE 'Handler_update'").fetchone()[1])

    before = rows_updated()
    assert store.claims.finish_and_claim(session, [], [claim], int).started
    assert rows_updated() > before
    assert [lease.pid for lease in store.leases.read(session)] == [1]


def test_a_claim_cannot_commit_once_its_worker_has_asked_another_node_about_it(crons, claiming):
    store, session, claim = claiming
    other, asked = services_of(crons[1]).store, []

    def ask():
        """As the clock of a claim with a rate, it is called just before the commit."""
        with other.session() as own:
            other.leases.await_claims(own, LEASE)
            asked.append(other.runs.open_under(own, [LEASE.token]))
        return claim.start.started_at

    with pytest.raises(StoreUnavailable), session:
        store.claims.finish_and_claim(session, [], [claim._replace(rate=parse_rate("5/s"))], ask)
    assert (asked, crons[0].runs(), len(crons[0].events())) == ([{}], [], 1)


def test_two_nodes_cannot_both_use_the_last_start_of_a_names_rate(crons, claiming):
    store, session, claim = claiming
    claim = claim._replace(rate=parse_rate("1/h"), rate_name="")
    other, lease = services_of(crons[1]).store, LeaseKey("job", 1, "1" * 32)
    start = claim.start._replace(event=crons[1].schedule("job").id, slot=lease.slot, token=lease.token)

    def start_elsewhere():
        with contextlib.closing(other.database.dedicated(10)) as own:
            other.leases.take(own, [lease], "host", 2, 10**9)
            assert other.claims.finish_and_claim(
                own, [], [claim._replace(start=start)], lambda: start.started_at
            ).started
        assert len(crons[0].runs()) == 1  # The first node has heard of it.
        return start.started_at

    with pytest.raises(StoreUnavailable), session:
        store.claims.finish_and_claim(session, [], [claim], start_elsewhere)
    assert len(crons[0].runs()) == 1


def test_a_node_that_lags_shows_nothing_stale(galera, crons):
    with ThreadPoolExecutor() as threads:
        with galera.nodes[1].lagging():
            event = crons[0].schedule("job")
            seen = threads.submit(crons[1].events)
            waiting = (
                "SELECT 1 FROM information_schema.processlist WHERE info LIKE 'SELECT%%events%%' AND db IS NOT NULL"
            )
            wait_until(lambda: seen.done() or galera.nodes[1].admin(waiting))
        assert seen.result() == [event]


def test_a_fence_on_a_node_that_lags_waits_for_its_run(galera, urls, crons):
    asking = threading.Event()

    @crons[0].hook("job")
    def job():
        with connect(urls[1]) as connection:
            sa.event.listen(connection, "after_cursor_execute", note)
            current_run().fence(connection)

    def note(connection, cursor, statement, *rest):
        if "wsrep_last_committed" in statement:
            asking.set()

    crons[0].schedule("job")
    with ThreadPoolExecutor() as threads:
        with galera.nodes[1].lagging():
            summary = threads.submit(crons[0].run_due)
            wait_until(lambda: summary.done() or asking.is_set())
        assert summary.result().succeeded == 1


def on_each(crons, work, rounds):
    """Returns what `work(cron, round)` gave on each node, for each round."""
    barrier = threading.Barrier(len(crons))

    def go(cron):
        try:
            return [(barrier.wait(), work(cron, number))[1] for number in range(rounds)]
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(len(crons)) as threads:
        return list(zip(*threads.map(go, crons), strict=True))


def test_duplicate_checks_hold_across_nodes(crons):
    at = int(time.time()) + 3600
    added = on_each(crons, lambda cron, number: WPCron(cron).schedule_single_event(at, "wp", [number]), 20)
    assert [sum(each) for each in added] == [1] * 20
    keyed = on_each(crons, lambda cron, number: cron.schedule("keyed", key=str(number)).id, 20)
    assert [len(set(each)) for each in keyed] == [1] * 20
    called = on_each(crons, lambda cron, number: cron.exclusive(f"f{number}", once_per="1h")(lambda: 1)(), 20)
    assert all(each.count(1) <= 1 for each in called)
