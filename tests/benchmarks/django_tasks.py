"""A drain of Django tasks that make one query and return a value, beside django-tasks-db's worker."""

import sys
import time
from functools import partial
from importlib import import_module
from importlib.util import find_spec

from sqlalchemy import make_url

from tests.benchmarks.measuring import databases, heading, interleave, python, ratio, row, spread

# The backend, its app, the command that drains, and how many tasks take it a second or two.
CONTENDERS = {
    "hookcron": ("scheduler.integrations.django.tasks.Backend", "scheduler.integrations.django", "hookcron tick", 2000),
    "django-tasks-db": (
        "django_tasks_db.DatabaseBackend",
        "django_tasks_db",
        "db_worker --batch --no-startup-delay",
        100,
    ),
}
done = []


def tasks(stores, rounds):
    heading("Store", "Backend", "Tasks a second", "hookcron's rate over it")
    for store in stores:
        with databases(store) as new:
            rates = interleave(rounds, {name: partial(_rate, name, new) for name in CONTENDERS})
        for name, values in rates.items():
            row(store, name, spread(values), "" if name == "hookcron" else ratio(rates["hookcron"], values))


def _rate(name, new_database):
    return float(python("-m", __name__, name, new_database()).split()[-1])


def look_up(number):
    from django.contrib.contenttypes.models import ContentType

    done.append(number)
    return {"number": number, "known": ContentType.objects.filter(id=number).exists()}


def drain(name, url):
    global look_up  # django-tasks-db imports the task by this name.
    import django
    from django.conf import settings
    from django.core.management import call_command, get_commands, load_command_class
    from django.db import transaction

    backend, app, command, count = CONTENDERS[name]
    database = {
        "NAME": url.database,
        "USER": url.username,
        "PASSWORD": url.password,
        "HOST": url.host,
        "PORT": url.port,
    }
    database = {key: value or "" for key, value in database.items()}
    if url.get_backend_name() == "mysql" and not find_spec("MySQLdb"):
        import_module("pymysql").install_as_MySQLdb()
    settings.configure(
        INSTALLED_APPS=["django.contrib.contenttypes", app],
        TASKS={"default": {"BACKEND": backend}},
        DATABASES={
            "default": {
                "ENGINE": "django.db.backends." + url.get_backend_name().replace("sqlite", "sqlite3"),
                **database,
            }
        },
    )
    django.setup()
    call_command("migrate", verbosity=0)
    look_up = import_module("django.tasks" if django.VERSION >= (6,) else "django_tasks").task(look_up)
    with transaction.atomic():
        results = [look_up.enqueue(number) for number in range(count)]
    command, *arguments = command.split()
    worker = load_command_class(get_commands()[command], command)

    began = time.perf_counter()
    call_command(worker, *arguments, verbosity=0)
    seconds = time.perf_counter() - began

    results[-1].refresh()
    assert sorted(done) == list(range(count)) and results[-1].return_value["number"] == count - 1
    print(count / seconds)


if __name__ == "__main__":
    drain(sys.argv[1], make_url(sys.argv[2]))
