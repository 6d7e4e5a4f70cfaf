"""`rolled_back.py HOOKS` runs what is due of these hooks, given as JSON with their policies, and prints each call."""

import json
import sys

from scheduler import Scheduler, current_run

cron, calls = Scheduler(), []


def callback(*args):
    calls.append([current_run().hook, list(args), current_run().last_checkpoint])
    assert "fails" not in args


for name, policies in json.loads(sys.argv[1]).items():
    cron.hook(name, **policies)(callback)
for _ in range(2):
    assert not cron.run_due().errors
cron.events(), cron.runs(limit=None)
print(json.dumps({"calls": sorted(calls), "findings": sorted([f.kind, f.hook] for f in cron.health().findings)}))
