"""Connections that are killed, lost at a commit, cut off or black-holed."""

import contextlib
import secrets
import socket
import threading
import time

import redis

from scheduler.app import services_of
from tests.faults import scenes
from tests.faults.matrix import SERVERS, SERVICES, cases
from tests.faults.stage import LONG_LEASE
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

START, FINISH = b"INSERT INTO hookcron_runs", b"UPDATE hookcron_runs"


def _commit(store):
    return b"COMMIT\0" if store == "postgresql" else b"\x03COMMIT"


@cases(
    [*(f"{store}-default" for store in SERVERS), "sqlite-database"],
    locks=["default", "database"],
    where=lambda store, lock: (store, lock) != ("sqlite", "default"),
)
def test_a_holder_whose_locks_connection_is_killed_takes_the_lock_again(make_stage, store, lock):
    stage = make_stage(store, lock, grace=4)
    holder = stage.holder()
    stage.schedule()
    server, url = (stage.service, stage.lock) if stage.service else (stage.server, stage.url)
    assert server.disconnect(url) > 0
    killed = time.monotonic()
    stage.wait(lambda: sum(beat.at > killed for beat in stage.journal.find("beat")) > 4, "the heartbeat stopped")

    # The checker has not been told of the fault: from here on, only the lock can keep the rival out.
    scenes.outlast(stage, holder, scenes.frozen(stage, holder.pid))
    stage.verify()


@cases(
    [
        "mariadb-default-claim-True",
        "mysql-default-claim-False",
        "postgresql-default-claim-True",
        "postgresql-lease-claim-False",
        "mysql-default-both-True",
        "mariadb-redis-both-False",
        "postgresql-default-both-True",
        "mariadb-default-finish-True",
        "postgresql-default-finish-False",
        "mariadb-redis-claim-True",
        "mysql-database-both-True",
        "mariadb-default-before-True",
    ],
    stores=SERVERS,
    commit=["claim", "both", "finish", "before"],
    lands=[True, False],
    where=lambda store, lock, commit, lands: commit != "before" or store != "postgresql",
)
def test_a_connection_lost_at_commit_costs_no_run_and_adds_none(stage, store, commit, lands):
    stage.hooks["job"] = {"retries": 1}
    first = stage.schedule("hold")
    if commit in ("both", "before"):
        stage.schedule()
    stage.worker("tick", remote=True, pause_at="before the claim", settings={"lease": LONG_LEASE})
    stage.wait_for("paused")
    if commit != "claim":
        stage.open_gate("step")
        stage.wait_for("holding")
    proxy = stage.proxy_to(stage.url)
    # The claim is one request. On PostgreSQL it commits itself; elsewhere it comes just before the commit.
    if commit == "before" or (store == "postgresql" and commit != "finish"):
        dropped = proxy.drop_on(START, deliver=lands)
    else:
        dropped = proxy.drop_on(_commit(store), deliver=lands, after=START if commit == "claim" else FINISH)
    stage.open_gate("step")
    stage.open_gate(first)

    stage.verify()
    assert dropped.is_set()
    assert [run.status for run in stage.cron.runs()] == ["succeeded"] * (2 if commit in ("both", "before") else 1)


class _LateProxy(Proxy):
    """The client loses its connection at once; the server gets the packet when `arrive` is set."""

    def __init__(self, target):
        self.arrive, self.answered_in_vain = threading.Event(), threading.Event()
        super().__init__(target)

    def _pass_answers(self, link):
        super()._pass_answers(link)
        if link.muted:
            self.answered_in_vain.set()

    def _take_drop(self, link, packet):
        if drop := super()._take_drop(link, packet):
            link.client.shutdown(socket.SHUT_RDWR)
            self.arrive.wait(60)
        return drop


@cases(["mariadb-default", "mysql-lease", "postgresql-default"], stores=SERVERS, locks=["default", "lease"])
def test_a_claim_that_commits_after_its_connection_was_lost_is_waited_for_and_run(stage, store):
    proxy = stage.enter_context(_LateProxy(stage.server.port))
    dropped = proxy.drop_on(_commit(store), deliver=True, after=START)
    stage.schedule(every="daily")
    stage.worker("tick", url=proxy.url_for(stage.url), settings={"lease": LONG_LEASE})
    stage.wait_for("asking")
    time.sleep(0.5)  # Time for a read that does not wait to say "not claimed".
    proxy.arrive.set()

    stage.verify()
    assert dropped.is_set()
    assert [run.status for run in stage.cron.runs()] == ["succeeded"]


@cases(["postgresql-default"], stores=["postgresql"], locks=["lease", "default"])
def test_a_claim_that_arrives_after_its_holder_has_given_it_up_takes_no_event(stage):
    """On PostgreSQL a claim is one statement, which commits itself."""
    proxy = stage.enter_context(_LateProxy(stage.server.port))
    dropped = proxy.drop_on(START, deliver=True)
    stage.schedule()
    stage.worker("tick", url=proxy.url_for(stage.url), pause_at="before the release", settings={"lease": LONG_LEASE})
    stage.wait_for("paused")
    proxy.arrive.set()
    stage.wait(lambda: dropped.is_set() and proxy.answered_in_vain.is_set(), "the claim never arrived")
    stage.open_gate("step")

    stage.verify()
    assert [run.status for run in stage.cron.runs()] == ["succeeded"]


def _loses_both(store, lock, how):
    """A lease on SQLite needs no network. Behind the proxy's black hole, a connection's lock lives on."""
    return store != "sqlite" and (how == "cut" or lock not in ("default", "database"))


@contextlib.contextmanager
def _told_while(stage, holder, how):
    with stage.partition(how, holder.pid):
        stage.wait_for("told", run=holder.run)
        yield


@cases(
    [*(f"{store}-default-cut" for store in SERVERS), "mariadb-memcached-blackhole", "postgresql-http-cut"],
    where=_loses_both,
    how=["cut", "blackhole"],
)
def test_a_host_that_loses_lock_and_lease_is_told_at_once_and_fenced_out_on_its_return(stage, how):
    holder = stage.holder(remote=True)
    scenes.displace(stage, holder, _told_while(stage, holder, how))
    stage.verify()


@cases(
    ["mysql-default-blackhole", "postgresql-default-blackhole", "sqlite-redis-cut", "sqlite-http-blackhole"],
    where=lambda store, lock, how: not _loses_both(store, lock, how) and (store != "sqlite" or lock in SERVICES),
    how=["cut", "blackhole"],
)
def test_a_host_that_keeps_one_witness_is_told_but_records_its_real_outcome(make_stage, store, lock, how):
    # On its return the holder races the rival for the lock, unless its lease is still within the grace.
    stage = make_stage(store, lock, grace=60)
    holder = stage.holder(remote=True)
    stage.schedule()
    with _told_while(stage, holder, how):
        stage.let_try(stage.rival())
    stage.release(holder)

    stage.verify()
    assert stage.status_of(holder) == "succeeded"
    assert stage.writes() == {holder.run}


@cases(["mariadb-redis"], stores=SERVERS, locks=["redis", "memcached", "http"])
def test_a_displaced_holder_that_gets_its_lock_back_but_not_the_store_is_still_told(stage):
    holder = stage.holder("hog", remote=True)
    second = stage.schedule()
    stage.proxy_to(stage.url).cut()
    stage.rival()
    stage.wait_for("start", number=second)
    stage.settle()
    stage.release(holder)

    stage.wait_for("end", run=holder.run)
    stage.proxy_to(stage.url).restore()
    stage.verify()


def test_a_holder_without_the_store_is_told_as_soon_as_it_loses_its_lock_too(
    make_cron, make_database, make_proxy, redis_server
):
    url = make_database("postgresql")
    proxy = make_proxy(url)
    cron = make_cron(proxy.url_for(url), lock=redis_server.start().url, lock_namespace=secrets.token_hex(4), lease=2)
    with cron.lock("job") as guarded, redis.Redis.from_url(redis_server.url) as client:
        (slot,) = guarded._slots
        proxy.cut()
        wait_until(lambda: slot.lock_renewed > slot.lease_renewed + 2)
        client.set(client.keys(f"*{services_of(cron).settings.lock_namespace}*")[0], "a successor")
        wait_until(lambda: slot.lock is None, interval=0.01)
        assert guarded.cancelled
        proxy.restore()


def test_postgresql_frees_the_lock_of_a_host_that_vanishes_without_a_word(make_stage):
    stage = make_stage("postgresql")
    stage.schedule("vanish")
    second = stage.schedule()
    vanished = stage.worker("tick")
    stage.wait_for("holding")
    stage.risk_lock(vanished)
    stage.rival()

    stage.wait_for("start", number=second)
    stage.kill(vanished)
    stage.verify()
