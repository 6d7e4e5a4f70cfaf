"""`django_site.py STEP...` is a site on SQLite, whose store is at HOOKCRON_URL. It prints what each step finds."""

import os
import sys

import django
from django.conf import settings
from django.core.management import call_command
from django.db import transaction

settings.configure(
    INSTALLED_APPS=["scheduler.integrations.django"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}},
    TASKS={"default": {"BACKEND": "scheduler.integrations.django.tasks.Backend"}},
)
django.setup()

from django_tasks import task  # noqa: E402
from django_tasks.exceptions import TaskResultDoesNotExist  # noqa: E402

from scheduler.integrations.django import cron  # noqa: E402


@task
def greet(name):
    sys.stdout.write(f"ran {name}\n")  # In one piece, since tasks run side by side.
    return name


def migrate():
    call_command("migrate", verbosity=0)


def enqueue(name):
    with transaction.atomic():
        print(greet.enqueue(name).id)


def enqueue_and_die(name):
    with transaction.atomic():
        transaction.on_commit(lambda: os._exit(0))
        print(greet.enqueue(name).id, flush=True)


def result(result_id):
    try:
        print("result", greet.get_result(result_id).return_value)
    except TaskResultDoesNotExist:
        print("no result")


def tick():
    assert not cron.run_due().errors


for name, *arguments in map(str.split, sys.argv[1:]):
    globals()[name](*arguments)
