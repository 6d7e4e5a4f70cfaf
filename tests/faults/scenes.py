"""Courses of events that several tests share, with or without a safeguard."""

import contextlib

from tests.faults.stage import LONG_LEASE


@contextlib.contextmanager
def frozen(stage, pid):
    stage.freeze(pid)
    yield
    stage.thaw(pid)


def outlast(stage, holder, silence, **rival_options):
    """A rival with a due event comes as far as the last step of a takeover, again and again."""
    stage.schedule()
    with silence:
        rival = stage.rival(**rival_options)
        stage.let_try(rival, "challenge", ripe=True)
    stage.release(holder)


def displace(stage, holder, silence):
    """A loses lock and lease, B starts, A finishes, C ticks."""
    second, third = stage.schedule("hold"), stage.schedule()
    with silence:
        stage.rival()
        successor = stage.wait_for("start", number=second)
        assert stage.status_of(holder) == "crashed"
    stage.release(holder)
    assert stage.wait_for("end", run=holder.run).cancelled
    stage.wait_for("ticked", pid=holder.pid)
    latecomer = stage.wait_for("ticked", pid=stage.worker("one tick"))

    assert stage.journal.find("refused", run=holder.run)
    assert stage.writes() == set()
    assert (latecomer.ran, latecomer.busy) == (0, ["job"])
    assert not stage.journal.find("start", number=third)
    assert (stage.status_of(holder), stage.status_of(successor)) == ("crashed", "running")
    assert [lease.token for lease in stage.leases()] == [successor.token]
    stage.release(successor)
    assert not stage.wait_for("end", run=successor.run).cancelled


def cut_off_within_grace(stage, **options):
    """The holder loses its lock and its lease expires, but it is back before the grace is over."""
    holder = stage.holder(remote=True, **options)
    stage.schedule()
    with stage.partition("cut", holder.pid):
        stage.let_try(stage.rival(**options), "challenge")
    stage.release(holder)
    return holder


def claim_too_late(stage, **options):
    """One slot has read an occurrence, and claims it only after the other has run it."""
    stage.hooks["job"] = {"concurrency": 2}
    stage.schedule(every="daily")
    late = stage.worker("tick", pause_at="before the claim", settings={"lease": LONG_LEASE}, **options)
    stage.wait_for("paused")
    stage.wait_for("ticked", pid=stage.worker("one tick", settings={"lease": LONG_LEASE}, **options), ran=1)
    stage.open_gate("step")
    stage.wait_for("ticked", pid=late)
