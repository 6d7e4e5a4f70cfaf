"""kill -9, at every step of a run and of a takeover, and of a job that has forked."""

import time

from scheduler.app import services_of
from tests.faults.matrix import DEFAULTS, SERVERS, STORES, cases
from tests.faults.stage import state_of

# What each death leaves of the hook's first event: the statuses of its runs, and how often it starts.
OUTCOMES = {
    "after the lock": (["succeeded"], 1),
    "after the lease": (["succeeded"], 1),
    "inside the claim": (["succeeded"], 1),
    "after the claim": (["crashed"], 0),
    "in the job": (["crashed"], 1),
    "before the finish": (["crashed"], 1),
    "before the release": (["succeeded"], 1),
}


@cases([*DEFAULTS, "sqlite-redis", "mariadb-lease", "postgresql-http", "sqlite-memcached", "sqlite-database"])
def test_a_kill_at_any_step_repeats_nothing_loses_nothing_and_frees_the_hook(stage):
    stage.hooks = {step: {} for step in OUTCOMES}
    first, victims = {}, []
    for step in OUTCOMES:
        # On a server a one-off's claim is fused, and has no inside to stop at.
        every = "daily" if step == "inside the claim" else None
        first[step] = stage.schedule("die" if step == "in the job" else "nothing", hook=step, every=every)
        victims.append(stage.worker("tick", hooks=[step], die_at=None if step == "in the job" else step))
    for victim in victims:
        stage.wait_for("killed", pid=victim)
    later = [stage.schedule(hook=step) for step in OUTCOMES]
    stage.rival()
    stage.rival(trigger="start")

    stage.verify()
    outcomes = {
        step: (
            [run.status for run in stage.cron.runs(step) if run.args == [number]],
            len(stage.journal.find("start", number=number)),
        )
        for step, number in first.items()
    }
    assert outcomes == OUTCOMES
    assert all(stage.journal.find("start", number=number) for number in later)


@cases(["sqlite-default", "mariadb-default", "postgresql-default"])
def test_a_takeover_that_is_killed_halfway_is_finished_by_the_next_with_one_retry(stage):
    stage.hooks["job"] = {"retries": 1, "backoff": 0.01}
    stage.kill(stage.holder().pid)
    stage.wait_for("killed", pid=stage.worker(die_at="inside a takeover"))
    stage.rival()
    stage.rival()

    stage.verify()
    assert [(run.attempt, run.status) for run in stage.cron.runs()] == [(2, "succeeded"), (1, "crashed")]


# Memcached's lock can outlast the grace that a tick waits out, which leaves the takeover to a later trigger.
@cases(["sqlite-default", "postgresql-lease"], where=lambda store, lock: lock != "memcached")
def test_the_crash_of_an_only_one_off_is_announced_once_though_nothing_is_due(stage):
    holder = stage.holder()
    stage.kill(holder.pid)
    stage.wait(lambda: stage.leases()[0].expired, "the lease never expired")
    assert stage.cron.events() == []

    ticks = [stage.worker("one tick") for _ in range(3)]
    summaries = [stage.wait_for("ticked", pid=tick) for tick in ticks]

    assert sum(summary.crashed for summary in summaries) == 1
    assert [entry.run for entry in stage.journal.find("heard")] == [holder.run]
    [run] = stage.cron.runs()
    assert (run.status, run.args, run.kwargs["act"]) == ("crashed", [holder.number], "hold_then_write")
    stage.verify()


def test_with_the_default_timings_every_store_recovers_within_20_seconds_and_spares_a_frozen_holder(make_stage):
    stages = [make_stage(store) for store in STORES]
    for stage in stages:
        defaults = services_of(stage.cron).settings
        stage.timings = {"lease": defaults.lease, "heartbeat": defaults.heartbeat, "grace": defaults.grace}
        stage.hooks = {"killed": {}, "frozen": {}}
    holders = [{hook: stage.holder(hook=hook) for hook in stage.hooks} for stage in stages]
    rivals = []
    for stage, holder in zip(stages, holders, strict=True):
        for hook in stage.hooks:
            stage.schedule(hook=hook)
        rivals.append(stage.worker(interval=1))
        stage.wait_for("pass", pid=rivals[-1])
        stage.freeze(holder["frozen"].pid)
        stage.kill(holder["killed"].pid)

    for stage, holder, rival in zip(stages, holders, rivals, strict=True):
        killed = stage.wait_for("killed").at
        assert stage.wait_for("start", pid=rival, hook="killed").at - killed < 20
        assert stage.status_of(holder["killed"]) == "crashed"
        time.sleep(max(0, killed + stage.silence + 3 - time.monotonic()))
    for stage, holder, rival in zip(stages, holders, rivals, strict=True):
        assert not stage.journal.find("start", pid=rival, hook="frozen")
        stage.thaw(holder["frozen"].pid)
        stage.release(holder["frozen"])
    for stage, holder in zip(stages, holders, strict=True):
        stage.verify()
        assert stage.status_of(holder["frozen"]) == "succeeded"


def _outlive(stage, act):
    holder = stage.holder(act)
    child = stage.wait_for("child").pid
    stage.kill(holder.pid)
    stage.schedule()
    stage.rival()

    stage.verify()
    assert [run.status for run in stage.cron.runs()] == ["succeeded", "crashed"]
    assert state_of(child) - {"Z", "X"}


@cases([*DEFAULTS, "sqlite-database"])
def test_a_child_that_outlives_its_job_does_not_keep_the_lock(stage):
    _outlive(stage, "fork")


@cases(["mariadb-default", "postgresql-default"], stores=SERVERS, locks=["default"])
def test_a_child_forked_without_handlers_lets_go_when_it_first_uses_the_scheduler(stage):
    _outlive(stage, "fork_like_uwsgi")


@cases(["sqlite-default", "mariadb-default", "postgresql-default"], locks=["default", "database"])
def test_a_child_that_closes_the_scheduler_leaves_its_parent_the_lock(stage):
    holder = stage.holder("fork_and_close")
    stage.wait_for("child")
    stage.schedule()
    stage.freeze(holder.pid)
    stage.let_try(stage.rival(), "challenge", ripe=True)
    stage.thaw(holder.pid)
    stage.release(holder)

    stage.verify()
    assert stage.journal.find("lock_at_risk") or "heartbeat" not in stage.logs()
