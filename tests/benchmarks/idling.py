"""What the scheduler costs when nothing is due."""

import asyncio
import tempfile
import time
from functools import partial
from pathlib import Path

from scheduler import Scheduler
from scheduler.app import services_of
from scheduler.web import ASGIMiddleware, WSGIMiddleware
from tests.benchmarks.measuring import databases, heading, interleave, python, ratio, row, seconds, spread

_REQUESTS = 3_000_000  # Enough for each round to hold some of the passes that the middleware starts.
_BARE = "import sqlalchemy as sa; sa.create_engine({url!r}).connect().execute(sa.text('SELECT 1'))"
_JOBS = "from scheduler import Scheduler\ncron = Scheduler({url!r})\ncron.hook('job', every='daily')(lambda: None)\n"


class WSGIClock:
    def __init__(self, app):
        self.app = app

    def __call__(self, environ, start_response):
        time.monotonic()
        return self.app(environ, start_response)


class ASGIClock(WSGIClock):
    async def __call__(self, scope, receive, send):
        time.monotonic()
        await self.app(scope, receive, send)


async def empty_asgi(scope, receive, send):
    pass


def call_wsgi(app):
    for _ in range(_REQUESTS):
        app(None, None)


async def call_asgi(app):
    scope = {"type": "http"}
    for _ in range(_REQUESTS):
        await app(scope, None, None)


def requests(stores, rounds):
    heading("Request", "Clock-only wrapper, ns", "Middleware, ns", "Ratio")
    with databases("SQLite") as new:
        cron = Scheduler(new())
        cron.hook("job", every="daily")(lambda: None)
        cron.run_due()
        for kind, call, app, bare, ours in [
            ("WSGI", call_wsgi, lambda environ, start_response: (), WSGIClock, WSGIMiddleware),
            ("ASGI", lambda app: asyncio.run(call_asgi(app)), empty_asgi, ASGIClock, ASGIMiddleware),
        ]:
            wrapped = [bare(app), ours(app, cron)]
            taken = interleave(rounds, {each: partial(seconds, partial(call, each)) for each in wrapped})
            clock, middleware = taken.values()
            row(kind, spread(clock, 1e9 / _REQUESTS), spread(middleware, 1e9 / _REQUESTS), ratio(middleware, clock))
        cron.close()


def tick(stores, rounds):
    heading("Store", "SQLAlchemy and one SELECT, ms", "hookcron tick, ms", "Ratio")
    for store in stores:
        with databases(store) as new, tempfile.TemporaryDirectory() as folder:
            Path(folder, "jobs.py").write_text(_JOBS.format(url=(url := new())))
            commands = [("-c", _BARE.format(url=url)), ("-m", "scheduler", "tick")]
            measures = {command: partial(seconds, partial(python, *command, cwd=folder)) for command in commands}
            interleave(1, measures)  # Makes the tables, and runs what is due at once.
            bare, ours = interleave(2 * rounds, measures).values()
        row(store, spread(bare, 1000), spread(ours, 1000), ratio(ours, bare))


def hooks(stores, rounds):
    heading("Store", "Idle pass, 100 hooks, ms", "1,000 hooks, ms", "Ratio", "Connections")
    for store in stores:
        with databases(store) as new:
            crons = [Scheduler(new()), Scheduler(new())]
            for cron, count in zip(crons, (100, 1000), strict=True):
                for n in range(count):
                    cron.hook(f"hook-{n}")(lambda: None)
                    cron.schedule(f"hook-{n}", delay="1 day")
                cron.run_due()
            few, many = interleave(rounds, {cron: partial(seconds, cron.run_due, 10) for cron in crons}).values()
            connections = len(services_of(crons[1]).store.database._pools.get()._open)
            for cron in crons:
                cron.close()
        row(store, spread(few, 1000), spread(many, 1000), ratio(many, few), connections)
