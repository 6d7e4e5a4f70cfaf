"""A large store: a million future events, or a million runs."""

import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

from werkzeug.test import Client

from scheduler import Scheduler
from scheduler.web import create_app
from tests.benchmarks import memory
from tests.benchmarks.measuring import databases, heading, interleave, python, ratio, row, seconds, spread
from tests.support.history import fill, hook_names

_PAGES = [
    "/health",
    "/metrics",
    "/",
    "/timeline",
    "/timeline?span=30d",
    "/events",
    "/events?q=absent",
    "/runs",
    "/runs?status=succeeded",
    "/runs?status=crashed",
    "/runs?q=absent",
    "/runs?q=4711",
    "/runs?status=given_up",
    "/events?key=absent",
    "/runs?hook=hook-07&status=failed",
    "/runs/500",
]
_JOBS = """from scheduler import Scheduler
cron = Scheduler({url!r})
for name in {names!r}:
    cron.hook(name)(lambda n: None)
"""


def filled(url, **sizes):
    cron = Scheduler(url)
    for name in hook_names():
        cron.hook(name)(lambda n: None)
    fill(cron, **sizes)
    cron.run_due()
    return cron


def one_claim(cron):
    cron.schedule(hook_names()[0], [0])
    return seconds(cron.run_due)


def peak_kilobytes(cron):
    tracemalloc.start()
    one_claim(cron)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return round(peak / 1024)


def events(stores, rounds):
    heading("Store", "Work", "1,000 future events, ms", "1,000,000, ms", "Ratio")
    for store in stores:
        with databases(store) as new:
            crons = [filled(new(), runs=0, events=count) for count in (1000, 1_000_000)]
            for work, measure in [("idle pass", lambda cron: seconds(cron.run_due, 10)), ("one claim", one_claim)]:
                few, many = interleave(4 * rounds, {cron: partial(measure, cron) for cron in crons}).values()
                row(store, work, spread(few, 1000), spread(many, 1000), ratio(many, few))
            row(store, "peak allocation, KB", *map(peak_kilobytes, crons), "")
            for cron in crons:
                cron.close()


def schedule_in_bulk(new_database):
    cron = Scheduler(new_database())
    taken = seconds(partial(cron.schedule_many, "job", [{"args": [n]} for n in range(100_000)]))
    cron.close()
    return taken


def bulk(stores, rounds):
    heading("Store", "schedule_many, 100,000 events, s")
    for store in stores:
        with databases(store) as new:
            row(store, spread([schedule_in_bulk(new) for _ in range(rounds)]))


def peak_megabytes(folder, *arguments):
    return python(memory.__file__, *arguments, cwd=folder).split()[-1]


def history(stores, rounds):
    heading("Store", "hookcron check, ms", "/metrics, ms", "Slowest page, ms", "Listing events, MB", "Listing runs, MB")
    for store in stores:
        with databases(store) as new, tempfile.TemporaryDirectory() as folder:
            cron = filled(url := new(), runs=1_000_000, events=1_000_000)
            Path(folder, "jobs.py").write_text(_JOBS.format(url=url, names=hook_names()))
            client = Client(create_app(cron, token="benchmark"))

            def get(path, client=client):
                assert client.get(path, headers={"Authorization": "Bearer benchmark"}).status_code == 200, path

            taken = interleave(rounds, {path: partial(seconds, partial(get, path)) for path in _PAGES})
            slowest = max(taken, key=lambda path: sorted(taken[path])[rounds // 2])
            check = [seconds(partial(python, "-m", "scheduler", "check", cwd=folder)) for _ in range(rounds)]
            row(
                store,
                spread(check, 1000),
                spread(taken["/metrics"], 1000),
                f"{spread(taken[slowest], 1000)}, `{slowest}`",
                peak_megabytes(folder, "event", "list", "--format=csv"),
                peak_megabytes(folder, "runs", "list", "--limit=200000", "--format=csv"),
            )
            cron.close()
