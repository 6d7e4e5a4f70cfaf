"""How fast a backlog of one hook drains: beside the peers, when it is long, and when processes contend."""

import itertools
import json
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import sqlalchemy as sa

from scheduler import Scheduler
from tests.benchmarks.measuring import databases, heading, interleave, python, ratio, row, seconds, spread
from tests.support.processes import Spawner
from tests.support.racing import race
from tests.upgrades.releases import unpack

PEERS = {
    "SQLite": ["huey", "huey, lock_task"],
    "MariaDB": ["APScheduler"],
    "MySQL": ["APScheduler"],
    "PostgreSQL": ["APScheduler", "procrastinate", "procrastinate, lock", "pgqueuer"],
}
OURS = ["hookcron, 16 slots", "hookcron"]
BOUNDS = ["release 1", "floor"]
SHAPES = ["1,000 lock names", "keys", "recurring, interval", "recurring, crontab", "behind 100,000 that wait"]
JOBS = ["real jobs", "only a result", "only a timeout", "only progress", "one checkpoint"]
CONTENDING = """
import time
from scheduler import Scheduler
def main(url, number, note):
    cron = Scheduler(url)
    cron.hook("job")(lambda: None)
    cron.start()
    while cron.events(limit=1):
        time.sleep(1)
    cron.stop()
"""


def drain(name, new_database, count=2000):
    """Events a second and peak megabytes, in a process of its own."""
    return json.loads(python("-m", "tests.benchmarks.contenders", name, new_database(), count))


def peers(stores, rounds):
    heading("Store", "Contender", "Events a second", "16 slots over it", "One slot over it")
    rates = {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HOOKCRON_TEST_RELEASE_1"] = str(unpack(1, Path(folder)))
        for store in stores:
            with databases(store) as new:
                names = [*OURS, *PEERS[store], *BOUNDS]
                rates[store] = interleave(rounds, {name: lambda name=name: drain(name, new)[0] for name in names})
            for name, values in rates[store].items():
                row(
                    store, name, spread(values), *("" if name in OURS else ratio(rates[store][n], values) for n in OURS)
                )
    if rates.keys() == PEERS.keys():
        draw(rates, Path(__file__).parents[2] / "docs/how-it-works/performance.png")


def shapes(stores, rounds):
    _over_plain(stores, rounds, SHAPES, 10_000, "plain one-offs")


def jobs(stores, rounds):
    """A real job keeps a result, has a timeout, a key and one of 300 lock names, and fails one time in ten."""
    _over_plain(stores, rounds, JOBS, 3000, "empty jobs")


def _over_plain(stores, rounds, names, count, plain):
    heading("Store", f"{count:,} events, 16 slots", "Events a second", f"Over {plain}")
    for store in stores:
        with databases(store) as new:
            drains = {name: lambda name=name: drain(name, new, count)[0] for name in [OURS[0], *names]}
            rates = interleave(rounds, drains)
        for name, values in rates.items():
            row(store, name if name in names else plain, spread(values), ratio(values, rates[OURS[0]]))


def scheduling(stores, rounds):
    heading("Store", "One INSERT and commit (ms)", "schedule() over that", "With a key")
    for store in stores:
        with databases(store) as new:
            bare, plain, keyed = _time_scheduling(new, rounds).values()
        row(store, spread(bare, 1000), ratio(plain, bare), ratio(keyed, bare))


def _time_scheduling(new_database, rounds):
    """The INSERT goes through SQLAlchemy into a table with no index, and is as durable as the store."""
    cron, engine, numbers = Scheduler(new_database()), sa.create_engine(new_database()), itertools.count()
    table = sa.Table("jobs", sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True), sa.Column("args", sa.Text))
    if engine.name == "sqlite":
        with engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
    table.create(engine)
    cron.hook("job")(lambda number: None)

    def insert():
        with engine.begin() as connection:
            connection.execute(table.insert(), {"args": f"[{next(numbers)}]"})

    works = {
        "bare": insert,
        "plain": lambda: cron.schedule("job", [next(numbers)]),
        "keyed": lambda: cron.schedule("job", [1], key=f"order:{next(numbers)}"),
    }
    for work in works.values():
        seconds(work, 20)
    times = interleave(rounds, {name: partial(seconds, work, 200) for name, work in works.items()})
    cron.close()
    engine.dispose()
    return times


def draw(rates, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 6.5), layout="constrained")
    panels = figure.subplots(len(rates), height_ratios=[len(of) for of in rates.values()])
    for panel, (store, of) in zip(panels, rates.items(), strict=True):
        of = {name: values for name, values in of.items() if name not in BOUNDS}
        middles = [statistics.median(values) for values in of.values()]
        errors = [[abs(end(v) - m) for v, m in zip(of.values(), middles, strict=True)] for end in (min, max)]
        colours = ["#1a6fb5" if name in OURS else "#a9b2bb" for name in of]
        panel.bar_label(panel.barh(list(of), middles, xerr=errors, color=colours), fmt="{:,.0f}", padding=4)
        panel.set_title(store, loc="left", fontweight="bold")
        panel.invert_yaxis()
        panel.margins(x=0.12)
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("No-op events a second, with durable commits: median and range", fontsize=10)
    figure.savefig(path, dpi=110, metadata={"Software": None})


def backlog(stores, rounds):
    """Each drain takes long enough to stand for many rounds."""
    heading("Store", "100,000 events, a second", "1,000,000 events, a second", "Ratio", "Peak MB")
    for store in stores:
        with databases(store) as new:
            taken = interleave(1, {count: partial(drain, OURS[0], new, count) for count in (100_000, 1_000_000)})
        short, long = ([rate for rate, _ in taken[count]] for count in taken)
        row(store, spread(short), spread(long), ratio(long, short), round(max(size for _, size in taken[1_000_000])))


def groups(stores, rounds):
    """The group's time includes counting its members and scheduling its summary."""
    heading("Store", "100,000 events, a second", "As one group", "Ratio")
    for store in stores:
        with databases(store) as new:
            names = OURS[0], "a group"
            rates = interleave(1, {name: lambda name=name: drain(name, new, 100_000)[0] for name in names})
        row(store, *map(spread, rates.values()), ratio(rates["a group"], rates[OURS[0]]))


def contend(new_database, processes, count=3000):
    """From the first start to the last finish, as the store recorded them."""
    cron = Scheduler(url := new_database())
    cron.schedule_many("job", [{}] * count)
    with tempfile.TemporaryDirectory() as folder, Spawner(Path(folder)) as spawn:
        race(spawn, Path(folder), CONTENDING, url, processes=processes)
    runs = cron.runs(limit=None)
    cron.close()
    assert len(runs) == count
    return count / (runs[0].finished_at - runs[-1].started_at).total_seconds()


def contention(stores, rounds):
    heading("Store", "One process, events a second", "16 processes", "Ratio")
    for store in stores:
        with databases(store) as new:
            one, many = interleave(rounds, {count: partial(contend, new, count) for count in (1, 16)}).values()
        row(store, spread(one), spread(many), ratio(many, one))


def reminders(stores, rounds):
    """1,000 jobs of 0.2 s, eight at a time, take 25 s if dispatching is free. They mostly wait: one round is enough."""
    heading("Store", "1,000 jobs of 0.2 s, concurrency 8, s")
    for store in stores:
        with databases(store) as new:
            cron = Scheduler(new(), threads=8)
            cron.hook("job", concurrency=8)(lambda: time.sleep(0.2))
            cron.schedule_many("job", [{}] * 1000)
            row(store, spread([seconds(cron.run_due)]))
            assert not cron.events()
            cron.close()
