import os
import signal
import subprocess
import sys

import psutil
import pytest

from scheduler.app import services_of
from scheduler.errors import LockBusy
from tests.cli.commands import hookcron, listed, write_app
from tests.cli.terminal import Terminal
from tests.support.waiting import wait_until

# Neither process heeds SIGTERM, and one is a daemon: an orphan in a session of its own.
FAMILY = "trap '' TERM; (setsid sleep 100 & echo $!); echo $$ $PPID ready; exec sleep 100"
# The checkout has a jobs package of its own.
WITHOUT_CHECKOUT = """
import os, sys
from scheduler.cli import main
sys.path[:] = [entry for entry in sys.path if not os.path.exists(f"{entry}/jobs/__init__.py")]
main()
"""


@pytest.fixture
def cron(make_cron, sqlite_url, tmp_path):
    write_app(tmp_path, sqlite_url)
    return make_cron(sqlite_url)


def locked(script, *options, name="backup"):
    return ["hookcron", "lock", name, *options, "--", "sh", "-c", script]


def family_of(wrapper):
    """The daemon, the command and the inner supervisor."""
    return [psutil.Process(int(pid)) for pid in wrapper.wait_for_output("ready").split()[:3]]


def state(process):
    try:
        return process.status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_ZOMBIE


def wait_for_state(processes, wanted):
    wait_until(lambda: all(state(each) == wanted for each in processes), message=lambda: list(map(state, processes)))


def test_it_holds_the_guard_and_passes_on_input_and_status(cron, spawn):
    wrapper = spawn(locked("echo ready; read status; exit $status", name="list"), stdin=subprocess.PIPE)
    wrapper.wait_for_output("ready")
    (held,) = listed(cron, "lock", "list")
    assert (held["name"], held["state"]) == ("list", "held")
    assert f"pid {wrapper.pid}" in held["holder"] and held["since"] <= held["last_heartbeat"]
    assert f"pid {wrapper.pid}" in hookcron(cron, "lock", "list", "--wait=0.1s", "--", "true", status=75).stderr
    wrapper.communicate(b"7\n", timeout=30)
    assert wrapper.returncode == 7
    assert listed(cron, "lock", "list") == []


def test_it_waits_its_turn(cron, spawn):
    with cron.lock("backup") as guarded:
        wrapper = spawn(locked("echo ran", "--wait"))
        wait_until(lambda: guarded._slots[0].wanted)
        assert wrapper.output() == ""
    assert (wrapper.wait(30), wrapper.output()) == (0, "ran\n")


def test_a_command_is_needed_and_must_exist(cron, spawn):
    assert "two dashes" in hookcron(cron, "lock", "backup", "true", status=2).stderr
    assert "two dashes" in hookcron(cron, "lock", "backup", "--", status=2).stderr
    wrapper = spawn(["hookcron", "lock", "backup", "--", "./missing", "--help"])
    assert wrapper.wait(30) == 127
    assert "cannot run './missing'" in wrapper.output()


def test_signals_reach_the_command_and_its_children_end_with_it(cron, spawn):
    wrapper = spawn(locked("trap 'echo usr1' USR1; sleep 100 & echo $! ready; wait; wait"))
    child = psutil.Process(int(wrapper.wait_for_output("ready").split()[0]))
    wrapper.send_signal(signal.SIGUSR1)
    wrapper.wait_for_output("usr1")
    wrapper.terminate()
    assert wrapper.wait(30) == 128 + signal.SIGTERM
    assert not child.is_running()


def test_what_outlives_the_command_keeps_the_guard(cron, spawn, tmp_path):
    wrapper = spawn(locked("(until [ -e done ]; do sleep 0.05; done; echo finished) & echo $$ ready; exit 3"))
    command = int(wrapper.wait_for_output("ready").split()[0])
    wait_until(lambda: not psutil.pid_exists(command))
    with pytest.raises(LockBusy), cron.lock("backup", wait=0.3):
        pass
    (tmp_path / "done").touch()
    assert wrapper.wait(30) == 3
    assert "finished" in wrapper.output()


@pytest.mark.parametrize("victim", ["wrapper", "group", "inner", "outer"])
def test_nothing_runs_on_after_a_kill(cron, spawn, victim):
    wrapper = spawn(locked(FAMILY))
    family = family_of(wrapper)
    pids = {"wrapper": wrapper.pid, "group": -wrapper.pid, "inner": family[2].pid, "outer": family[2].ppid()}
    os.kill(pids[victim], signal.SIGKILL)
    wait_for_state(family, psutil.STATUS_ZOMBIE)


def test_the_command_freezes_with_the_wrapper_and_ends_if_the_guard_is_lost(make_cron, sqlite_url, spawn, tmp_path):
    timings = {"lock": "lease", "lease": 4}
    write_app(tmp_path, sqlite_url, **timings)
    cron, wrapper = make_cron(sqlite_url, **timings), spawn(locked(FAMILY))
    family = family_of(wrapper)[:2]
    store = services_of(cron).store

    def freeze():
        store.write(lambda session: wrapper.send_signal(signal.SIGSTOP))  # not while it holds the file
        wait_for_state(family, psutil.STATUS_STOPPED)

    freeze()
    wrapper.send_signal(signal.SIGCONT)
    wait_for_state(family, psutil.STATUS_SLEEPING)
    freeze()
    with cron.lock("backup", wait=30):
        wrapper.send_signal(signal.SIGCONT)
        assert wrapper.wait(30) == 3
        assert {state(each) for each in family} == {psutil.STATUS_ZOMBIE}
    assert "was lost" in wrapper.stderr_text()


def test_on_a_terminal_it_reads_and_gets_ctrl_c_once(cron, spawn):
    program = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGUSR1])
print("hello", input("name?"), flush=True)
signal.sigwait([signal.SIGINT])
print("interrupted", flush=True)
signal.sigwait([signal.SIGUSR1])
print("pending:", len(signal.sigpending()))
"""
    with Terminal(spawn, ["hookcron", "lock", "backup", "--", sys.executable, "-c", program]) as terminal:
        terminal.wait_for("name?")
        terminal.type("Ada\n")
        terminal.wait_for("hello Ada")
        terminal.type("\x03")
        terminal.wait_for("interrupted")
        terminal.process.send_signal(signal.SIGUSR1)  # It comes after any second SIGINT.
        terminal.wait_for("pending: 0")
        assert terminal.process.wait(30) == 0


def test_the_url_is_enough_only_where_there_is_no_app(make_cron, sqlite_url, spawn, tmp_path):
    def attempt(*options, **env):
        argv = [sys.executable, "-c", WITHOUT_CHECKOUT, *options, "lock", "backup", "--", "true"]
        return spawn(argv, env={"HOOKCRON_URL": sqlite_url, **env}).wait(30)

    (tmp_path / "jobs").mkdir()  # Such as a folder of shell scripts.
    with make_cron(sqlite_url).lock("backup"):
        assert attempt() == 75
    assert attempt("--app=jobs") == 2
    assert attempt(HOOKCRON_URL=None) == 2
    (tmp_path / "jobs.py").write_text("import missing_library")
    assert attempt() == 2


def test_once_per_runs_it_on_one_host_and_quiet_silences_the_others(cron, spawn):
    hosts = [spawn(locked("echo ran", "--once-per=1h", "--quiet")) for _ in range(3)]
    assert sorted((host.wait(30), host.output()) for host in hosts) == [(0, "ran\n"), (75, ""), (75, "")]
    late = hookcron(cron, "lock", "backup", "--once-per=1h", "--", "true", status=75)
    assert "already run in this period of 1 hour" in late.stderr


def test_a_timeout_ends_the_whole_family(cron, spawn):
    wrapper = spawn(locked(FAMILY, "--timeout=1s", "--quiet"))
    assert wrapper.wait(30) == 124
    assert not any(psutil.pid_exists(int(pid)) for pid in wrapper.stdout_text().split()[:3])
    assert "passed its timeout" in wrapper.stderr_text()
