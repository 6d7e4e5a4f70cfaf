"""How promptly `hookcron work` starts what comes due, and what it costs to wait."""

import contextlib
import random
import tempfile
import time
from pathlib import Path

import psutil

from scheduler import Scheduler
from tests.benchmarks.measuring import databases, heading, row, spread
from tests.support.processes import Spawner
from tests.support.waiting import wait_until

_JOBS = """
import time
from scheduler import Scheduler
cron = Scheduler(threads={threads})
cron.hook("job")(lambda: print("started", time.time()))
cron.hook("beat")(lambda: None)
cron.hook("backlog", concurrency={threads})(lambda: time.sleep(0.001))
"""


@contextlib.contextmanager
def working(store, threads=4, prepare=lambda cron: None):
    """Yields a scheduler, and a `work` process on its store that has run its first event."""
    with databases(store) as new, tempfile.TemporaryDirectory() as folder, Spawner(Path(folder)) as spawn:
        Path(folder, "jobs.py").write_text(_JOBS.format(threads=threads))
        cron = Scheduler(url := new())
        prepare(cron)
        cron.schedule("job")
        worker = spawn(["python", "-m", "scheduler", "work", "--quiet"], env={"HOOKCRON_URL": url})
        worker.wait_for_output("started")
        yield cron, worker
        cron.close()


def wake(stores, rounds):
    heading("Store", "schedule() to the start in work, ms")
    pauses = random.Random(1)
    for store in stores:
        with working(store) as (cron, worker):
            asked = []
            for _ in range(10 * rounds):
                time.sleep(pauses.uniform(0.05, 0.15))
                asked.append(time.time())
                cron.schedule("job")
                wait_until(lambda asked=asked, worker=worker: worker.stdout_text().count("\n") > len(asked))
            started = [float(line.split()[1]) for line in worker.stdout_text().splitlines()[1:]]
        row(store, spread([start - ask for start, ask in zip(started, asked, strict=True)], 1000))


def turns(stores, rounds):
    heading("Store", "Lateness of a hook due every second, beside 100,000 runs of 1 ms on all 16 threads, ms")
    for store in stores:
        with working(store, 16, lambda cron: cron.schedule_many("backlog", [{}] * 100_000)) as (cron, _):
            cron.schedule("beat", every=1)
            time.sleep(2 * rounds)
            assert cron.events("backlog", limit=1), "the backlog ran out"
            late = [(run.started_at - run.due_at).total_seconds() for run in cron.runs("beat")]
        row(store, spread(late, 1000))


def idle(stores, rounds):
    heading("Store", "An idle work, % of a core")
    for store in stores:
        with working(store) as (_, worker):
            time.sleep(2)
            process, began = psutil.Process(worker.pid), time.monotonic()
            before = sum(process.cpu_times()[:2])
            time.sleep(3 * rounds)
            row(store, spread([(sum(process.cpu_times()[:2]) - before) / (time.monotonic() - began)], 100))
