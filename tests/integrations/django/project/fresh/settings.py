"""A project with no app of its own, and two mistakes."""

SECRET_KEY = "not secret"
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3"}}
INSTALLED_APPS = ["scheduler.integrations.django"]
ROOT_URLCONF = "fresh.urls"
HOOKCRON = {"SPAWN": "proces"}
HOOK_CRON = {}
