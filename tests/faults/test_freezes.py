"""Holders that live but say nothing: stopped, holding the GIL, or merely slow."""

import contextlib
import os
import signal

from tests.faults import scenes
from tests.faults.matrix import DEFAULTS, SERVERS, cases
from tests.faults.stage import LONG_LEASE, state_of

KEPT = ["default", "database"]
EXPIRING = ["lease", "redis", "memcached", "http"]


def _silenced(stage, how):
    holder = stage.holder("hog" if how == "gil" else "hold_then_write")
    return holder, contextlib.nullcontext() if how == "gil" else scenes.frozen(stage, holder.pid)


@cases(
    [*(f"{case}-sigstop" for case in DEFAULTS), "sqlite-default-gil", "postgresql-default-gil", "sqlite-database-gil"],
    locks=KEPT,
    how=["sigstop", "gil"],
)
def test_a_silent_holder_keeps_its_hook_for_as_long_as_it_keeps_its_lock(stage, how):
    holder, silence = _silenced(stage, how)
    scenes.outlast(stage, holder, silence)

    stage.verify()
    # A machine so starved that a statement outlasted the lease has cost the holder its connection.
    if not stage.journal.find("lock_at_risk"):
        assert stage.status_of(holder) == "succeeded"
        assert stage.writes() == {holder.run}


@cases(
    ["sqlite-lease-sigstop", "mysql-redis-sigstop", "postgresql-memcached-gil", "mariadb-http-sigstop"],
    locks=EXPIRING,
    how=["sigstop", "gil"],
)
def test_a_silent_holder_whose_lock_expires_is_displaced_told_and_fenced_out(stage, how):
    scenes.displace(stage, *_silenced(stage, how))
    stage.verify()


@cases(["mariadb-lease", "sqlite-redis"])
def test_a_slow_job_keeps_its_hook(stage):
    holder = stage.holder()
    stage.schedule()
    rival = stage.rival()

    def outlasted():
        beat = stage.journal.find("beat", token=holder.token)[-1]
        return beat.at > holder.at + 2 * stage.silence or stage.journal.find("start", pid=rival)

    stage.wait(outlasted, "the heartbeat stopped")
    stage.release(holder)

    stage.verify()
    assert len(stage.journal.find("beat", token=holder.token)) > 2


@cases(["sqlite-lease", "mariadb-lease", "mysql-lease", "postgresql-lease"], locks=EXPIRING)
def test_an_open_fenced_transaction_holds_a_takeover_off(stage):
    stage.schedule()
    holder = stage.holder("hold_inside_fence", at=0)
    pid = holder.pid
    os.kill(pid, signal.SIGSTOP)
    rival = stage.rival()
    if stage.server:
        stage.let_try(rival, "challenge", after=stage.silence, ripe=True)
    else:  # Here the transaction keeps the rival from every write.
        stage.wait(lambda: (lease := stage.leases()[0]).read_at > lease.expires_at + 2e6, "the lease never expired")

    assert stage.status_of(holder) == "running"
    assert not stage.journal.find("start", pid=rival)
    stage.thaw(pid)
    stage.release(holder)
    stage.verify()
    assert stage.writes() == {holder.run}


# With any other lock the heartbeat goes on renewing that, and the holder keeps its hook.
@cases(["postgresql-lease", "mariadb-lease", "sqlite-lease"], locks=["lease"])
def test_a_holder_that_is_displaced_just_before_its_claim_starts_nothing(stage):
    first = stage.schedule("hold")
    second = stage.schedule()
    late = stage.worker("tick", pause_at="before the claim")
    stage.wait_for("paused")  # It has the hold's connection, so its heartbeat waits too.
    stage.rival()
    successor = stage.wait_for("start", number=first)
    stage.open_gate("step")
    stage.wait_for("ticked", pid=late)

    assert not stage.journal.find("start", number=second)
    stage.release(successor)
    stage.verify()


@cases(["sqlite-lease", "postgresql-default"])
def test_a_holder_that_wakes_before_the_grace_is_over_keeps_its_hook(make_stage, store, lock):
    stage = make_stage(store, lock, grace=60)
    holder = stage.holder()
    stage.schedule()
    with scenes.frozen(stage, holder.pid):
        stage.rival()
        stage.wait(lambda: stage.leases()[0].suspected_at, "nobody challenged the lease")
    stage.wait(lambda: stage.leases()[0].suspected_at is None, "no heartbeat cleared the mark")
    stage.release(holder)

    stage.verify()
    assert stage.status_of(holder) == "succeeded"


@cases(["mariadb-default", "mysql-default"], stores=["mariadb", "mysql"], locks=["default"])
def test_mysql_drops_the_lock_of_a_holder_that_is_frozen_for_longer_than_wait_timeout(stage):
    holder = stage.holder(settings={"wait_timeout": 2})
    stage.risk_lock(holder.pid)
    scenes.displace(stage, holder, scenes.frozen(stage, holder.pid))
    stage.verify()


@cases(["mariadb-default", "postgresql-default"], stores=SERVERS, locks=["default"])
def test_the_servers_own_idle_timeout_does_not_cost_a_frozen_holder_its_lock(stage, store):
    if store == "postgresql":
        stage.server.admin(f"ALTER DATABASE {stage.url.rpartition('/')[2]} SET idle_session_timeout = '1s'")
    else:
        stage.server.admin("SET GLOBAL wait_timeout = 1")
        stage.callback(stage.server.admin, "SET GLOBAL wait_timeout = DEFAULT")
    holder = stage.holder("hold")
    scenes.outlast(stage, holder, scenes.frozen(stage, holder.pid))
    stage.verify()


def test_a_process_that_stalls_inside_a_sqlite_write_delays_every_hook_and_overlaps_none(make_stage):
    stage = make_stage("sqlite")
    stage.hooks["other"] = {}
    stage.schedule(every="daily")  # A one-off's claim has no inside to stop at.
    other = stage.schedule(hook="other")
    stalled = stage.worker("tick", hooks=["job"], pause_at="inside the claim")
    stage.wait_for("paused")
    rival = stage.worker(settings={"lease": LONG_LEASE})
    stage.wait(lambda: (lease := stage.leases()[0]).read_at > lease.expires_at + 1e6, "the lease never expired")

    assert not stage.journal.find("start")
    assert "Z" not in state_of(rival)
    stage.open_gate("step")
    stage.verify()
    assert stage.wait_for("start", hook="job").pid == stalled
    assert stage.wait_for("start", number=other).pid == rival
