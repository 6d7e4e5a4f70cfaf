"""A holder that is proved dead is taken over at once, and nothing else passes for proof."""

import contextlib
import os
import shutil
import sys
import time

import psutil
import pytest
import sqlalchemy as sa

from scheduler.errors import LockBusy
from tests.faults.matrix import DEFAULTS, cases
from tests.faults.stage import LONG_LEASE, state_of
from tests.support.waiting import wait_until

# No test waits this long, so whatever takeover it sees rests on proof.
HERE = {"host": "here", "settings": {"lease": LONG_LEASE}}
PATIENT = {"lease": 600, "grace": 600}


def files_in(folder):
    return list(folder.glob("hookcron-holders*/*"))


@pytest.fixture
def unlocked(make_stage):
    """With no lock, a false proof is all that it takes to displace a holder."""
    return make_stage("sqlite", "lease")


def assert_spared(stage, holder, host="here"):
    stage.schedule()
    stage.let_try(stage.worker(**HERE | {"host": host}))
    assert stage.status_of(holder) == "running"


@cases([*DEFAULTS, "postgresql-lease"], locks=["default", "lease", "database"])
def test_a_worker_on_the_same_host_takes_over_without_waiting_for_the_lease(stage):
    stage.hooks["job"] = {"retries": 1, "backoff": 0.01}
    holder = stage.holder(names={"lock_name": "customer:1"}, **HERE)
    stage.schedule(lock_name="customer:1")
    for _ in range(2):
        stage.wait_for("pass", pid=stage.worker("start", **HERE))
    stage.kill(holder.pid)

    stage.verify()
    assert [run.status for run in stage.cron.runs()] == ["succeeded", "succeeded", "crashed"]
    assert "died" in stage.cron.runs()[-1].error


def test_one_tick_records_the_crash_and_runs_the_next_event(make_stage):
    stage = make_stage("sqlite")
    stage.kill(stage.holder(**HERE).pid)
    stage.schedule()

    summary = stage.wait_for("ticked", pid=stage.worker("one tick", **HERE))
    assert (summary.crashed, summary.ran) == (1, 1)
    stage.verify()


def test_a_frozen_holder_is_not_dead(unlocked):
    holder = unlocked.holder(**HERE)
    unlocked.freeze(holder.pid)
    assert_spared(unlocked, holder)


def test_a_deleted_folder_is_no_proof_and_leaves_the_two_steps(unlocked):
    holder = unlocked.holder(host="here", settings={"lease": 4})
    shutil.rmtree(files_in(unlocked.folder_of("here"))[0].parent)
    assert_spared(unlocked, holder)
    unlocked.kill(holder.pid)

    unlocked.verify()
    assert "fell silent" in unlocked.cron.runs()[-1].error


def test_a_file_that_was_deleted_and_made_again_is_no_proof(unlocked):
    holder = unlocked.holder(**HERE)
    [file] = files_in(unlocked.folder_of("here"))
    file.unlink()
    file.touch()
    assert_spared(unlocked, holder)


@pytest.mark.parametrize("copied", [False, True])
def test_another_container_has_no_proof_even_with_a_copy_of_the_folder(unlocked, copied):
    holder = unlocked.holder(**HERE)
    if copied:
        shutil.copytree(unlocked.folder_of("here"), unlocked.folder_of("there"), dirs_exist_ok=True)
    assert_spared(unlocked, holder, "there")


def test_a_host_that_shares_the_folder_but_not_the_kernel_has_no_proof(unlocked):
    """The holder is killed, since that is how its file looks where a mount does not share locks."""
    holder = unlocked.holder(**HERE)
    unlocked.kill(holder.pid)
    unlocked.let_try(unlocked.worker(without="same kernel", **HERE))
    assert unlocked.status_of(holder) == "running"


def test_a_holder_that_cannot_make_its_file_still_runs(unlocked):
    (unlocked.folder_of("here") / f"hookcron-holders-{os.geteuid()}").touch()
    holder = unlocked.holder(**HERE)
    assert_spared(unlocked, holder)
    unlocked.release(holder)
    unlocked.verify()


def test_a_folder_that_belongs_to_another_user_is_not_used(make_cron, sqlite_url, tmp_path, monkeypatch):
    cron, stranger = make_cron(sqlite_url, lock="lease"), os.geteuid() + 1
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with cron.lock("backup"):
        assert len(files_in(tmp_path)) == 1
    # Only root could give the folder away, so the process takes itself for somebody else.
    monkeypatch.setattr("scheduler.guard.liveness.user_id", lambda: stranger)
    with cron.lock("backup"):
        assert files_in(tmp_path) == []


@cases(["postgresql-default"], stores=["mariadb", "mysql", "postgresql"], locks=["default"])
def test_a_database_restart_is_no_proof(stage):
    holder = stage.holder(**HERE)
    stage.freeze(holder.pid)  # So that it cannot take its lock again.
    with stage.outage(stage.server, crash=True):
        pass
    assert_spared(stage, holder)
    stage.thaw(holder.pid)
    stage.release(holder)

    stage.verify()
    assert stage.status_of(holder) == "succeeded"


def test_a_forked_child_puts_off_the_proof_until_it_ends(unlocked):
    holder = unlocked.holder("fork", **HERE)
    child = unlocked.wait_for("child").pid
    unlocked.kill(holder.pid)
    assert_spared(unlocked, holder)
    assert state_of(child) - {"Z", "X"}
    unlocked.open_gate("child")

    unlocked.verify()
    assert unlocked.status_of(holder) == "crashed"


@cases(["postgresql-default", "mariadb-default"], stores=["mariadb", "mysql", "postgresql"], locks=["default"])
def test_a_fenced_transaction_that_outlives_its_holder_puts_off_the_takeover(stage):
    holder = stage.holder(**HERE)
    stage.kill(holder.pid)
    share = "FOR SHARE" if stage.url.startswith("postgres") else "LOCK IN SHARE MODE"
    with sa.create_engine(stage.url, poolclass=sa.NullPool).begin() as fence:
        fence.execute(sa.text(f"SELECT id FROM hookcron_runs WHERE id = {holder.run} {share}"))
        stage.schedule()
        stage.let_try(stage.worker(**HERE), "challenge")
        assert stage.status_of(holder) == "running"

    stage.verify()
    assert stage.status_of(holder) == "crashed"


def is_free(cron, name):
    try:
        with cron.lock(name):
            return True
    except LockBusy:
        return False


def test_cron_lock_takes_over_from_a_dead_holder(make_cron, sqlite_url, spawn):
    cron = make_cron(sqlite_url, **PATIENT)
    holder = spawn(f"""
        import scheduler, time
        with scheduler.Scheduler({sqlite_url!r}, **{PATIENT}).lock("backup"):
            print("holding")
            time.sleep(600)
    """)
    holder.wait_for_output("holding")
    assert not is_free(cron, "backup")
    holder.kill()
    holder.wait()
    assert is_free(cron, "backup")


@pytest.mark.parametrize("arguments", [["lock", "backup", "--", "sleep", "600"], ["tick"]], ids=["lock", "command"])
def test_a_supervised_tree_puts_off_the_proof_until_it_is_gone(make_cron, sqlite_url, spawn, tmp_path, arguments):
    (tmp_path / "site_app.py").write_text(
        f"import scheduler\ncron = scheduler.Scheduler({sqlite_url!r}, lock='lease', **{PATIENT})\n"
        "cron.command('backup', ['sleep', '600'])"
    )
    cron = make_cron(sqlite_url, lock="lease", **PATIENT)
    cron.schedule("backup")
    holder = spawn([sys.executable, "-m", "scheduler", "--app", "site_app:cron", *arguments])
    family = psutil.Process(holder.pid).children
    [program] = wait_until(lambda: [each for each in family(recursive=True) if each.name() == "sleep"], 60)
    supervisors = [program.parent(), program.parent().parent()]
    try:
        for supervisor in supervisors:
            supervisor.suspend()
            wait_until(lambda pid=supervisor.pid: state_of(pid) == {"T"})
        holder.kill()
        holder.wait()
        # The kernel wakes a stopped process group that has lost its parent, and then the tree is soon gone.
        assert not is_free(cron, "backup") or not program.is_running()
    finally:
        for supervisor in supervisors:
            with contextlib.suppress(psutil.NoSuchProcess):
                supervisor.resume()

    wait_until(lambda: is_free(cron, "backup"))
    assert not program.is_running()


def test_files_do_not_pile_up(unlocked):
    folder = unlocked.folder_of("here")
    unlocked.hooks = {"job": {}, "frozen": {}, "killed": {}}
    unlocked.freeze(unlocked.holder(hook="frozen", **HERE).pid)
    kept = files_in(folder)
    unlocked.kill(unlocked.holder(hook="killed", **HERE).pid)
    assert len(files_in(folder)) == 2
    for file in files_in(folder):
        os.utime(file, (time.time() - 7200,) * 2)

    unlocked.schedule_many([{"act": "nothing"}] * 20)
    assert unlocked.wait_for("ticked", pid=unlocked.worker("one tick", **HERE)).ran == 20
    wait_until(lambda: files_in(folder) == kept)
