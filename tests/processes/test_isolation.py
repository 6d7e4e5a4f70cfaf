"""``isolate=True``: the child process has what a thread has, and its death is its own."""

import functools
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from scheduler import InvalidInput, current_run
from scheduler.testing import hookcron as hookcron
from tests.cli.commands import write_app
from tests.integrations.sites import Site, append, copy_example, finish
from tests.processes.families import ended_run
from tests.support.waiting import wait_until


@pytest.fixture
def tick(cron, sqlite_url, spawn, tmp_path):
    def tick(source, *hooks, status=0, **settings):
        write_app(tmp_path, sqlite_url, source, **settings)
        for hook in hooks:
            cron.schedule(hook)
        return finish(spawn(["hookcron", "tick"]), status)

    return tick


def describe(*args, **kwargs):
    run = current_run()
    run.fence()
    return [os.getpid(), args, kwargs, run.id, run.hook, run.key, run.attempt, run.due_at.isoformat(), run.cancelled]


def test_the_child_knows_its_run_even_with_no_app_to_import(cron):
    cron.hook("job", isolate=True, keep_result=True)(describe)
    event = cron.schedule("job", ["é"], {"n": 1}, key="k")
    cron.run_due()
    (run,) = cron.runs()
    assert (run.status, run.error, run.exit_code) == ("succeeded", None, 0)
    assert run.result[0] != os.getpid()
    assert run.result[1:] == [["é"], {"n": 1}, run.id, "job", "k", 1, event.due_at.isoformat(), False]


def test_each_way_to_die_fails_that_run_alone_and_is_named(cron, tick):
    source = """
        import ctypes, os, resource
        from scheduler import Snooze
        @cron.hook(isolate=True)
        def segfault():
            print("before")
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        @cron.hook(isolate=True)
        def killed(): os.kill(os.getpid(), 9)
        @cron.hook(isolate=True)
        def vanishes(): os._exit(0)
        @cron.hook(isolate=True)
        async def raises(): raise ValueError("bad row")
        @cron.hook(isolate=True)
        def snoozes(): raise Snooze("1h")
        @cron.hook()
        def bystander(): pass
    """
    log = tick(source, "segfault", "killed", "vanishes", "raises", "snoozes", "bystander", status=1)
    runs = {run.hook: run for run in cron.runs()}
    assert {name: run.status for name, run in runs.items() if run.status != "failed"} == {
        "snoozes": "snoozed",
        "bystander": "succeeded",
    }
    assert "killed by SIGSEGV" in runs["segfault"].error
    assert runs["segfault"].output.startswith("before\n") and "in segfault" in runs["segfault"].output
    assert "SIGKILL" in runs["killed"].error and runs["killed"].exit_code == 137
    assert "before its callbacks had returned" in runs["vanishes"].error
    assert "ValueError: bad row" in runs["raises"].error and "ValueError: bad row" in log


@pytest.mark.parametrize(
    ("body", "grace", "output"),
    [
        ("def job():\n  try: ready(); time.sleep(100)\n  finally: print('finally')", 60, "finally\n"),
        ("def job():\n  while not current_run().cancelled: ready()\n  print('told')", 60, "told\n"),
        (
            "async def job():\n  try: await asyncio.sleep(0.3); ready(); await asyncio.sleep(100)\n"
            "  except asyncio.CancelledError: print('cancelled')",
            60,
            "cancelled\n",
        ),
        ("def job():\n  signal.signal(15, signal.SIG_IGN); ready(); sum(range(10**15))", 0.5, ""),
    ],
    ids=["plain", "watchful", "async", "holds the GIL"],
)
def test_how_a_callback_is_stopped(cron, sqlite_url, spawn, tmp_path, body, grace, output):
    opening = (
        "import asyncio, signal, time\nfrom scheduler import current_run\nready = lambda: open('ready', 'w').close()"
    )
    write_app(tmp_path, sqlite_url, f"{opening}\n@cron.hook(isolate=True)\n{body}", grace=grace)
    cron.schedule("job")
    spawn(["hookcron", "tick"])
    wait_until((tmp_path / "ready").exists)
    cron.cancel_run(cron.runs()[0].id)
    run = ended_run(cron)
    assert (run.status, run.output or "") == ("cancelled", output)


def test_logs_reach_the_workers_handlers_once_and_a_poller_does_not_start_in_the_child(
    cron, sqlite_url, spawn, tmp_path
):
    source = """
        import logging, threading
        from scheduler import RunLogFilter
        logging.basicConfig(format="%(hook)s %(run_id)s %(name)s: %(message)s", filename="log")
        logging.root.handlers[0].addFilter(RunLogFilter())
        cron.start()
        @cron.hook(isolate=True)
        def job():
            assert threading.active_count() == 1
            logging.getLogger("shop").info("sold %d%%", 5)
            logging.getLogger("shop").debug("too fine")
    """
    write_app(tmp_path, sqlite_url, source)
    spawn(
        """
        import logging, time, jobs
        logging.getLogger("shop").setLevel("INFO")
        jobs.cron.schedule("job")
        time.sleep(99)
    """
    )
    run = ended_run(cron)
    assert run.error is None
    assert (tmp_path / "log").read_text() == f"job {run.id} shop: sold 5%\n"


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_fences_checkpoints_and_progress_outlast_a_killed_child(make_cron, make_database, spawn, tmp_path, kind):
    source = """
        import os, sqlalchemy as sa
        from scheduler import current_run
        from scheduler.app import services_of
        engine = sa.create_engine(services_of(cron).store.database.url)
        @cron.hook(isolate=True, retries=1, backoff=0, keep_result=True)
        def job():
            run = current_run()
            with engine.begin() as connection:
                run.fence(connection)
                run.checkpoint((run.last_checkpoint or 0) + 1, connection=connection)
            if run.attempt == 1:
                os.kill(os.getpid(), 9)
            run.progress(2, 2, "done")
            return run.last_checkpoint
    """
    write_app(tmp_path, url := make_database(kind), source)
    event = (cron := make_cron(url)).schedule("job")
    spawn(["hookcron", "work", "--interval=0.1s"])
    run = cron.outcome(event, wait=60)
    assert (run.status, run.attempt, run.result, run.progress.message) == ("succeeded", 2, 2, "done")


def test_a_wrapped_callback_runs_as_it_was_registered(cron, tick, tmp_path):
    (tmp_path / "library.py").write_text("def job(): print('job')")
    source = """
        import functools, library
        @cron.hook("job", isolate=True)
        @functools.wraps(library.job)
        def wrapper():
            print("wrapper")
            library.job()
    """
    tick(source, "job")
    assert cron.runs()[0].output == "wrapper\njob\n"


@pytest.mark.parametrize(
    ("change", "reason"),
    [("raise ImportError('no libfoo')", "no libfoo"), ("cron = Scheduler('sqlite:///other.db')", "uses the store at")],
)
def test_an_app_that_the_child_cannot_load_fails_the_run_with_the_reason(cron, tick, change, reason):
    source = f"""
        import os
        if os.environ.get("IMPORTED"): {change}
        os.environ["IMPORTED"] = "1"
        @cron.hook(isolate=True)
        def job(): pass
    """
    tick(source, "job", status=1)
    assert "could not load the hook" in cron.runs()[0].error and reason in cron.runs()[0].error


def test_a_callback_that_no_child_could_import_is_refused(cron):
    def inner(): ...

    script = {"__name__": "__main__"}
    exec("def job(): ...", script)
    for callback, reason in [
        (inner, "inside a function"),
        (lambda: None, "a lambda"),
        (functools.partial(describe), "a partial"),
        (cron.run_due, "method of an object"),
        (script["job"], "script that was started"),
    ]:
        with pytest.raises(InvalidInput, match=reason):
            cron.hook("job", isolate=True)(callback)
    cron.hook("job", isolate=True)(describe)
    with pytest.raises(InvalidInput, match="inside a function"):
        cron.hook("job")(inner)


def test_django_is_set_up_in_the_child_but_its_tests_use_a_thread(make_cron, spawn, tmp_path):
    copy_example("django_site", tmp_path)
    source = """
        import os
        from django.contrib.auth import get_user_model
        @cron.hook(isolate=True, keep_result=True)
        def count():
            return [os.getpid(), get_user_model().objects.count()]
    """
    append(tmp_path / "shop/hooks.py", source)
    test = """
        import os
        from django.test import TransactionTestCase
        from shop.hooks import cron
        class Hooks(TransactionTestCase):
            def test_count(self):
                cron.schedule("count")
                cron.run_due()
                self.assertEqual(cron.runs("count")[0].result, [os.getpid(), 0])
    """
    append(tmp_path / "shop/tests.py", test)
    finish(spawn([sys.executable, "manage.py", "migrate"]))
    cron = make_cron(f"sqlite:///{tmp_path}/shop.hookcron.db")
    cron.schedule("count")
    finish(worker := spawn([sys.executable, "manage.py", "hookcron", "tick"]))
    pid, users = cron.runs("count")[0].result
    assert (pid != worker.pid, users) == (True, 0)
    assert "Ran 1 test" in finish(spawn([sys.executable, "manage.py", "test"]))


@pytest.mark.parametrize("trigger", ["command", "request"])
def test_flask_is_set_up_in_the_child(make_cron, spawn, tmp_path, trigger):
    copy_example("flask_site", tmp_path)
    source = """
        @cron.hook(isolate=True)
        def job():
            print(current_app.config["SITE_NAME"], db.session.scalar(db.select(1)))
        def named(name):
            app = create_app()
            app.config["SITE_NAME"] = name
            return app
    """
    append(tmp_path / "app.py", source)
    append(tmp_path / "wsgi.py", "import app; application = app.named('the guild')")
    (tmp_path / "instance").mkdir()
    cron = make_cron(f"sqlite:///{tmp_path}/instance/hookcron.db")
    cron.schedule("job")
    if trigger == "command":
        finish(spawn(["flask", "--app", "app:named('the guild')", "hookcron", "tick"]))
    else:
        Site(spawn, "gunicorn", "wsgi:application")
    run = ended_run(cron)
    assert (run.error, run.output) == (None, "the guild 1\n")


def test_the_test_kit_runs_an_isolated_hook_in_a_thread(cron, hookcron):
    cron.hook("job", isolate=True, keep_result=True)(describe)
    sandbox = hookcron(cron)
    cron.schedule("job")
    assert sandbox.run_due()[0].result[0] == os.getpid()


def hold_the_gil():
    sum(range(10**15))


def test_a_timeout_ends_a_call_that_holds_the_gil(cron):
    cron.hook("job", isolate=True, timeout=2)(hold_the_gil)
    cron.schedule("job")
    summary = cron.run_due()
    assert (summary.timed_out, list(summary.stuck)) == (1, [])
    assert "killed by SIG" in cron.runs()[0].error


def fail():
    raise ValueError("bad row")


@pytest.mark.parametrize("kind", ["command", "isolated"])
def test_a_failed_process_alerts_and_pings(cron, kind):
    paths, alerts = [], []

    class Monitor(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path.partition("?")[0])
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Monitor) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        cron.hook("alert")(lambda run_id: alerts.append(run_id))
        policies = {"on_failure": "alert", "ping": f"http://127.0.0.1:{server.server_port}/id"}
        if kind == "command":
            cron.command("job", "false", **policies)
        else:
            cron.hook("job", isolate=True, **policies)(fail)
        event = cron.schedule("job")
        wait_until(lambda: cron.run_due() and alerts and len(paths) == 2)
        server.shutdown()
    run = cron.outcome(event)
    assert (alerts, paths, run.exit_code) == ([run.id], ["/id/start", "/id/fail"], 1)
    assert kind == "command" or "bad row" in run.error


def test_a_fork_of_the_worker_does_not_keep_the_child_from_starting(cron, tick):
    """Another hook may fork at any moment, and its child then has the pipe that carries the request."""
    source = """
        import os, sys, time
        def fork(event, args):
            if event == "subprocess.Popen" and "supervisor.py" in str(args[1]) and not os.fork():
                os.closerange(0, 3)
                parent = os.getppid()
                while os.getppid() == parent:
                    time.sleep(0.05)
                os._exit(0)
        sys.addaudithook(fork)
        @cron.hook(isolate=True, timeout=20)
        def job(): pass
    """
    tick(source, "job")
    assert cron.runs()[0].status == "succeeded"
