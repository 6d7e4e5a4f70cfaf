"""Runs under release 2: `old_worker.py ORDER` works until SIGTERM, or stores the events of a file."""

import json
import logging
import signal
import sys
from pathlib import Path

import scheduler
from tests.faults.journal import Journal

order = json.loads(sys.argv[1])
assert hasattr(scheduler, "Snooze") and not hasattr(scheduler, "GiveUp"), "this is not release 2"
logging.basicConfig(level=logging.WARNING, format="* %(asctime)s %(levelname)s %(message)s")
cron, journal = scheduler.Scheduler(order["url"], **order["settings"]), Journal(order["journal"])


def callback(number):
    run = scheduler.current_run()
    journal.note_start(run, number, token=None)
    journal.note("end", run=run.id, cancelled=run.cancelled)


if "events" in order:
    cron.schedule_many(order["hook"], json.loads(Path(order["events"]).read_text()))
else:
    for name, policies in order["hooks"].items():
        cron.hook(name, **policies)(callback)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    cron.start(0.5)
    journal.note("ready")
    signal.sigwait([signal.SIGTERM])
    assert cron.stop(60)
