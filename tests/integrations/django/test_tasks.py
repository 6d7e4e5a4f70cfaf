"""The backend for Django's tasks, and the eager mode. They run on django.tasks or django-tasks, whichever is here."""

import re
import sys

import pytest

from tests.integrations.sites import Site, append, django_database, finish

SETTINGS = {"DJANGO_SETTINGS_MODULE": "task_settings"}


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_the_whole_interface(spawn, project, tmp_path, make_database, kind):
    output = finish(spawn([sys.executable, "check_tasks.py"], env=django_database(make_database(kind)) | SETTINGS))
    assert output.count("passed check_") == (tmp_path / "check_tasks.py").read_text().count("\ndef check_")


@pytest.mark.parametrize("runner", [["manage.py", "test", "shop.eager_tests"], ["-m", "pytest", "shop/eager_tests.py"]])
def test_the_eager_mode(spawn, project, runner):
    assert re.search("Ran 6 tests|6 passed", finish(spawn([sys.executable, *runner], env=SETTINGS)))


def test_visits_run_a_task_and_the_eager_mode_is_only_for_tests(spawn, project, tmp_path, make_cron):
    append(tmp_path / "shop/settings.py", "HOOKCRON = {'EAGER': True}")
    finish(spawn([sys.executable, "manage.py", "migrate"]))
    idle = Site(spawn, "gunicorn", "shop.wsgi", env={"HOOKCRON_DISABLE": "1"})
    page = idle.post("/orders", data={"item": "pen"}).json()["confirmation"]
    assert idle.get(page).json()["status"] == "READY"

    answer = Site(spawn, "gunicorn", "shop.wsgi").wait_for(page, lambda answer: answer["text"])

    assert answer == idle.get(page).json() == {"status": "SUCCESSFUL", "text": "Thank you for ordering a pen."}
    assert idle.get("/confirmations/nonsense").status_code == 404


def test_a_crash_fails_the_task_and_is_signalled(spawn, project, tmp_path):
    dies = """
        import os

        @task
        def dies():
            os._exit(9)
    """
    append(tmp_path / "shop/tasks.py", dies)
    finish(spawn([sys.executable, "check_crash.py"], env=SETTINGS))


def test_an_isolated_task_has_a_process_of_its_own(spawn, project, tmp_path):
    isolated = """
        import os

        @task(takes_context=True)
        @policies(isolate=True)
        def isolated(context, how):
            assert how != "raise"
            return os._exit(9) if how == "die" else [os.getpid(), context.task_result.id, Order.objects.count()]
    """
    append(tmp_path / "shop/tasks.py", isolated)
    finish(spawn([sys.executable, "check_isolation.py"], env=SETTINGS))


def test_a_site_without_the_backend_needs_no_task_interface_and_keeps_its_tasks_modules(spawn, project, tmp_path):
    append(tmp_path / "shop/settings.py", "del TASKS")
    source = """
        import sys, django
        sys.modules["django_tasks"] = None
        sys.path.insert(0, ".")
        django.setup()
        assert "shop.tasks" not in sys.modules
        import scheduler.integrations.django.tasks  # As Celery does for every app.
    """
    finish(spawn(source, env={"DJANGO_SETTINGS_MODULE": "shop.settings"}))


def test_an_old_django_tasks_is_refused_by_its_version(spawn, project, tmp_path):
    (tmp_path / "django_tasks.py").touch()
    (tmp_path / "django_tasks-0.9.0.dist-info").mkdir()
    (tmp_path / "django_tasks-0.9.0.dist-info/METADATA").write_text("Name: django-tasks\nVersion: 0.9.0\n")
    append(tmp_path / "shop/settings.py", "INSTALLED_APPS += ['django_tasks']")
    assert "0.12 or later, and 0.9.0 is installed" in finish(spawn([sys.executable, "manage.py", "check"]), 1)


def test_a_failed_task_is_one_event_in_sentry_though_django_logs_it_too(spawn, project, tmp_path):
    append(tmp_path / "task_settings.py", "INSTALLED_APPS += ['django_tasks'] if django.VERSION < (6,) else []")
    source = """
        import logging, sys, django, sentry_sdk
        from sentry_sdk.integrations.logging import LoggingIntegration

        events = []
        logged = [LoggingIntegration(event_level=logging.ERROR)]
        sentry_sdk.init(
            "http://key@127.0.0.1/1",
            transport=type("Kept", (sentry_sdk.Transport,), {"capture_envelope": lambda _, sent: events.append(sent)}),
            auto_enabling_integrations=False,
            integrations=logged,
        )
        sys.path.insert(0, ".")
        django.setup()
        from reusable.tasks import broken
        from scheduler.integrations.django import cron
        from scheduler.integrations.sentry import instrument

        instrument(cron)
        broken.enqueue()
        assert cron.run_due().failed == 1
        (event,) = filter(None, [envelope.get_event() for envelope in events])
        assert event["tags"]["hook"] == "reusable.tasks.broken"
    """
    finish(spawn(source, env=SETTINGS))
