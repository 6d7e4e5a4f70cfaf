"""The Django app: its settings, its command, its tests and its life in a server."""

import re
import signal
import sys

import pytest

from tests.integrations.sites import Site, append, copy_example, django_database, finish


@pytest.fixture
def manage(spawn, tmp_path):
    copy_example("django_site", tmp_path)
    return lambda *args, status=0, env=None: finish(spawn([sys.executable, "manage.py", *args], env=env), status)


def test_migrate_creates_no_store_and_the_command_line_is_whole(manage, spawn, tmp_path, make_cron):
    manage("migrate", "shop")
    assert [path.name for path in tmp_path.glob("*.db*")] == ["shop.db"]
    cron = make_cron(f"sqlite:///{tmp_path}/shop.hookcron.db")
    cron.schedule("order.remind", [1])

    assert "order.remind" in manage("hookcron", "tick", "-v", "--settings=shop.settings")

    assert [run.status for run in cron.runs("order.remind")] == ["succeeded"]
    assert "Usage: manage.py hookcron [OPTIONS] COMMAND" in manage("help", "hookcron")
    assert "--settings=its -- own" in manage("hookcron", "lock", "any", "--", "echo", "--settings=its", "--", "own")
    assert "leave --app out" in manage("hookcron", "--app=other", "tick", status=2)
    cron.schedule("order.remind", ["not a number"])
    source = """
        import django, io, pytest
        from django.core.management import CommandError, call_command
        django.setup()
        call_command("hookcron", "tick", "--help", stdout=(out := io.StringIO()))
        assert "Run what is due" in out.getvalue()
        pytest.raises(CommandError, call_command, "hookcron", "tick").match("status 1")
        pytest.raises(CommandError, call_command, "hookcron", "tock").match("No such command")
    """
    finish(spawn(source, env={"DJANGO_SETTINGS_MODULE": "shop.settings"}))


def test_a_new_project_needs_no_app_and_its_slips_are_found_by_check(spawn, tmp_path):
    finish(spawn([sys.executable, "-m", "django", "startproject", "fresh", "."]))
    append(tmp_path / "fresh/hooks.py", "print('the hooks are imported')")
    source = """
        INSTALLED_APPS = ["scheduler.integrations.django"]
        ROOT_URLCONF = "fresh.no_urls"
        HOOKCRON = {"SPAWN": "proces"}
        HOOK_CRON = {}
    """
    append(tmp_path / "fresh/settings.py", source)
    append(tmp_path / "fresh/no_urls.py", "urlpatterns = []")

    output = finish(spawn([sys.executable, "manage.py", "check"]), 1)

    assert "the hooks are imported" in output
    assert "spawn must be 'thread' or 'process'" in output
    assert "HOOK_CRON is not read" in output


def test_wrong_settings_are_named_with_their_fix(spawn):
    source = """
        import os, django
        from django.conf import settings
        from scheduler import ConfigurationError
        from scheduler.integrations.django import Middleware, cron

        def refuses(message, set_up=True, **changes):
            if child := os.fork():
                assert os.waitpid(child, 0)[1] == 0, message
                return
            databases = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}}
            settings.configure(**{"INSTALLED_APPS": ["scheduler.integrations.django"], "DATABASES": databases} | changes)
            try:
                if set_up:
                    django.setup()
                Middleware(print)
            except ConfigurationError as error:
                print(error, flush=True)
                os._exit(message not in str(error))
            os._exit(1)

        refuses('HOOKCRON["SPWAN"] is not a setting: did you mean HOOKCRON["SPAWN"]?', HOOKCRON={"SPWAN": "thread"})
        refuses("the settings are CLOCK, COMMAND", HOOKCRON={"XYZZY": 1})
        refuses("must be a dict", HOOKCRON="sqlite:///a.db")
        refuses('write HOOKCRON = {"URL": ...}', HOOKCRON_URL="sqlite:///a.db")
        refuses("in the setting HOOKCRON, threads must be", HOOKCRON={"threads": 0})
        refuses("in the setting HOOKCRON, spawn must be", HOOKCRON={"SPAWN": "fork"})
        refuses("DATABASES has only default", HOOKCRON={"DATABASE": "cron"})
        refuses("DATABASES has only default", HOOKCRON={"DATABASE": ["default"]})
        refuses("HOOKCRON_DISABLE=1 in the environment", HOOKCRON_DISABLE=True)
        refuses("a child cannot import settings", HOOKCRON={"SPAWN": "process"})
        refuses("cannot hold the store", DATABASES={})
        refuses("no file", DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}})
        refuses("to INSTALLED_APPS", INSTALLED_APPS=[])
        refuses("use manage.py hookcron", set_up=False)
    """  # noqa: E501
    finish(spawn(source))


@pytest.mark.parametrize("runner", [["python", "manage.py", "test"], ["pytest", "--ds=shop.settings", "shop/tests.py"]])
def test_the_projects_tests_spawn_nothing_and_leave_the_real_store_alone(manage, spawn, tmp_path, runner):
    append(tmp_path / "shop/settings.py", f"HOOKCRON = {{'URL': 'sqlite:///{tmp_path}/real.db'}}")
    append(tmp_path / "shop/hooks.py", "cron.schedule('while the apps load')")
    source = """
        import threading
        from django.test import TestCase, TransactionTestCase
        from scheduler.integrations.django import cron
        from shop.models import Order

        class Scheduling(TestCase):
            def test_in_a_test_case(self):
                assert cron.schedule("at once").id
                with self.captureOnCommitCallbacks(execute=True):
                    self.client.post("/orders", {"delay": "0s"})
                assert cron.cancel("order.remind") == 1
                assert not cron.events("clear_sessions")
                assert not [thread for thread in threading.enumerate() if thread.name.startswith("hookcron")]

        class Running(TransactionTestCase):
            def test_a_pass_on_request(self):
                self.client.post("/orders", {"delay": "0s"})
                assert cron.run_due().succeeded == 1
                assert Order.objects.get().reminders == 1
    """
    append(tmp_path / "shop/tests.py", source)

    assert re.search("Ran 2 tests|2 passed", finish(spawn(runner)))

    assert not list(tmp_path.glob("*.db*"))


def test_under_asgi_a_hook_runs_on_the_servers_loop_and_is_drained(manage, spawn, tmp_path, make_cron):
    source = """
        import asyncio, threading
        from scheduler.app import services_of

        @cron.hook(every="1h")
        async def slow():
            print("on the main thread:", threading.current_thread() is threading.main_thread())
            while not services_of(cron).dispatcher.stopped:
                await asyncio.sleep(0.02)
            await Order.objects.acreate()
    """
    append(tmp_path / "shop/hooks.py", source)
    append(tmp_path / "shop/settings.py", "HOOKCRON = {'DRAIN': '1m'}")
    manage("migrate", "shop")
    site = Site(spawn, "uvicorn", "shop.asgi:application")
    site.process.wait_for_output("on the main thread: True")

    site.process.send_signal(signal.SIGTERM)
    site.process.wait(60)

    assert [run.status for run in make_cron(f"sqlite:///{tmp_path}/shop.hookcron.db").runs()] == ["succeeded"]


def test_the_scheduler_and_its_jobs_outlive_a_restart_of_mysql(manage, spawn, tmp_path, make_database, mariadb):
    env = django_database(make_database("mariadb"))
    append(tmp_path / "shop/settings.py", "DATABASES['default'].update(CONN_MAX_AGE=None, CONN_HEALTH_CHECKS=True)")
    manage("migrate", "shop", env=env)
    site = Site(spawn, "gunicorn", "shop.wsgi", env=env)
    site.post("/orders", data={"delay": "0s"})
    site.wait_for("/orders", lambda orders: orders[0]["reminders"])

    mariadb.stop()
    assert site.get("/nothing").status_code == 404
    mariadb.start()

    site.post("/orders", data={"delay": "0s"})
    orders = site.wait_for("/orders", lambda orders: orders[1]["reminders"])
    assert [order["reminders"] for order in orders] == [1, 1]


@pytest.mark.parametrize(("server", "app"), [("gunicorn", "shop.wsgi"), ("uvicorn", "shop.asgi:application")])
def test_the_dashboard_is_for_staff(manage, spawn, tmp_path, make_cron, server, app):
    source = """
        from django.contrib.auth import login, models
        from django.http import HttpResponse

        def enter(request, name):
            login(request, models.User.objects.create(username=name, is_staff=name == "staff"))
            return HttpResponse()

        urlpatterns.append(path("as/<name>", enter))
    """
    append(tmp_path / "shop/urls.py", source)
    append(tmp_path / "shop/settings.py", "DATABASES['default']['ATOMIC_REQUESTS'] = True")
    manage("migrate")
    cron = make_cron(f"sqlite:///{tmp_path}/shop.hookcron.db")
    event = cron.schedule("order.remind", [7], delay="1h")
    site, cancel = Site(spawn, server, app, env={"CRON_TOKEN": "a long secret"}), f"/cron/events/{event.id}/cancel"

    assert site.get("/cron/events").headers["Location"] == "/admin/login/?next=/cron/events"
    assert site.post(cancel).status_code == 302
    assert site.get("/cron/events", headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert site.get("/cron/metrics", headers={"Authorization": "Bearer a long secret"}).status_code == 200
    site.get("/as/customer")
    assert site.get("/cron/events").status_code == 403

    site.get("/as/staff")
    assert cancel in site.get("/cron/events").text
    assert site.get("/cron/dashboard.css").headers["Content-Type"].startswith("text/css")
    assert site.post(cancel).status_code == 403
    assert cron.events("order.remind") == [event]
    assert site.post(cancel, data={"csrf": site.cookies["hookcron_csrf"]}).headers["Location"].startswith("/cron/")
    assert cron.events("order.remind") == []


def test_only_a_test_run_switches_the_store(manage, spawn, tmp_path, make_cron):
    append(tmp_path / "shop/settings.py", "EMAIL_BACKEND = 'django.core.mail.backends.locmem.EmailBackend'")
    source = """
        import django, django.test.utils, pytest_django
        from django.core.mail import send_mail
        from scheduler.integrations.django import Middleware, cron

        django.setup()
        send_mail("Hello", "", "shop@example.com", ["customer@example.com"])
        cron.schedule("on the live site")
        Middleware(print)
        django.test.utils.setup_test_environment()  # As every runner does.
        cron.schedule("in a test")
    """
    finish(spawn(source, env={"DJANGO_SETTINGS_MODULE": "shop.settings", "PYTEST_VERSION": None}))

    events = make_cron(f"sqlite:///{tmp_path}/shop.hookcron.db").events()
    assert {event.hook for event in events} - {"clear_sessions"} == {"on the live site"}
