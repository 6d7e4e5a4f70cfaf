"""`show_store.py NUMBER` prints what that release can tell about the events and runs in the store at HOOKCRON_URL."""

import json
import sys

from scheduler import Scheduler

EVENT = ["id", "hook", "args", "kwargs", "due_at", "key", "attempt", "recurrence"]
RUN = [*EVENT[:-1], "status", "started_at", "finished_at", "missed", "host", "pid", "error"]
if sys.argv[1] != "1":
    EVENT += ["priority", "lock_name"]
    RUN += ["priority", "lock_name", "event_id", "result", "progress", "output", "exit_code"]

cron = Scheduler()
events = [{name: getattr(event, name) for name in EVENT} for event in cron.events()]
runs = [{name: getattr(run, name) for name in RUN} for run in cron.runs(limit=None)]
print(json.dumps({"events": events, "runs": runs}, default=str))
