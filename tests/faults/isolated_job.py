"""The callback of a hook with `isolate=True`. It may be killed at any moment, so it keeps saying that it lives."""

import os
import time

from scheduler import current_run
from scheduler.execution.current_run import state_of
from tests.faults.journal import Journal


def tell_children(journal):
    os.environ |= {"HOOKCRON_TEST_JOURNAL": str(journal.path), "HOOKCRON_TEST_WORKER": str(os.getpid())}


def callback(number, seconds=0):
    run, journal = current_run(), Journal(os.environ["HOOKCRON_TEST_JOURNAL"])
    journal.note_start(run, number, token=state_of(run).start.token, pid=int(os.environ["HOOKCRON_TEST_WORKER"]))
    until = time.monotonic() + seconds
    try:
        while time.monotonic() < until:
            journal.note("alive", run=run.id)
            time.sleep(0.02)
    finally:
        journal.note("end", run=run.id, cancelled=run.cancelled)
