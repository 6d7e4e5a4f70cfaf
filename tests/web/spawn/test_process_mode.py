"""spawn="process", with real servers and real children."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.support.processes import free_port
from tests.support.waiting import wait_until
from tests.web.spawn.conftest import PATIENT

TICK = f'exec "{sys.executable}" -m scheduler --app shop tick'


def counted(script=TICK):
    """A command that notes its pid first."""
    return ["sh", "-c", f"echo $$ >> children; {script}"]


def children(folder):
    path = folder / "children"
    return [int(pid) for pid in path.read_text().split()] if path.exists() else []


def is_gone(pid):
    """False for a zombie too."""
    return not Path(f"/proc/{pid}").exists()


def test_one_child_is_started_for_each_piece_of_work_that_is_due_and_free(serve, make_cron, sqlite_url, folder):
    cron = make_cron(sqlite_url)
    cron.schedule("quick", delay="1h")
    cron.pause("beat")
    cron.schedule("beat")
    shop = serve("sync", sqlite_url, workers=4, spawn="process", command=counted(), scheduler=PATIENT)
    shop.start_traffic()
    shop.wait_for_visits(40)
    assert children(folder) == []

    cron.schedule("slow", ["first"])
    first = shop.wait_for("slow")["pid"]
    cron.schedule("slow", ["busy"])
    shop.wait_for_visits(140)
    assert children(folder) == [first]

    cron.schedule("quick")
    second = shop.wait_for("quick")["pid"]
    assert children(folder) == [first, second]
    shop.release()
    shop.wait_for("slow over", 2)
    wait_until(lambda: all(map(is_gone, children(folder))), message="a child was left running, or a zombie")
    assert len(children(folder)) <= 3
    assert shop.failures() == []


@pytest.mark.parametrize(
    ("kind", "arguments"), [("gevent", ["--max-requests=5"]), ("uvicorn", []), ("uwsgi", ["--enable-threads"])]
)
def test_a_child_outlives_its_worker_and_the_server(serve, make_cron, sqlite_url, kind, arguments):
    cron = make_cron(sqlite_url)
    cron.schedule("slow", ["order 42"])
    shop = serve(kind, sqlite_url, *arguments, workers=1, spawn="process", scheduler=PATIENT)
    child = shop.wait_for("slow")["pid"]
    assert os.getsid(child) == child
    if kind == "gevent":
        shop.start_traffic(visitors=1)
        wait_until(lambda: len(shop.workers()) > 1)
        shop.process.send_signal(signal.SIGHUP)
    shop.stop()
    shop.process.kill_group()
    assert isinstance(shop.visit(), ConnectionRefusedError), "the child has kept the server's port"

    shop.release()
    wait_until(lambda: cron.runs(status="succeeded"))
    assert [(run.pid, run.args) for run in cron.runs()] == [(child, ["order 42"])]


def test_a_declared_hook_runs_and_a_killed_child_is_recorded(serve, make_cron, sqlite_url):
    cron = make_cron(sqlite_url)
    cron.schedule("slow", ["doomed"])
    shop = serve("sync", sqlite_url, spawn="process", every="hourly")
    shop.start_traffic(visitors=1)
    wait_until(lambda: cron.runs("beat", status="succeeded"), 60)
    os.kill(shop.wait_for("slow")["pid"], signal.SIGKILL)

    assert [run.args for run in wait_until(lambda: cron.runs(status="crashed"))] == [["doomed"]]
    shop.process.wait_for_output("ended with status -9")


@pytest.mark.parametrize(
    ("script", "scheduler", "told"),
    [
        (f"echo 'raise ImportError(\"no settings\")' > broken.py; {TICK.replace('shop', 'broken')}", {}, "no settings"),
        (TICK, {"lock": "redis://127.0.0.1:{port}"}, "ended with status 3"),
        ("exit 0", {}, "keep leaving ['quick'] due"),
    ],
    ids=["import fails", "lock service down", "hook unknown to the child"],
)
def test_children_that_get_nowhere_are_reported_and_come_ever_more_rarely(
    serve, make_cron, sqlite_url, folder, script, scheduler, told
):
    cron = make_cron(sqlite_url)
    event = cron.schedule("quick")
    settings = {name: value.format(port=free_port()) for name, value in scheduler.items()}
    began = time.monotonic()
    shop = serve("sync", sqlite_url, workers=3, spawn="process", command=counted(script), scheduler=settings)
    shop.start_traffic()
    shop.process.wait_for_output(told, 60)
    shop.wait_for_visits(30)

    # The pauses are of 2, 4, 8... seconds.
    assert 2 ** len(children(folder)) - 2 <= time.monotonic() - began
    assert cron.events() == [event]
    assert shop.failures() == []


def test_no_child_joins_one_that_is_still_starting_though_workers_come_and_go(serve, make_cron, sqlite_url, folder):
    cron = make_cron(sqlite_url)
    cron.schedule("quick")
    stalled = counted(f"until [ -e release ]; do sleep 0.1; done; {TICK}")
    shop = serve("sync", sqlite_url, "--max-requests=25", spawn="process", command=stalled)
    shop.start_traffic()
    wait_until(lambda: children(folder))
    cron.schedule("slow", ["more work"])
    wait_until(lambda: len(shop.workers()) > 3, 60)
    assert len(children(folder)) == 1

    shop.release()
    assert shop.wait_for("quick")["pid"] == children(folder)[0]


def test_a_process_that_a_job_leaves_behind_holds_up_no_later_child(serve, make_cron, sqlite_url, folder):
    cron = make_cron(sqlite_url)
    cron.schedule("quick")
    lingering = f"(while [ ! -e release ] && [ -e children ]; do sleep 0.2; done) & {TICK}"
    shop = serve("sync", sqlite_url, workers=1, spawn="process", command=counted(lingering), scheduler=PATIENT)
    shop.start_traffic(visitors=1)
    first = shop.wait_for("quick")["pid"]
    wait_until(lambda: is_gone(first))
    cron.schedule("quick")
    wait_until(lambda: len(children(folder)) == 2, 30)
    shop.release()
