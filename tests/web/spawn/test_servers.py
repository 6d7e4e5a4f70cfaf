"""Thread mode under gunicorn, uvicorn, uWSGI, waitress and Granian."""

import contextlib
import re
from collections import Counter
from pathlib import Path

import pytest
from websockets.sync.client import connect

from tests.support.waiting import wait_until
from tests.web.spawn.conftest import PATIENT


def assert_once_per_due_time(shop, cron):
    shop.start_traffic(visitors=3)
    shop.wait_for("beat over", 4)
    wait_until(lambda: len(shop.workers()) > 1, 60)
    shop.stop()

    journal = shop.journal("beat", "beat over")
    dues = [entry["due"] for entry in journal if entry["what"] == "beat"]
    assert dues == sorted(set(dues))
    assert [(entry["what"], entry["due"]) for entry in journal] == [(w, d) for d in dues for w in ("beat", "beat over")]
    assert [(run.due_at.timestamp(), run.status) for run in cron.runs("beat", limit=None)[::-1]] == [
        (due, "succeeded") for due in dues
    ]
    assert shop.failures() == []
    assert not re.search("^(ERROR|Traceback)", shop.process.output(), re.MULTILINE)


@pytest.mark.parametrize("kind", ["sync", "uvicorn"])
def test_many_workers_start_a_hook_once_per_due_time(serve, cron, store_url, kind):
    workers = 8 if kind == "sync" and store_url.startswith("sqlite") else 3
    shop = serve(kind, store_url, workers=workers, every="1s", interval=0.2, scheduler=PATIENT)
    assert_once_per_due_time(shop, cron)


def sockets(pid):
    found = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            found.add(str(descriptor.readlink()))
    return found


@pytest.mark.parametrize("kind", ["gthread", "gevent", "uwsgi"])
def test_preloaded_workers_share_no_connection_with_a_master_that_used_the_store(
    serve, make_cron, make_database, mariadb, folder, kind
):
    url = make_database("mariadb")
    (folder / "early.py").write_text("import shop\nshop.cron.events()\n")
    early = ["--enable-threads", "--import=early"] if kind == "uwsgi" else ["--config=python:early"]
    shop = serve(kind, url, *early, workers=3, every="1s", scheduler=PATIENT)
    worker = wait_until(lambda: shop.visit() and shop.journal("beat"))[0]["pid"]

    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    to_database = {f"socket:[{row[9]}]" for row in rows if row[2].endswith(f":{mariadb.port:04X}")}
    masters = sockets(shop.process.pid) & to_database
    assert masters
    assert not masters & sockets(worker)
    assert_once_per_due_time(shop, make_cron(url))


@pytest.mark.parametrize(
    ("kind", "arguments"), [("sync", []), ("gevent", []), ("uwsgi", ["--threads=2"]), ("waitress", []), ("granian", [])]
)
def test_a_wsgi_worker_stops_claiming_and_drains_at_exit(serve, make_cron, sqlite_url, kind, arguments):
    cron = make_cron(sqlite_url)
    cron.schedule("until_shutdown")
    second = cron.schedule("until_shutdown")
    shop = serve(kind, sqlite_url, *arguments, workers=1, scheduler=PATIENT)
    shop.wait_for("until_shutdown")
    shop.stop()

    assert [run.status for run in cron.runs()] == ["succeeded"]
    assert cron.events() == [second]


def test_an_async_run_ends_on_the_apps_loop_before_the_app_hears_of_shutdown(serve, make_cron, sqlite_url):
    cron = make_cron(sqlite_url)
    cron.schedule("pooled")
    second = cron.schedule("pooled")
    shop = serve("uvicorn", sqlite_url, workers=1, scheduler=PATIENT)
    assert shop.wait_for("pooled")["on_app_loop"]
    shop.stop()

    assert [e["what"] for e in shop.journal()] == ["lifespan.startup", "pooled", "pooled over", "lifespan.shutdown"]
    assert [run.status for run in cron.runs()] == ["succeeded"]
    assert cron.events() == [second]


@pytest.mark.parametrize("kind", ["gthread", "uvicorn"])
def test_pages_stream_and_passes_go_on_during_a_long_job(serve, make_cron, sqlite_url, kind):
    cron = make_cron(sqlite_url)
    cron.schedule("slow", ["long"])
    shop = serve(kind, sqlite_url, workers=1)
    shop.start_traffic(visitors=1)
    busy = shop.wait_for("slow")["pid"]
    cron.schedule("quick")
    assert shop.wait_for("quick")["pid"] == busy
    if kind == "uvicorn":
        with connect(f"ws://127.0.0.1:{shop.port}/", proxy=None) as websocket:
            websocket.send("hello")
            assert websocket.recv(30) == "HELLO"
    with shop.open("/stream") as response:
        assert response.readline() == b"first\n"
        assert not shop.journal("slow over")
        shop.release()
        assert response.read() == b"second\n"


@pytest.mark.parametrize("kind", ["sync", "gevent", "uvicorn"])
def test_pages_are_served_and_the_log_stays_short_while_the_database_is_down(
    serve, make_cron, make_database, make_proxy, folder, kind
):
    url = make_database("postgresql")
    make_cron(url).schedule("quick")
    proxy = make_proxy(url)
    proxy.cut()
    if kind == "gevent":
        (folder / "gunicorn.conf.py").write_text("from gevent import monkey; monkey.patch_all()")
    shop = serve(kind, proxy.url_for(url), workers=1, interval=0.02)
    shop.start_traffic()
    shop.process.wait_for_output("nothing can run")
    shop.wait_for_visits(40)
    proxy.blackhole()  # A page that touched the database would now never come.
    shop.wait_for_visits(20)
    assert not shop.journal("quick")
    assert Counter(re.findall("^(ERROR|WARNING)", shop.process.output(), re.MULTILINE)) == {"ERROR": 1}
    proxy.restore()
    shop.wait_for("quick")

    assert shop.failures() == []
    assert "Traceback" not in shop.process.output()


def test_a_driver_that_would_stall_gevent_is_reported_with_the_fix(serve, make_database):
    shop = serve("gevent", make_database("postgresql"), workers=1)
    assert re.search(r"WARNING .*psycopg was imported before gevent.*patch_all", shop.process.output())


def test_uwsgi_without_threads_is_told_the_fix_and_events_stay_due(serve, make_cron, sqlite_url):
    cron = make_cron(sqlite_url)
    event = cron.schedule("quick")
    shop = serve("uwsgi", sqlite_url, workers=1)
    if "threads support is disabled" not in shop.process.output():  # Since 2.0.27 they cannot be off.
        assert shop.wait_for("quick")
        return
    assert re.search("CRITICAL .*without threads.*--enable-threads", shop.process.output())
    shop.start_traffic()
    shop.wait_for_visits(20)
    assert shop.failures() == []
    assert cron.events() == [event]
