import django
from shop import settings
from shop.settings import *  # noqa: F403

INSTALLED_APPS = [*settings.INSTALLED_APPS, "reusable"]
OURS = settings.TASKS["default"]["BACKEND"]
TASKS = {
    "default": {
        "BACKEND": OURS,
        "QUEUES": ["default", "mail"],
        "OPTIONS": {"POLICIES": {"reusable.tasks.flaky": {"retries": 2, "backoff": 0}}},
    },
    "any queue": {"BACKEND": OURS, "QUEUES": []},
    "immediate": {
        "BACKEND": f"{'django.tasks' if django.VERSION >= (6,) else 'django_tasks'}.backends.immediate.ImmediateBackend"
    },
}
ROOT_URLCONF = "shop.beside_a_view"
