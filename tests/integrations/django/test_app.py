"""The Django app: its settings, its command, its tests and its life in a server."""

import re
import signal
import sys

import pytest

from tests.integrations.sites import Site, append, django_database, finish


@pytest.fixture
def manage(spawn, project):
    return lambda *args, status=0, env=None: finish(spawn([sys.executable, "manage.py", *args], env=env), status)


def test_migrate_creates_no_store_and_the_command_line_is_whole(manage, spawn, tmp_path, make_cron):
    manage("migrate")
    assert [path.name for path in tmp_path.glob("*.db*")] == ["shop.db"]
    cron = make_cron(f"sqlite:///{tmp_path}/shop.hookcron.db")
    cron.schedule("order.remind", [1])

    assert "order.remind" in manage("hookcron", "tick", "-v", "--settings=shop.settings")

    assert [run.status for run in cron.runs("order.remind")] == ["succeeded"]
    assert "Usage: manage.py hookcron [OPTIONS] COMMAND" in manage("help", "hookcron")
    assert "--settings=its -- own" in manage("hookcron", "lock", "any", "--", "echo", "--settings=its", "--", "own")
    assert "leave --app out" in manage("hookcron", "--app=other", "tick", status=2)
    cron.schedule("order.remind", ["not a number"])
    finish(spawn([sys.executable, "use_call_command.py"], env={"DJANGO_SETTINGS_MODULE": "shop.settings"}))


def test_a_new_project_needs_no_app_and_its_mistakes_are_found_by_check(manage):
    output = manage("check", "--settings=fresh.settings", status=1)

    assert "the hooks are imported" in output
    assert "spawn must be 'thread' or 'process'" in output
    assert "HOOK_CRON is not read" in output


def test_wrong_settings_are_named_with_their_fix(spawn, project):
    finish(spawn([sys.executable, "try_wrong_settings.py"]))


@pytest.mark.parametrize("runner", [["python", "manage.py", "test"], ["pytest", "--ds=shop.settings", "shop/tests.py"]])
def test_the_projects_tests_spawn_nothing_and_leave_the_real_store_alone(manage, spawn, tmp_path, runner):
    append(tmp_path / "shop/settings.py", f"HOOKCRON = {{'URL': 'sqlite:///{tmp_path}/real.db'}}")
    append(tmp_path / "shop/hooks.py", "cron.schedule('while the apps load')")

    assert re.search("Ran 2 tests|2 passed", finish(spawn(runner)))

    assert not list(tmp_path.glob("*.db*"))


@pytest.mark.parametrize("lifespan", [False, True])
def test_under_asgi_a_hook_runs_on_the_servers_loop_and_is_drained(manage, spawn, tmp_path, make_cron, lifespan):
    append(tmp_path / "shop/hooks.py", "import shop.slow_hook")
    if lifespan:
        append(tmp_path / "shop/asgi.py", "from scheduler.integrations.django import with_lifespan")
        append(tmp_path / "shop/asgi.py", "application = with_lifespan(application)")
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
    append(tmp_path / "shop/settings.py", "ROOT_URLCONF = 'shop.sign_in_urls'")
    append(tmp_path / "shop/settings.py", "DATABASES['default']['ATOMIC_REQUESTS'] = True")
    append(tmp_path / "shop/settings.py", "HOOKCRON['PERMISSIONS'] = False")
    manage("migrate")
    cron = make_cron(f"sqlite:///{tmp_path}/shop.hookcron.db")
    event = cron.schedule("order.remind", [7], delay="1h")
    site, cancel = (
        Site(spawn, server, app, env={"CRON_TOKEN": "a rather long secret"}),
        f"/cron/events/{event.id}/cancel",
    )

    assert site.get("/cron/events").headers["Location"] == "/admin/login/?next=/cron/events"
    assert site.post(cancel, data={"back": "/events"}).headers["Location"] == "/admin/login/?next=/cron/events"
    assert site.get("/cron/events", headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert site.get("/cron/metrics", headers={"Authorization": "Bearer a rather long secret"}).status_code == 200
    site.get("/as/customer")
    assert site.get("/cron/events").status_code == 403

    site.get("/as/staff")
    assert cancel in site.get("/cron/events").text
    assert site.get("/cron/dashboard.css").headers["Content-Type"].startswith("text/css")
    assert site.post(cancel).status_code == 403
    assert cron.events("order.remind") == [event]
    assert site.post(cancel, data={"csrf": site.cookies["hookcron_csrf"]}).headers["Location"].startswith("/cron/")
    assert cron.events("order.remind") == []

    assert '<a href="/admin/">Site admin</a>' in site.get("/cron/").text
    assert site.post("/cron/sign-out").status_code == 403
    assert site.get("/cron/").status_code == 200
    site.post("/cron/sign-out", data={"csrf": site.cookies["hookcron_csrf"]})
    assert site.get("/cron/").status_code == 302


def test_only_a_test_run_switches_the_store(manage, spawn, tmp_path, make_cron):
    append(tmp_path / "shop/settings.py", "EMAIL_BACKEND = 'django.core.mail.backends.locmem.EmailBackend'")
    env = {"DJANGO_SETTINGS_MODULE": "shop.settings", "PYTEST_VERSION": None}
    finish(spawn([sys.executable, "live_site.py"], env=env))

    events = make_cron(f"sqlite:///{tmp_path}/shop.hookcron.db").events()
    assert {event.hook for event in events} - {"clear_sessions"} == {"on the live site"}


def test_permissions_to_view_and_to_operate(manage):
    assert "Ran 6 tests" in manage("test", "shop.permission_tests")
