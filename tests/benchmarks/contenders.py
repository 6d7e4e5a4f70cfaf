"""Each contender drains `count` due no-op events from an empty database, and returns the seconds it took.

The events are stored before the clock starts. Starting the worker is timed; importing it is not.
"""

import asyncio
import json
import logging
import os
import sys
import threading
import time
from array import array
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta
from functools import partial

import sqlalchemy as sa

from tests.benchmarks.memory import peak_megabytes

done = array("q")  # A list of a million numbers would count towards the peak memory.


def nothing(n):
    done.append(n)


def answer(n):
    done.append(n)
    return {"customer": n, "sent": True}


def real_job(n):
    result = answer(n)
    if n % 10 == 9:
        raise ConnectionError("the customer's server is down")
    return result


def report_progress(n):
    from scheduler import current_run

    current_run().progress(1, 1)
    done.append(n)


def save_checkpoint(n):
    from scheduler import current_run

    current_run().checkpoint(n)
    done.append(n)


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def hookcron(url, count, slots=1, options=lambda n: {}, waiting=0, callback=nothing, group=False, **policies):
    """`options` gives each event further arguments. `waiting` earlier events wait for a name that is held."""
    import filelock  # noqa: F401 - the file lock would import it at first use, on the clock

    from scheduler import Scheduler

    cron = Scheduler(url, threads=max(4, slots))
    cron.hook("job", concurrency=slots, **policies)(callback)
    for _ in range(waiting // 2000):
        cron.schedule_many("job", [{"args": [-1], "lock_name": "held"}] * 2000)
    size, then = (count, {"then": "summary"}) if group else (2000, {})
    for start in range(0, count, size):
        events = [{"args": [n], **options(n)} for n in range(start, min(count, start + size))]
        cron.schedule_many("job", events, **then)
    with Scheduler(url).lock("held") if waiting else nullcontext():
        seconds = timed(cron.run_due)
    assert len(cron.events("summary")) == group
    return seconds


def floor(url, count):
    """The bare driver, making one durable commit for each event."""
    raw = sa.create_engine(url, isolation_level="AUTOCOMMIT").connect().connection.dbapi_connection
    cursor = raw.cursor()
    if url.startswith("sqlite"):
        cursor.execute("PRAGMA journal_mode = WAL")
        cursor.execute("PRAGMA synchronous = FULL")
    cursor.execute("CREATE TABLE floor_events (id INTEGER PRIMARY KEY)")
    cursor.execute("INSERT INTO floor_events VALUES " + ",".join(f"({n})" for n in range(count)))
    delete = "DELETE FROM floor_events WHERE id = " + ("?" if url.startswith("sqlite") else "%s")
    return timed(lambda: [(cursor.execute(delete, [n]), nothing(n)) for n in range(count)])


def huey(url, count, lock=True):
    from huey import SqliteHuey

    queue = SqliteHuey(filename=sa.make_url(url).database, fsync=True)
    task = queue.task()(queue.lock_task("job")(nothing) if lock else nothing)
    for n in range(count):
        task(n)

    def consume():  # Its worker's loop, without the consumer's start-up and polling.
        while (next_task := queue.dequeue()) is not None:
            queue.execute(next_task)

    return timed(consume)


def apscheduler(url, count):
    from apscheduler.events import EVENT_JOB_EXECUTED, EVENT_JOB_REMOVED
    from apscheduler.jobstores.sqlalchemy import SQLAlchemyJobStore
    from apscheduler.schedulers.background import BackgroundScheduler

    scheduler = BackgroundScheduler(jobstores={"default": SQLAlchemyJobStore(url)}, timezone=UTC)
    news = threading.Semaphore(0)
    scheduler.add_listener(lambda event: news.release(), EVENT_JOB_EXECUTED | EVENT_JOB_REMOVED)
    scheduler.start(paused=True)
    due = datetime.now(UTC) - timedelta(seconds=1)
    for n in range(count):
        scheduler.add_job(nothing, "date", run_date=due, args=[n], misfire_grace_time=None)
    return timed(lambda: (scheduler.resume(), [news.acquire() for _ in range(2 * count)]))


def procrastinate(url, count, lock=None):
    from procrastinate import App, PsycopgConnector

    app = App(connector=PsycopgConnector(conninfo=url.replace("+psycopg", "")))

    @app.task(name="job", lock=lock)
    async def job(n):
        nothing(n)

    async def main():
        async with app.open_async():
            await app.schema_manager.apply_schema_async()
            await job.batch_defer_async(*({"n": n} for n in range(count)))
            began = time.perf_counter()
            while len(done) < count:
                await app.run_worker_async(wait=False, install_signal_handlers=False)
            return time.perf_counter() - began

    return asyncio.run(main())


def pgqueuer(url, count):
    import asyncpg
    from pgqueuer import AsyncpgDriver, Queries, QueueManager
    from pgqueuer.types import QueueExecutionMode

    async def main():
        queries = Queries(AsyncpgDriver(await asyncpg.connect(url.replace("+psycopg", ""))))
        await queries.install()
        await queries.enqueue(["job"] * count, [str(n).encode() for n in range(count)], [0] * count)
        manager = QueueManager(queries)

        @manager.entrypoint("job")
        async def job(job):
            nothing(int(job.payload))

        began = time.perf_counter()
        await manager.run(mode=QueueExecutionMode.drain)
        return time.perf_counter() - began

    return asyncio.run(main())


CONTENDERS = {
    "hookcron": hookcron,
    "release 1": hookcron,
    "hookcron, 16 slots": partial(hookcron, slots=16),
    "1,000 lock names": partial(hookcron, slots=16, options=lambda n: {"lock_name": f"customer:{n % 1000}"}),
    "keys": partial(hookcron, slots=16, options=lambda n: {"key": f"order:{n}"}),
    "recurring, interval": partial(hookcron, slots=16, options=lambda n: {"every": "daily"}),
    "recurring, crontab": partial(hookcron, slots=16, options=lambda n: {"crontab": "0 7 * * *", "at": time.time()}),
    "behind 100,000 that wait": partial(hookcron, slots=16, waiting=100_000),
    "real jobs": partial(
        hookcron,
        slots=16,
        options=lambda n: {"key": f"order:{n}", "lock_name": f"customer:{n % 300}"},
        callback=real_job,
        keep_result=True,
        timeout="5m",
        retries=3,
    ),
    "only a result": partial(hookcron, slots=16, callback=answer, keep_result=True),
    "a group": partial(hookcron, slots=16, group=True),
    "only a timeout": partial(hookcron, slots=16, timeout="5m"),
    "only progress": partial(hookcron, slots=16, callback=report_progress),
    "one checkpoint": partial(hookcron, slots=16, callback=save_checkpoint),
    "huey": partial(huey, lock=False),
    "floor": floor,
    "huey, lock_task": huey,
    "APScheduler": apscheduler,
    "procrastinate": procrastinate,
    "procrastinate, lock": partial(procrastinate, lock="job"),
    "pgqueuer": pgqueuer,
}

if __name__ == "__main__":
    name, url, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
    if name == "release 1":
        sys.path.insert(0, os.environ["HOOKCRON_TEST_RELEASE_1"])
    logging.getLogger("hookcron").addHandler(logging.NullHandler())
    seconds = CONTENDERS[name](url, count)
    peak = peak_megabytes()
    assert len(set(done)) == len(done) == count, len(done)
    print(json.dumps([len(done) / seconds, peak]))
