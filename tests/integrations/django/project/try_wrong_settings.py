"""Sets Django up with one wrong setting after another, each in a child process."""

import os

import django
from django.conf import settings

from scheduler import ConfigurationError
from scheduler.integrations.django import Middleware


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
