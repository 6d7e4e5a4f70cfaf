import os
from pathlib import Path

SECRET_KEY = os.environ.get("SECRET_KEY", "only for trying the example")
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "shop.urls"
STATIC_URL = "static/"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "scheduler.integrations.django",
    "shop",
]
MIDDLEWARE = [
    "scheduler.integrations.django.Middleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends." + os.environ.get("DB_ENGINE", "sqlite3"),
        "NAME": os.environ.get("DB_NAME", Path(__file__).parents[1] / "shop.db"),
        **{key: os.environ.get(f"DB_{key}", "") for key in ("USER", "PASSWORD", "HOST", "PORT")},
    }
}

TASKS = {"default": {"BACKEND": "scheduler.integrations.django.tasks.Backend"}}
HOOKCRON = {"SPAWN": os.environ.get("SPAWN"), "TOKEN": os.environ.get("CRON_TOKEN")}
