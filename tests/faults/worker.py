"""Worker processes. Run as a program, this forks one for each line of JSON that it reads, to spare them the imports."""

import ctypes
import gc
import importlib
import json
import logging
import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import scheduler
from scheduler.errors import SchedulerError
from scheduler.web import WSGIMiddleware
from tests.faults import isolated_job, tampering
from tests.faults.jobs import Jobs
from tests.faults.journal import Journal

PR_SET_PDEATHSIG = 1
PRELOADED = [
    "filelock",
    "psycopg",
    "pymemcache",
    "pymysql",
    "redis",
    "urllib3",
    "sqlalchemy.dialects.mysql",
    "sqlalchemy.dialects.postgresql",
    "sqlalchemy.dialects.sqlite",
    "apscheduler.schedulers.background",
]
PACKAGE = Path(scheduler.__file__).parent
DOING_IO = (str(PACKAGE / "store"), str(PACKAGE / "locks"))


def work(
    directory, url, direct_url, hooks, settings, trigger, interval, die_at=None, pause_at=None, without=None, skew=0
):
    directory = Path(directory)
    journal = Journal(directory / "journal")
    logging.basicConfig(level=logging.WARNING, format="* %(asctime)s %(levelname)s %(message)s")
    tampering.watch(journal)
    if without:
        tampering.REMOVALS[without]()
    if skew:
        tampering.shift_clock(skew)

    cron = scheduler.Scheduler(url, **settings)
    jobs = Jobs(cron, journal, directory, direct_url)
    isolated_job.tell_children(journal)
    for name, policies in hooks.items():
        cron.hook(name, **policies)(isolated_job.callback if policies.get("isolate") else jobs.callback)
    cron.on("crashed")(lambda run: journal.note("heard", run=run.id))

    if die_at:
        tampering.halt_at(die_at, lambda: tampering.die(journal))
    if pause_at:
        tampering.halt_at(pause_at, lambda: (journal.note("paused"), jobs.wait_for_gate("step")))
    TRIGGERS[trigger](cron, journal, interval)


def _visit(cron, journal, interval):
    """A site with steady traffic. The profiler sees every call that the request thread makes."""

    def spy(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(DOING_IO):
            journal.note("visitor_paid", what=frame.f_code.co_qualname)

    site = WSGIMiddleware(lambda environ, start_response: [b"page"], cron, interval=interval)
    sys.setprofile(spy)
    while True:
        try:
            assert list(site({}, None)) == [b"page"]
        except Exception as error:
            journal.note("visitor_paid", what=repr(error))
        time.sleep(interval / 2)


def _tick(cron, journal, interval):
    while True:
        try:
            _tick_once(cron, journal, interval)
        except SchedulerError as error:
            journal.note("tick_failed", error=f"{type(error).__name__}: {error}")
        time.sleep(interval)


def _tick_once(cron, journal, interval):
    summary = cron.run_due()
    journal.note("ticked", ran=summary.ran, crashed=summary.crashed, busy=summary.busy, errors=summary.errors)


def _start(cron, journal, interval):
    cron.start(interval)
    while True:
        signal.pause()


TRIGGERS = {"visits": _visit, "tick": _tick, "one tick": _tick_once, "start": _start}


def _become_worker(order):
    try:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        os.setpgid(0, 0)
        log = os.open(Path(order["directory"], f"worker-{os.getpid()}.log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        tempfile.tempdir = order.pop("temporary")
        work(**order)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def main():
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    # No child is ever reaped, so no test can signal a stranger who was given its pid.
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            _become_worker(json.loads(line))
        os.setpgid(pid, pid)
        print(pid, flush=True)


if __name__ == "__main__":
    main()
