"""tick and work, as real processes."""

import signal
import textwrap

import pytest

from tests.support.processes import free_port
from tests.support.waiting import wait_until

APP = """
import os, signal, threading, time
from scheduler import Scheduler
cron = Scheduler(lease=60, heartbeat=0.2, grace=0.5)

@cron.hook("later")
@cron.hook()
def until(path):
    while not os.path.exists(path):
        time.sleep(0.02)

@cron.hook()
def take_sigterm():
    time.sleep(0.5)  # By now the main thread waits for the pass.
    signal.pthread_kill(threading.get_ident(), signal.SIGTERM)
    until("go")

@cron.hook()
def fail():
    raise ValueError("no luck")

@cron.hook(timeout=0.2, retries=1)
def hang():
    thread = threading.Thread(target=threading.Event().wait, daemon=False)
    thread.start()
    thread.join()

@cron.hook(timeout=0.2)
def linger():
    while not os.path.exists("return"):
        time.sleep(0.02)
"""


@pytest.fixture
def cron(make_cron, tmp_path):
    (tmp_path / "jobs.py").write_text(APP)
    return make_cron(f"sqlite:///{tmp_path}/hookcron.db")


def finished(process):
    return process.wait(60), process.output()


def test_tick_is_silent_and_exits_0_also_when_a_hook_is_busy(cron, spawn):
    cron.schedule("until", ["."])
    with cron.lock("until"):
        assert finished(spawn(["hookcron", "tick"])) == (0, "")
        assert "'until' is busy, held by" in finished(spawn(["hookcron", "tick", "-v"]))[1]
    assert finished(spawn(["python", "-m", "scheduler", "tick"])) == (0, "")
    assert [run.status for run in cron.runs()] == ["succeeded"]


def test_tick_tells_a_failed_job_from_an_unreachable_store(cron, spawn):
    cron.schedule("fail")
    status, output = finished(spawn(["hookcron", "tick"]))
    assert (status, "ValueError: no luck" in output) == (1, True)
    url = f"mysql://app:secret@127.0.0.1:{free_port()}/site"
    status, output = finished(spawn(["hookcron", "tick"], env={"HOOKCRON_URL": url}))
    assert (status, output.count("\n"), "secret" in output) == (3, 1, False)


@pytest.mark.parametrize(
    ("app", "source", "message"),
    [
        ("absent", "", "name yours with --app"),
        ("site_jobs", "import absent", "site_jobs.py, line 1"),
        ("site_jobs", "def (", "SyntaxError"),
        ("/srv/site/site_jobs.py", "", "outside the working directory"),
        ("site_jobs.py", "import scheduler; app = scheduler.Scheduler()", "try --app site_jobs:app"),
        ("site_jobs", "import scheduler; scheduler.Scheduler('sqlite://')", "in-memory"),
    ],
)
def test_an_app_that_does_not_import_gets_one_line(spawn, tmp_path, app, source, message):
    (tmp_path / "site_jobs.py").write_text(textwrap.dedent(source))
    status, output = finished(spawn(["hookcron", "tick"], env={"HOOKCRON_APP": app}))
    assert (status, output.count("\n"), message in output) == (2, 1, True)


@pytest.mark.parametrize("command", [["tick"], ["work", "--interval", "0.1s"]])
def test_sigterm_stops_the_claiming_and_lets_the_run_finish(cron, spawn, tmp_path, command):
    cron.schedule_many("until", [{"args": ["go"]}] * 2)
    process = spawn(["hookcron", *command])
    wait_until(cron.runs)
    process.send_signal(signal.SIGTERM)
    process.wait_for_output("stopping")
    (tmp_path / "go").touch()
    assert process.wait(60) == 0
    assert ([run.status for run in cron.runs()], len(cron.events())) == (["succeeded"], 1)


def test_tick_hears_a_sigterm_that_the_system_gives_to_a_runs_thread(cron, spawn):
    cron.schedule("take_sigterm")
    spawn(["hookcron", "tick"]).wait_for_output("stopping")


@pytest.mark.parametrize("command", ["tick", "work"])
def test_a_stuck_run_ends_its_process_after_the_healthy_ones_and_is_then_retried(cron, spawn, tmp_path, command):
    cron.schedule_many("until", [{"args": ["go"]}] * 2)
    cron.schedule("hang")
    process = spawn(["hookcron", command])
    process.wait_for_output("stopping")
    wait_until(lambda: cron.runs("until") and cron.runs("hang", status="timed_out"))
    (tmp_path / "go").touch()
    assert process.wait(60) == 4
    assert [run.status for run in cron.runs("until")] == ["succeeded"]
    assert cron.events("hang") == []
    (retry,) = wait_until(lambda: cron.run_due() and cron.events("hang"))
    assert (retry.attempt, cron.runs("hang")[0].status) == (2, "timed_out")


def test_other_hooks_go_on_beside_a_stuck_run_until_the_runs_then_alive_have_ended(cron, spawn, tmp_path):
    cron.schedule("until", ["first"])
    cron.schedule("hang")
    process = spawn(["hookcron", "work", "--interval", "0.1s"])
    process.wait_for_output("stopping")
    cron.schedule_many("later", [{"args": ["second"]}, {"args": ["."]}])
    wait_until(lambda: cron.runs("later"))
    (tmp_path / "first").touch()
    wait_until(lambda: cron.runs("until", status="succeeded"))
    (tmp_path / "second").touch()
    assert process.wait(60) == 4
    assert ([run.status for run in cron.runs("later")], len(cron.events("later"))) == (["succeeded"], 1)


def test_work_does_not_stand_idle_for_a_long_run_that_began_after_another_got_stuck(cron, spawn, tmp_path):
    cron.schedule("until", ["first"])
    cron.schedule("hang")
    process = spawn(["hookcron", "work"])
    process.wait_for_output("stopping")
    cron.schedule("later", ["long"])
    wait_until(lambda: cron.runs("later"))
    (tmp_path / "first").touch()
    wait_until(lambda: cron.runs("until", status="succeeded"))
    cron.schedule("until", ["."])
    wait_until(lambda: len(cron.runs("until", status="succeeded")) == 2)
    (tmp_path / "long").touch()
    assert process.wait(60) == 4
    assert [run.status for run in cron.runs("later")] == ["succeeded"]


def test_work_that_stopped_for_a_stuck_run_exits_4_even_if_that_run_then_ends(cron, spawn, tmp_path):
    cron.schedule("until", ["go"])
    cron.schedule("linger")
    process = spawn(["hookcron", "work"])
    process.wait_for_output("stopping")
    (tmp_path / "return").touch()
    wait_until(lambda: any(run.finished_at for run in cron.runs("linger")))
    (tmp_path / "go").touch()
    assert process.wait(60) == 4


def test_slips_in_the_command_name_the_right_one(spawn, tmp_path):
    (tmp_path / "manage.py").touch()
    for command, fix in [("evnt", "'event'"), ("test", "'check'"), ("tick", "manage.py hookcron")]:
        status, output = finished(spawn(["hookcron", "--app=absent", command]))
        assert (status, fix in output) == (2, True)
