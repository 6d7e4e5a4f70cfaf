"""From kill -9 to the next run of that hook, with the default lease, heartbeat and grace."""

import contextlib
import tempfile
import threading
import time
from pathlib import Path

from scheduler import Scheduler
from tests.benchmarks.measuring import databases, heading, row, spread
from tests.support.processes import Spawner
from tests.support.waiting import wait_until

_HOLDER = """
import time
from scheduler import Scheduler
cron = Scheduler({url!r})
cron.hook("job")(lambda: print("running", flush=True) or time.sleep(600))
cron.run_due()
"""


def recovery(stores, rounds):
    """The holder is on the worker's host, so its death can be proved."""
    _measure(stores, rounds, same_host=True)


def takeover(stores, rounds):
    """The holder has a temporary folder of its own, as on another host, so the takeover has two steps."""
    _measure(stores, rounds, same_host=False)


def _measure(stores, rounds, *, same_host):
    """The rounds only wait, so they go side by side, each on a database of its own."""
    heading("Store", "kill -9 to the next run, s")
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        spawn = stack.enter_context(Spawner(Path(folder)))
        pairs, killed, started = {}, {}, {}
        for store in stores:
            new = stack.enter_context(databases(store))
            for number in range(rounds):
                cron = Scheduler(url := new())
                stack.callback(cron.close)
                cron.schedule_many("job", [{}, {}])
                pairs[store, number] = cron, spawn(_HOLDER.format(url=url), env={} if same_host else {"TMPDIR": folder})
        for _, holder in pairs.values():
            holder.wait_for_output("running")

        def kill(key):
            killed[key] = time.monotonic()
            pairs[key][1].kill()

        for key, (cron, _) in pairs.items():
            cron.hook("job")(lambda key=key: started.setdefault(key, time.monotonic()))
            cron.start()
            # The kills are spread over the second between two passes. The first comes just after a pass.
            threading.Timer(1.05 + key[1] / rounds, kill, [key]).start()
        wait_until(lambda: len(started) == len(pairs), 60)
    for store in stores:
        row(store, spread([started[store, number] - killed[store, number] for number in range(rounds)]))
