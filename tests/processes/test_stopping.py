"""Promise 7: when a command or an isolated run is recorded as ended, no process that it started is alive."""

import fcntl
import math
import os
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from scheduler.app import services_of
from scheduler.execution.process import supervisor
from scheduler.execution.process.tree import ProcessTree
from tests.cli.commands import write_app
from tests.processes.families import FAMILY, KINDS, alive, ended_run, family
from tests.support.waiting import wait_until


@pytest.fixture
def start(cron, sqlite_url, spawn, tmp_path):
    """Returns a worker, and the processes of the run that it has started."""

    def start(kind="command", source="", settings=None, **policies):
        write_app(tmp_path, sqlite_url, f"POLICIES = {policies!r}\n{KINDS[kind]}\n{source}", **settings or {})
        cron.schedule("job")
        return spawn(["hookcron", "work", "--interval=0.1s"]), family(tmp_path)

    return start


def test_a_timeout_kills_the_tree_and_the_worker_lives_on(cron, start):
    _, pids = start(source="cron.command('next', 'true')", timeout=4, retries=1, backoff="1h")
    run = ended_run(cron)
    assert (run.status, alive(pids)) == ("timed_out", [])
    assert "passed its timeout" in run.error
    assert cron.events("job")[0].attempt == 2
    cron.schedule("next")
    assert ended_run(cron, "next").status == "succeeded"


@pytest.mark.parametrize("kind", KINDS)
def test_a_cancel_kills_the_tree_and_is_not_retried(cron, start, kind):
    _, pids = start(kind, retries=1)
    cron.cancel_run(cron.runs()[0].id)
    assert (ended_run(cron).status, alive(pids), cron.events()) == ("cancelled", [], [])


def test_sigterm_comes_first_and_leaves_time_to_clean_up(make_cron, sqlite_url):
    cron = make_cron(sqlite_url, grace=30)
    # Many, since a shell whose child were told first would end with no trap.
    cron.command("job", "(trap 'sleep 0.2; echo cleaned; exit' TERM; sleep 100 & wait) & " * 20 + "wait", timeout=4)
    cron.schedule("job")
    assert cron.run_due().timed_out == 1
    assert (cron.runs()[0].output, cron.runs()[0].exit_code) == ("cleaned\n" * 20, 143)


def test_after_a_normal_end_the_rest_of_the_tree_is_waited_for(cron):
    cron.command("job", "(setsid sh -c 'sleep 0.3; touch done' > /dev/null 2>&1 &)")
    cron.schedule("job")
    assert cron.run_due().succeeded == 1
    assert os.path.exists("done")


@pytest.mark.parametrize("kind", KINDS)
def test_the_tree_dies_with_the_worker(start, kind):
    worker, pids = start(kind, settings={"lease": 600})
    worker.kill_group()
    wait_until(lambda: not alive(pids))


def test_the_tree_dies_with_the_worker_even_if_a_fork_of_that_lives_on(cron, start, tmp_path):
    fork = "import os, time\ncron.hook('fork')(lambda: os.fork() or time.sleep(100))"
    worker, pids = start(source=fork, settings={"lease": 600})
    cron.schedule("fork")
    ended_run(cron, "fork")
    worker.kill()
    wait_until(lambda: not alive(pids))


def test_the_tree_of_a_frozen_worker_is_gone_before_a_successor_starts(make_cron, sqlite_url, start):
    settings = {"lock": "lease", "lease": 4, "grace": 2}
    worker, pids = start(settings=settings, retries=1, backoff=0)
    successor, seen = make_cron(sqlite_url, **settings), []
    successor.hook("job")(lambda: seen.append(alive(pids)))
    services_of(successor).store.write(
        lambda session: worker.send_signal(signal.SIGSTOP)
    )  # not while it holds the file
    wait_until(lambda: successor.run_due() and seen)
    assert seen == [[]]


def test_a_lost_guard_leaves_less_time_to_clean_up_than_a_stop(tmp_path):
    def start(tree, folder, grace):
        folder.mkdir()
        tree.start(["sh", "-c", FAMILY], cwd=str(folder), grace=grace, guarded_until=math.inf)
        return family(folder)

    with ProcessTree() as stopped, ProcessTree() as lost:
        spared, killed = start(stopped, tmp_path / "stopped", 10), start(lost, tmp_path / "lost", 11)
        stopped.stop()
        lost.stop_for_lost_guard()
        assert wait_until(lambda: lost.wait(0.1)).reason == "guard_lost"
        assert (alive(killed), alive(spared)) == ([], spared)


def test_the_tree_is_killed_when_the_guard_is_in_doubt(cron, sqlite_url, start):
    _, pids = start(settings={"lock": "lease", "lease": 4})
    with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"), timeout=30)) as blocker:
        blocker.execute("BEGIN IMMEDIATE")  # No heartbeat gets through.
        wait_until(lambda: not alive(pids))
    run = ended_run(cron)
    assert run.status == "failed"
    assert "guard was lost or in doubt" in run.error


@pytest.mark.parametrize("generation", [0, 1])
def test_the_tree_dies_with_either_half_of_its_supervisor(cron, start, generation):
    _, pids = start()
    psutil.Process(pids[1]).parents()[generation].kill()
    run = ended_run(cron)
    assert (run.status, alive(pids)) == ("failed", [])
    assert "supervisor was killed" in run.error


def test_the_supervisor_keeps_a_descriptor_until_the_tree_is_gone_and_lends_it_to_nobody(tmp_path):
    def is_free():
        with (tmp_path / "token").open() as file:
            try:
                return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB) is None
            except BlockingIOError:
                return False

    with ProcessTree() as tree:
        with (tmp_path / "token").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            argv = ["sh", "-c", "echo $$ > new; mv new pids; exec sleep 100"]
            tree.start(argv, cwd=str(tmp_path), grace=1, guarded_until=math.inf, keep_open=[file.fileno()])
        pids = family(tmp_path)
        assert not is_free()
        assert str(tmp_path / "token") not in [each.path for each in psutil.Process(pids[0]).open_files()]
    assert (alive(pids), is_free()) == ([], True)


POLLING = """
import os, pathlib, time
from scheduler import current_run

@cron.hook("job", isolate=True, retries=1, backoff="1h")
def job():
    current_run().cancelled
    pathlib.Path("new").write_text(str(os.getpid()))
    os.rename("new", "pids")
    while not current_run().cancelled:
        time.sleep(0.01)
"""


@pytest.mark.parametrize("whole_service", [False, True])
def test_a_callback_that_returns_at_a_sigterm_from_outside_is_retried(cron, sqlite_url, spawn, tmp_path, whole_service):
    write_app(tmp_path, sqlite_url, POLLING)
    cron.schedule("job")
    worker = psutil.Process(spawn(["hookcron", "work", "--interval=0.1s"]).pid)
    child = psutil.Process(family(tmp_path)[0])
    for process in [worker, *worker.children(recursive=True)] if whole_service else [child]:
        process.terminate()
    run = ended_run(cron)
    assert run.status == "failed"
    assert "SIGTERM that hookcron did not send" in run.error
    assert cron.events("job")[0].attempt == 2


@pytest.mark.parametrize("attached", [False, True])
def test_a_pipeline_is_ended_where_orphans_cannot_be_adopted(tmp_path, monkeypatch, attached):
    source = Path(supervisor.__file__).read_text()
    (tmp_path / "supervisor.py").write_text(source.replace('sys.platform == "linux"', "False"))
    monkeypatch.setattr(supervisor, "__file__", str(tmp_path / "supervisor.py"))
    stubborn = "sh -c 'trap \"\" TERM; echo $$ >> new; exec sleep 100'"
    # On a terminal there is no session by which to know a process that was an orphan from its birth.
    orphan = "" if attached else f"({stubborn} &); until [ -s new ]; do sleep 0.01; done; "
    with ProcessTree() as tree:
        argv = ["sh", "-c", f"{orphan}{stubborn} | cat"]
        (tmp_path / "new").touch()
        tree.start(argv, cwd=str(tmp_path), grace=0.2, guarded_until=math.inf, attached=attached)
        wait_until(lambda: len((tmp_path / "new").read_text().split()) == 2 - attached)
        tree.stop()
        wait_until(lambda: tree.wait(0.1))
    assert alive(map(int, (tmp_path / "new").read_text().split())) == []
