"""The store or the lock service stops, for longer than lease plus grace, and starts again. Or the disk fills."""

import contextlib
import os
import resource
import subprocess
import time

import pytest

from scheduler.errors import StoreUnavailable
from tests.faults.matrix import SERVERS, SERVICES, cases


@cases(
    ["mariadb-default-crash", "mysql-default-stop", "postgresql-default-crash", "postgresql-lease-stop"],
    stores=SERVERS,
    how=["stop", "crash"],
    where=lambda store, lock, how: how == "crash" or lock in ("default", "lease"),
)
def test_a_database_restart_displaces_no_living_holder(make_stage, store, lock, how):
    stage = make_stage(store, lock, lease=2, grace=5)
    stage.hooks = {"goes on": {}, "ends meanwhile": {}}
    going_on, ending = stage.holder(hook="goes on"), stage.holder("hold", hook="ends meanwhile")
    for hook in stage.hooks:
        stage.schedule(hook=hook)
    rival = stage.rival()
    stage.wait_for("pass", pid=rival)

    with stage.outage(stage.server, crash=how == "crash"):
        stage.release(ending)
        time.sleep(stage.silence)
    back = time.monotonic()
    stage.wait(lambda: stage.journal.find("beat", token=going_on.token)[-1].at > back, "the holder never came back")
    stage.let_try(rival)
    stage.release(going_on)

    stage.verify()
    assert [run.status for run in stage.cron.runs()] == ["succeeded"] * 4
    assert stage.writes() == {going_on.run}


@cases(["sqlite-redis", "postgresql-memcached", "mariadb-http", "sqlite-database"], locks=SERVICES)
def test_while_the_lock_service_is_down_nothing_starts_and_the_lease_protects_what_runs(make_stage, store, lock):
    stage = make_stage(store, lock, grace=2)
    stage.hooks["other"] = {}
    holder = stage.holder()
    stage.schedule()
    rival = stage.worker()
    stage.wait_for("pass", pid=rival)

    with stage.outage(stage.service, crash=True):
        stage.schedule(hook="other")
        stage.let_try(rival, after=stage.silence)
        stage.wait_for("told", run=holder.run)
        assert stage.journal.find("start") == [holder]
    stage.wait_for("start", hook="other")
    stage.release(holder)

    stage.verify()
    assert [run.status for run in stage.cron.runs()] == ["succeeded"] * 3


@pytest.fixture
def small_disk(tmp_path):
    """A folder, and whether it is a small file system of its own."""
    folder = tmp_path / "disk"
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", folder]
    mounted = os.geteuid() == 0 and subprocess.run(mount, capture_output=True).returncode == 0
    yield folder, mounted
    if mounted:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextlib.contextmanager
def _filled(stage, folder):
    with (folder / "filler").open("wb", buffering=0) as filler, pytest.raises(OSError, match="No space"):
        while True:
            filler.write(bytes(4096))
    with pytest.raises(StoreUnavailable, match="full"):
        stage.schedule()
    yield
    (folder / "filler").unlink()


@contextlib.contextmanager
def _limited(stage, folder):
    """No file of the workers' may grow larger than the store's log now is."""
    size, unlimited = (folder / "store.db-wal").stat().st_size, resource.RLIM_INFINITY
    for pid in stage.workers:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, unlimited))
    yield
    for pid in stage.workers:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))


@cases(["sqlite-default-disk", "sqlite-lease-quota"], stores=["sqlite"], what=["disk", "quota"])
def test_a_full_disk_stops_new_runs_and_the_outcome_is_recorded_once_there_is_room(
    small_disk, make_stage, lock, store, what
):
    folder, mounted = small_disk
    stage = make_stage(store, lock, url=f"sqlite:///{folder}/store.db", grace=5)
    stage.schedule("hold")
    stage.schedule_many([{}] * 20)
    stage.worker("tick")
    stage.wait_for("holding")
    holder = stage.wait_for("start")
    rival = stage.rival()
    stage.wait_for("pass", pid=rival)

    with (_filled if mounted and what == "disk" else _limited)(stage, folder):
        stage.wait(lambda: "heartbeat" in stage.logs(), "the disk never filled")
        stage.release(holder)
        stage.wait(lambda: "finding out" in stage.logs(), "the finish did not fail")
        time.sleep(stage.silence)
        assert stage.journal.find("start") == [holder]

    stage.verify()
    assert [run.status for run in stage.cron.runs()] == ["succeeded"] * 21
