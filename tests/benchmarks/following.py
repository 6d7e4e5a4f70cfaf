"""What it costs a callback to report its progress."""

from scheduler import Scheduler, current_run
from tests.benchmarks.measuring import databases, heading, row, seconds, spread

CALLS = 1_000_000


def _count():
    for done in range(1, CALLS + 1):
        current_run().progress(done, CALLS)


def progress(stores, rounds):
    heading("Store", "A run with a million progress calls (s)")
    for store in stores:
        with databases(store) as new_database:
            cron, times = Scheduler(new_database()), []
            cron.hook("count")(_count)
            for _ in range(rounds):
                event = cron.schedule("count")
                times.append(seconds(cron.run_due))
                assert cron.outcome(event).progress.done == CALLS
            cron.close()
        row(store, spread(times))
