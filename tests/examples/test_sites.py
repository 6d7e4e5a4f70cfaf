"""Each example app, started as its README says and driven over HTTP."""

import signal
import sys

import pytest

from tests.integrations.sites import Site, copy_example, django_database, finish
from tests.support.waiting import wait_until


@pytest.mark.parametrize(
    ("kind", "server", "mode"),
    [("sqlite", "gunicorn", "thread"), ("postgresql", "uvicorn", "thread"), ("mariadb", "gunicorn", "process")],
)
def test_django_reminds_of_each_order_once(spawn, tmp_path, make_database, make_cron, kind, server, mode):
    copy_example("django_site", tmp_path)
    url = make_database(kind)
    env = django_database(url) | {"SPAWN": mode}
    finish(spawn([sys.executable, "manage.py", "migrate"], env=env))
    app = ["shop.asgi:application"] if server == "uvicorn" else ["shop.wsgi", "--workers=2", "--preload"]
    site = Site(spawn, server, *app, env=env)

    assert site.post("/orders", data={"item": "never", "delay": "soon"}).status_code == 400
    for delay in ("0s", "0s", "0s", "24h"):
        assert site.post("/orders", data={"delay": delay}).status_code == 201
    orders = site.wait_for("/orders", lambda orders: sum(order["reminders"] for order in orders) >= 3)

    assert [order["reminders"] for order in orders] == [1, 1, 1, 0]
    cron = make_cron(url.replace(".db", ".hookcron.db"))
    assert [event.key for event in cron.events("order.remind")] == [f"order:{orders[-1]['id']}"]
    assert len(cron.events("clear_sessions")) == 1
    runs = cron.runs("order.remind")
    assert len(runs) == 3
    workers = "" if server == "uvicorn" else site.process.output()
    assert server == "uvicorn" or all((f"pid: {run.pid}\n" in workers) == (mode == "thread") for run in runs)


@pytest.mark.parametrize(("kind", "mode"), [("sqlite", "process"), ("postgresql", "thread")])
def test_flask_welcomes_a_member(spawn, tmp_path, make_database, make_cron, kind, mode):
    copy_example("flask_site", tmp_path)
    url = make_database(kind)
    env = {"FLASK_SQLALCHEMY_DATABASE_URI": url, "FLASK_HOOKCRON_SPAWN": mode}
    finish(spawn(["flask", "create-tables"], env=env))
    site = Site(spawn, "gunicorn", "app:create_app()", env=env)

    assert site.post("/members", data={"name": "Zoë"}).status_code == 201

    members = site.wait_for("/members", lambda members: members[0]["welcome"])
    assert members == [{"name": "Zoë", "welcome": "Welcome to the club, Zoë"}]
    (run,) = make_cron(f"sqlite:///{tmp_path}/instance/hookcron.db" if kind == "sqlite" else url).runs()
    assert (f"pid: {run.pid}\n" in site.process.output()) == (mode == "thread")


def test_fastapi_hook_uses_the_apps_async_pool_twice(spawn, tmp_path, make_database, make_cron):
    copy_example("fastapi_site", tmp_path)
    url = make_database("postgresql")
    site = Site(spawn, "uvicorn", "app:app", env={"DATABASE_URL": url})

    for text in ("two words", "and then three"):
        assert site.post("/notes", params={"text": text}).status_code == 201
        notes = site.wait_for("/notes", lambda notes: notes[-1]["words"])
    site.process.send_signal(signal.SIGTERM)
    site.process.wait(60)

    assert [note["words"] for note in notes] == [2, 3]
    assert [run.status for run in make_cron(url).runs()] == ["succeeded"] * 2
    assert "Application shutdown complete" in site.process.output()


def test_two_sites_on_one_mariadb_do_not_hold_each_other_up(spawn, tmp_path, make_database, make_cron):
    copy_example("two_sites", tmp_path)
    url = make_database("mariadb")
    shop, blog = (
        Site(spawn, "gunicorn", "app:app", "--workers=2", "--preload", env={"SITE": name, "DATABASE_URL": url})
        for name in ("shop", "blog")
    )

    with make_cron(url, table_prefix="shop_cron_").lock("rebuild_sitemap", wait=30):
        assert len({shop.post("/publish").json()["event"] for _ in range(5)}) == 1
        blog.post("/publish")
        blog.wait_for("/", lambda status: status["runs"] == ["succeeded"])
        assert shop.get("/").json() == {"site": "shop", "waiting": 1, "runs": []}
    shop.wait_for("/", lambda status: status["runs"] == ["succeeded"])

    assert [site.process.output().count("rebuilding the sitemap") for site in (shop, blog)] == [1, 1]


def test_exclusive_stops_the_duplicates_of_an_apscheduler_in_every_worker(spawn, tmp_path):
    copy_example("apscheduler_site", tmp_path)
    with (tmp_path / "app.py").open("a") as app:
        app.write("background.add_listener(lambda event: print(f'called in {os.getpid()}'), 1 << 12)\n")
    site = Site(spawn, "gunicorn", "app:app", "--workers=3", env={"SECONDS_BETWEEN_REPORTS": 1})
    wait_until(lambda: len(set(site.process.stdout_text().splitlines())) >= 3, 60, site.process.output)
    before = len(site.get("/reports").json())

    sent = site.wait_for("/reports", lambda sent: len(sent) >= before + 5)[before:]

    # By the whole stretch, since a loaded worker may write its report late. Unguarded, it is three a second.
    assert len(sent) <= int(sent[-1]) - int(sent[0]) + 2


def test_a_hook_hands_its_work_to_celery(spawn, tmp_path, redis_server):
    copy_example("celery_site", tmp_path)
    env = {"REDIS_URL": redis_server.start().url.replace("/0", "/7")}
    quickly = ["--pool=solo", "--without-mingle", "--without-gossip"]
    worker = spawn(["celery", "--app=app.celery", "worker", *quickly], env=env)
    site = Site(spawn, "gunicorn", "app:app", env=env)

    assert site.post("/exports/sales", params={"delay": "whenever"}).status_code == 400
    first = site.post("/exports/sales").json()["result"]

    done = site.wait_for(first, lambda answer: answer["state"] == "SUCCESS")
    assert done["export"] == {"name": "sales", "pid": worker.pid}
    (second,) = {site.post("/exports/sales", params={"delay": "1h"}).json()["result"] for _ in range(2)}
    assert site.get(second).json() == {"state": "PENDING", "export": None}
