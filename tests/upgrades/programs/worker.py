"""`worker.py LABEL SETTINGS [--hold] [--feed | --top-up]` works on HOOKCRON_URL until `stop-LABEL` appears.

Each start and end of a job is a line in the file `journal`. With --hold it has one run that lasts until the end, and
with --feed it keeps scheduling jobs. With --top-up it schedules one only when none waits: a worker keeps its turn
while it has work, and on a slow machine a steady feed outruns it. It logs only warnings, such as a lost lease.
"""

import itertools
import json
import logging
import os
import sys
import time
from pathlib import Path

from scheduler import Scheduler, current_run

label, settings, *flags = sys.argv[1:]
logging.basicConfig(level=logging.WARNING)
cron = Scheduler(**json.loads(settings))
journal, stop = os.open("journal", os.O_WRONLY | os.O_APPEND | os.O_CREAT), Path(f"stop-{label}")


def note(what, job=None):
    os.write(journal, json.dumps([what, job, label, time.monotonic()]).encode() + b"\n")


def job(name):
    note("start", name)
    time.sleep(0.002)
    note("end", name)


def hold():
    note("holding")
    while not stop.exists():
        if current_run().cancelled:
            note("in doubt")
        time.sleep(0.05)
    current_run().fence()


cron.hook("job")(job)
cron.hook("shares", lock_name="job")(job)
cron.hook("hold")(hold)
if "--hold" in flags:
    cron.schedule("hold")
cron.start(0.05)
for number in itertools.count():
    if stop.exists():
        break
    if "--feed" in flags or ("--top-up" in flags and not cron.events(limit=1)):
        name = f"{label}-{number}"
        cron.schedule(["job", "shares"][number % 2], [name], key=name if number % 3 else None)
        note("scheduled", name)
    time.sleep(0.05)
assert cron.stop(60)
