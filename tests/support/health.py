"""Putting a store into the states that health, metrics and housekeeping have to deal with."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import sqlalchemy as sa

from scheduler.app import services_of


def found(cron):
    return [(finding.kind, finding.hook, finding.severity) for finding in cron.health().findings]


def execute(cron, statement):
    services_of(cron).store.write(lambda session: session.execute(statement))


def rows(cron, table):
    store = services_of(cron).store
    return store.read(lambda session: session.execute(sa.select(getattr(store.tables, table))).all())


def everything(cron):
    tables = vars(services_of(cron).store.tables)
    return {name: rows(cron, name) for name, table in tables.items() if isinstance(table, sa.Table)}


class Gated:
    """A callback that lasts until the test leaves `running`."""

    def __init__(self):
        self._started, self._released = threading.Event(), threading.Event()

    def __call__(self, *args):
        self._started.set()
        assert self._released.wait(120)

    @contextlib.contextmanager
    def running(self, cron, **only):
        # The pass's housekeeping is waited for too, so that it cannot race with the test's.
        housekeeping, tended = services_of(cron).maintenance, threading.Event()
        tend = housekeeping.tidy
        housekeeping.tidy = lambda *args: (tend(*args), tended.set())
        with ThreadPoolExecutor(1) as pool:
            trigger = pool.submit(cron.run_due, **only)
            try:
                assert self._started.wait(60) and tended.wait(60)
                yield
            finally:
                self._released.set()
            trigger.result(60)
