"""From kill -9 to the next run of that hook, with the default lease, heartbeat and grace."""

import contextlib
import tempfile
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
    """The rounds only wait, so they go side by side, each on a database of its own."""
    heading("Store", "kill -9 to the next run, s")
    with contextlib.ExitStack() as stack:
        spawn = stack.enter_context(Spawner(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        taken = {store: [] for store in stores}
        for store in stores:
            new = stack.enter_context(databases(store))
            for _ in range(rounds):
                cron = Scheduler(url := new())
                stack.callback(cron.close)
                cron.schedule_many("job", [{}, {}])
                holder = spawn(_HOLDER.format(url=url))
                holder.wait_for_output("running")
                holder.kill()
                killed = time.monotonic()
                cron.hook("job")(lambda to=taken[store], killed=killed: to.append(time.monotonic() - killed))
                cron.start()
        wait_until(lambda: all(len(values) == rounds for values in taken.values()), 60)
    for store, values in taken.items():
        row(store, spread(values))
