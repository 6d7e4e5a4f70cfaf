"""`busy_site.py LABEL SETTINGS [--feed]` is `worker.py` for a site that follows release 2's manual.

A job's name ends with what its first run does. Its last is in the journal as `done` or, by its alert, as `given up`.
"""

import itertools
import json
import logging
import os
import sys
import time
from pathlib import Path

from scheduler import Scheduler, Snooze, current_run

label, settings, *flags = sys.argv[1:]
logging.getLogger("hookcron").addHandler(logging.NullHandler())
cron = Scheduler(**json.loads(settings))
journal = os.open("journal", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def note(what, job=None):
    os.write(journal, json.dumps([what, job, label, time.monotonic()]).encode() + b"\n")


@cron.hook(concurrency=3, retries=1, backoff=[0.4], keep_result=True, on_failure="alert")
def sync(name, customer):
    run = current_run()
    note("start", customer)
    time.sleep(0.002)
    note("end", customer)
    if name.endswith("is doomed"):
        raise OSError
    if not name.endswith("works") and run.last_checkpoint != name:
        run.checkpoint(name)
        raise Snooze(0.4) if name.endswith("snoozes") else OSError
    note("done", name)
    return name


@cron.hook
def alert(run_id):
    note("given up", next(run.args[0] for run in cron.runs(status="failed", limit=None) if run.id == run_id))


@cron.hook(every=0.3, retries=1, backoff=[0.1])
def digest():
    if current_run().attempt == 1:
        raise OSError
    note("digest")


cron.start(0.05)
for number, fate in enumerate(itertools.cycle(["works", "fails", "snoozes", "works", "is doomed"])):
    if Path(f"stop-{label}").exists():
        break
    if "--feed" in flags and len(cron.events(limit=10)) < 10:  # On a slow machine, one worker would never let go.
        name, customer = f"{label}-{number} {fate}", f"customer:{number % 4}"
        cron.schedule(sync, [name, customer], key=name, lock_name=customer, priority=number % 3)
        note("scheduled", name)
    time.sleep(0.05)
assert cron.stop(60)
