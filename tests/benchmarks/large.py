"""A large store: a million future events, or a million runs."""

import os
import statistics
import tempfile
import tracemalloc
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from werkzeug.test import Client

from scheduler import Scheduler
from scheduler.web import create_app
from tests.benchmarks import memory
from tests.benchmarks.measuring import databases, heading, interleave, python, ratio, row, seconds, spread
from tests.support.history import fill, hook_names

_PAGES = [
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
    "/runs?q=order_id%3D4711",
    "/runs?q=4711+failed",
    "/hook?hook=hook-07",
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


@contextmanager
def project(store, **sizes):
    """Yields a filled scheduler, and a folder whose `jobs.py` opens the same store."""
    with databases(store) as new, tempfile.TemporaryDirectory() as folder:
        cron = filled(url := new(), **sizes)
        Path(folder, "jobs.py").write_text(_JOBS.format(url=url, names=hook_names()))
        yield cron, folder
        cron.close()


def get(client, path):
    assert client.get(path, headers={"Authorization": "Bearer benchmark-of-some-length"}).status_code == 200, path


def history(stores, rounds):
    heading("Store", "hookcron check, ms", "Overview, ms", "Timeline, ms", "Slowest page, ms", "/metrics, ms")
    for store in stores:
        with project(store, runs=1_000_000, events=1_000_000) as (cron, folder):
            client = Client(create_app(cron, token="benchmark-of-some-length"))
            work = {path: partial(get, client, path) for path in (*_PAGES, "/metrics")}
            # As in an installed package, the modules are compiled once.
            compiled = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
            work["check"] = partial(python, "-m", "scheduler", "check", cwd=folder, env=compiled)
            for warm_up in work.values():
                warm_up()
            taken = interleave(rounds, {name: partial(seconds, each) for name, each in work.items()})
            slowest = max(_PAGES, key=lambda path: statistics.median(taken[path]))
            row(
                store,
                *(spread(taken[name], 1000) for name in ("check", "/", "/timeline")),
                f"{spread(taken[slowest], 1000)}, `{slowest}`",
                spread(taken["/metrics"], 1000),
            )


def listings(stores, rounds):
    heading("Store", "Listing events, MB", "Listing runs, MB")
    for store in stores:
        with project(store, runs=200_000, events=100_000) as (_, folder):
            row(
                store,
                peak_megabytes(folder, "event", "list", "--format=csv"),
                peak_megabytes(folder, "runs", "list", "--limit=200000", "--format=csv"),
            )
