"""A process's connections do not grow with its slots or its runs."""

import threading

import pytest
from sqlalchemy import make_url

from scheduler.errors import LockBusy
from tests.support.proxy import Proxy

# For one scheduler: the pool's, the one that its runs share, and one to spare.
MOST = 4


class _CountingProxy(Proxy):
    def __init__(self, target):
        self.opened = []
        super().__init__(target)

    def _serve(self, link):
        self.opened.append(link)
        super()._serve(link)


@pytest.fixture(params=["mariadb-store", "postgresql-store", "mysql-lock", "postgresql-lock"])
def counted(request, make_cron, make_database):
    """Two schedulers, and the connections that they open to their store or to the database that is their lock."""
    kind, role = request.param.split("-")
    url = make_database(kind)
    store = url if role == "store" else make_database("sqlite")
    make_cron(store).events()
    with _CountingProxy(make_url(url).port) as proxy:
        settings = {"url" if role == "store" else "lock": proxy.url_for(url), "threads": 16}
        crons = [make_cron(**{"url": store, **settings}) for _ in range(2)]
        yield crons, proxy.opened
        for cron in crons:
            cron.close()


def test_a_lock_on_a_hook_with_128_slots_needs_no_connection_for_each(counted):
    (cron, rival), opened = counted
    cron.hook("wide", concurrency=128)(lambda: None)
    rival.hook("wide", concurrency=128)(lambda: None)
    rival.schedule("wide")
    with cron.lock("wide"):
        assert rival.run_due().busy == ("wide",)
        with pytest.raises(LockBusy), rival.lock("wide"):
            pass
    assert rival.run_due().ran == 1
    assert len(opened) <= 2 * MOST


def test_hundreds_of_contended_runs_open_no_more_connections_than_a_few(counted, background):
    crons, opened = counted
    ran, together = [], threading.Barrier(2)
    for cron in crons:
        cron.hook("wide", concurrency=16)(ran.append)
        for hook in ("left", "right"):
            cron.hook(hook, lock_name="shared")(ran.append)
    crons[0].schedule_many("wide", [{"args": [n], "lock_name": f"customer:{n % 20}"} for n in range(200)])
    crons[0].schedule_many("left", [{"args": [n]} for n in range(200, 250)])
    crons[0].schedule_many("right", [{"args": [n]} for n in range(250, 300)])

    def drain(cron):
        together.wait(60)
        while cron.events(limit=1):
            assert not cron.run_due().errors

    for drained in [background(drain, cron) for cron in crons]:
        drained.result(120)
    assert sorted(ran) == list(range(300))
    assert len(opened) <= 2 * MOST
