"""A worker that is recycled, reloaded or stopped while it has a run: it finishes it, or the run says why not."""

import os
import re
import signal
import time

import pytest

from scheduler.app import services_of
from tests.processes.families import alive
from tests.support.endpoint import TOKEN, post
from tests.support.waiting import wait_until
from tests.web.spawn.conftest import PATIENT, Shop

UVICORN_WORKER = "uvicorn.workers.UvicornWorker"
FULL = os.environ.get("HOOKCRON_TEST_FAULTS") == "full"


def kinds(*short, more=()):
    return pytest.mark.parametrize("kind", [*short, *(more if FULL else ())])


@pytest.fixture(autouse=True)
def share_temporary_folder(folder, monkeypatch):
    """The workers leave the proof of their death there."""
    monkeypatch.setattr("tempfile.tempdir", str(folder))


@pytest.fixture
def cron(make_cron, sqlite_url):
    return make_cron(sqlite_url, **PATIENT)


@pytest.fixture
def busy(serve, cron, sqlite_url):
    """Starts a server whose one worker, `shop.worker`, has a run that lasts until `shop.release()`."""

    def start(kind, *arguments, **options):
        cron.schedule("slow", ["order 42"])
        shop = serve(kind, sqlite_url, *arguments, workers=1, scheduler=PATIENT, **options)
        shop.worker = shop.wait_for("slow")["pid"]
        return shop

    return start


def assert_it_finishes(shop, cron):
    assert alive([shop.worker])
    shop.release()
    wait_until(lambda: not alive([shop.worker]), 60, shop.process.output)
    assert [(run.status, run.pid) for run in cron.runs("slow")] == [("succeeded", shop.worker)]


def cut_off(shop, cron):
    """The run's cause and seconds. Until its process has gone it must keep its guard."""

    def crashed():
        cron.run_due()
        runs = cron.runs(status="crashed")
        assert not runs or not alive([shop.worker])
        return runs

    [run] = wait_until(crashed, 60, shop.process.output, interval=0.2)
    assert run.args == ["order 42"]
    found = re.search(r"told to stop by (.*), and the run was cut off after about (\d+) s", run.error)
    assert found, run.error
    return found[1], int(found[2])


def serve_for(shop, seconds):
    """The passing of a server's timeout has no other sign."""
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        shop.wait_for_visits(5)


@kinds("sync", UVICORN_WORKER, more=["gthread", "gevent", "asgi"])
def test_at_its_request_limit_a_worker_serves_until_its_run_ends_and_is_then_recycled(busy, cron, kind):
    shop = busy(kind, "--max-requests=20")
    shop.start_traffic()
    shop.process.wait_for_output("will stop once its runs have ended")
    later = cron.schedule("quick")
    shop.wait_for_visits(40)
    assert (shop.workers(), shop.failures(), cron.events()) == ({shop.worker}, [], [later])
    shop.stop_traffic()
    assert_it_finishes(shop, cron)
    wait_until(lambda: shop.visit() and shop.journal("quick"), 60, interval=0.2)


@kinds("sync", more=["gthread", "gevent", "asgi", UVICORN_WORKER])
def test_after_a_reload_the_old_worker_finishes_while_new_ones_serve(busy, cron, kind):
    """gunicorn counts the old worker, so it would not replace a new one that left at its request limit."""
    shop = busy(kind, "--timeout=5", "--graceful-timeout=1", "--max-requests=40")
    shop.process.send_signal(signal.SIGHUP)
    shop.process.wait_for_output("will stop once its runs have ended")
    shop.start_traffic()
    serve_for(shop, 8)
    shop.wait_for_visits(40)
    assert shop.failures() == []
    [new] = shop.workers()
    assert new != shop.worker
    assert_it_finishes(shop, cron)
    wait_until(lambda: len(shop.workers()) > 1, 60)


def test_a_newsletter_reaches_each_reader_once_across_reloads(serve, cron, sqlite_url):
    """It lingers over every third reader until its worker is stopping."""
    event = cron.schedule("newsletter", [11])
    shop = serve("sync", sqlite_url, workers=1, scheduler=PATIENT)
    shop.start_traffic(visitors=1)
    for sent in (3, 6, 9):
        shop.wait_for("sent", sent)
        shop.process.send_signal(signal.SIGHUP)
    assert cron.outcome(event, wait=60)
    assert [entry["reader"] for entry in shop.journal("sent")] == list(range(11))
    assert [(run.status, run.attempt) for run in cron.runs()] == [("succeeded", 1), *[("snoozed", 1)] * 3]
    assert len({entry["pid"] for entry in shop.journal("sent")}) == 4
    assert shop.failures() == []


def test_a_newsletter_reaches_each_reader_once_across_ticks_that_are_too_short(serve, cron, sqlite_url):
    event = cron.schedule("newsletter", [11])
    shop = serve("sync", sqlite_url, workers=1, scheduler=PATIENT, env={"SHOP_TOKEN": TOKEN})
    wait_until(lambda: post(f"http://127.0.0.1:{shop.port}/tick", budget="0.3s") and cron.outcome(event), 60)
    assert [entry["reader"] for entry in shop.journal("sent")] == list(range(11))
    assert [run.status for run in cron.runs()[:4]] == ["succeeded", *["snoozed"] * 3]


def test_an_old_worker_does_not_stand_in_the_way_of_replacing_a_dead_one(busy, cron):
    shop = busy("sync", "--timeout=5", "--graceful-timeout=1")
    shop.process.send_signal(signal.SIGHUP)
    shop.process.wait_for_output("will stop once its runs have ended")
    os.kill(int(shop.visit()[1]), signal.SIGKILL)
    assert cut_off(shop, cron)[0].startswith("SIGTERM")
    assert shop.visit()[0] == 200


@pytest.mark.parametrize(
    ("kind", "arguments", "cause"),
    [
        ("gthread", ["--graceful-timeout=3"], "SIGTERM"),
        ("uvicorn", ["--timeout-graceful-shutdown=3", "--lifespan=off"], "SIGTERM"),
        ("granian", ["--workers-kill-timeout=3"], "its server"),
        ("uwsgi", ["--threads=2", "--worker-reload-mercy=3"], "its server"),
    ],
)
def test_a_run_gets_what_the_server_allows_and_then_says_so(busy, cron, kind, arguments, cause):
    shop = busy(kind, *arguments)
    began = time.monotonic()
    shop.process.terminate()
    told_by, seconds = cut_off(shop, cron)
    assert told_by == cause and 1 <= seconds <= time.monotonic() - began + 1


def test_an_async_run_finishes_though_its_server_has_stopped_the_loop(serve, cron, sqlite_url):
    cron.schedule("pooled")
    shop = serve("granian without a lifespan", sqlite_url, workers=1, scheduler=PATIENT)
    assert shop.wait_for("pooled")["on_app_loop"]
    shop.stop()
    assert [run.status for run in cron.runs()] == ["succeeded"]


def test_without_a_server_to_end_it_a_worker_serves_until_its_run_ends(busy, cron):
    shop = busy("waitress")
    shop.process.terminate()
    shop.process.wait_for_output("will stop once its runs have ended")
    assert shop.visit()[0] == 200
    assert_it_finishes(shop, cron)
    assert shop.process.wait(60) == -signal.SIGTERM


def test_a_hung_run_does_not_keep_a_worker_from_being_recycled(busy, cron):
    shop = busy("sync", "--max-requests=5", drain=1)
    shop.start_traffic(visitors=1)
    told_by, seconds = cut_off(shop, cron)
    assert told_by == "its request limit" and seconds >= 1
    shop.stop_traffic()
    shop.release()
    cron.retry(cron.runs(status="crashed")[0].id)
    wait_until(lambda: shop.visit() and shop.journal("slow over"), interval=0.5)


def test_a_second_ctrl_c_ends_the_wait(busy, cron):
    shop = busy("uvicorn")
    shop.process.send_signal(signal.SIGINT)
    shop.process.wait_for_output("will stop once its runs have ended")
    shop.process.send_signal(signal.SIGINT)
    assert cut_off(shop, cron)[0] == "SIGINT"


def test_where_gunicorns_names_are_missing_runs_are_waited_for_at_exit(busy, cron, folder):
    (folder / "gunicorn.conf.py").write_text(
        "def post_fork(server, worker):\n    import gunicorn.workers.base as base\n    base.Worker = None\n"
    )
    shop = busy("sync")
    shop.process.terminate()
    shop.process.wait_for_output("will stop once its runs have ended")
    assert_it_finishes(shop, cron)


@kinds("sync", "asgi", UVICORN_WORKER, more=["gthread"])
def test_with_cron_start_a_run_finishes_after_a_reload(busy, cron, folder, kind):
    (folder / "gunicorn.conf.py").write_text(
        "def post_fork(server, worker):\n    import shop\n    shop.cron.start(0.1)\n"
    )
    shop = busy(kind, "--timeout=5", "--graceful-timeout=1", env={"SHOP_STARTS": "in post_fork"})
    shop.process.send_signal(signal.SIGHUP)
    shop.process.wait_for_output("will stop once its runs have ended")
    shop.start_traffic()
    serve_for(shop, 8)
    assert_it_finishes(shop, cron)


@kinds("uvicorn", "waitress", more=["granian", "uwsgi"])
def test_with_cron_start_a_run_finishes_when_its_server_stops(busy, cron, kind):
    arguments = ["--lazy-apps", "--enable-threads"] if kind == "uwsgi" else []
    shop = busy(kind, *arguments, env={"SHOP_STARTS": "on import"})
    shop.process.terminate()
    shop.process.wait_for_output("will stop once its runs have ended")
    assert_it_finishes(shop, cron)


@pytest.fixture
def program(spawn, folder, sqlite_url, shop_env):
    """Starts a program that calls cron.start(), and by default ends once the file `exit` exists."""
    start = "import os, time, shop\ndef wait():\n    while not os.path.exists('exit'):\n        time.sleep(0.02)\n"
    env = {**shop_env(sqlite_url, scheduler=PATIENT), "SHOP_STARTS": "on import"}
    return lambda then="wait()": Shop(spawn(["python", "-c", start + then], env=env, cwd=folder), 0, folder)


@pytest.mark.parametrize("number", [None, signal.SIGINT, signal.SIGTERM])
def test_a_program_that_called_cron_start_hands_its_run_over_as_it_ends(program, cron, folder, number):
    cron.schedule("newsletter", [5])
    shop = program()
    shop.wait_for("sent", 3)
    shop.process.send_signal(number) if number else (folder / "exit").touch()
    assert shop.process.wait(60) == -(number or 0)
    assert ([run.status for run in cron.runs()], len(cron.events())) == (["snoozed"], 1)


@pytest.mark.parametrize(
    "then",
    [
        "import threading; threading.Thread(target=lambda: (threading.main_thread().join(), go_on())).start()",
        "import asyncio, uvicorn; server = uvicorn.Server(uvicorn.Config(shop.asgi, port=0))\n"
        "server.main_loop = lambda: asyncio.sleep(0.5); server.run(); go_on()",
    ],
    ids=["main thread", "uvicorn"],
)
def test_passes_go_on_while_a_program_outlives_its_main_thread_or_server(program, then):
    shop = program(f"def go_on():\n    shop.cron.schedule('quick')\n    wait()\n{then}")
    shop.wait_for("quick")


def test_a_program_that_calls_stop_at_its_exit_waits_no_longer_than_that(program, cron):
    cron.schedule("slow", ["order 42"])
    shop = program("import atexit; atexit.register(shop.cron.stop, timeout=0); wait()")
    shop.wait_for("slow")
    (shop.folder / "exit").touch()
    assert shop.process.wait(60) == 0


def test_a_scheduler_that_is_started_again_after_close_still_finishes_its_run(program, cron):
    shop = program("shop.cron.close(); shop.cron.start(); shop.cron.schedule('slow', ['order 42']); wait()")
    shop.worker = shop.wait_for("slow")["pid"]
    shop.process.terminate()
    shop.process.wait_for_output("will stop once its runs have ended")
    assert_it_finishes(shop, cron)


def test_a_handler_that_passes_sigterm_on_still_ends_its_program_itself(program):
    shop = program(
        "import signal, sys\n"
        "before = signal.signal(signal.SIGTERM, lambda *args: (before(*args), time.sleep(1), sys.exit(7)))\n"
        "shop.note('ready'); wait()"
    )
    shop.wait_for("ready")
    shop.process.terminate()
    assert shop.process.wait(60) == 7


def test_a_run_that_is_cut_off_at_a_programs_exit_says_so(program, cron, folder):
    cron.schedule("slow", ["order 42"])
    shop = program()
    shop.worker = shop.wait_for("slow")["pid"]
    (folder / "exit").touch()
    store = services_of(cron).store
    wait_until(lambda: store.read(lambda session: session.execute(store.tables.leases.select()).one().stopping))
    shop.process.kill()
    assert cut_off(shop, cron)[0] == "its program"


@pytest.mark.parametrize(("command", "then"), [("work", signal.SIGKILL), ("tick", signal.SIGINT)])
def test_a_commands_run_that_is_cut_off_says_why(spawn, make_cron, folder, store_url, shop_env, command, then):
    cron = make_cron(store_url, **PATIENT)
    cron.schedule("slow", ["order 42"])
    process = spawn(["python", "-m", "scheduler", "--app", "shop", command], env=shop_env(store_url), cwd=folder)
    shop = Shop(process, 0, folder)
    shop.worker = shop.wait_for("slow")["pid"]
    process.terminate()
    process.wait_for_output("signal again")
    if then == signal.SIGKILL:
        store = services_of(cron).store
        wait_until(lambda: store.read(lambda session: session.execute(store.tables.leases.select()).one().stopping))
    process.send_signal(then)
    assert cut_off(shop, cron)[0] == "SIGTERM" + " and then a second signal, SIGINT" * (then == signal.SIGINT)
    assert process.wait(60) == -then
