"""Settings from the environment. An empty variable counts as unset."""

import os
from pathlib import Path

import sqlalchemy as sa

from scheduler.store.connection.urls import parse_url

VAR = Path(__file__).parents[1] / "var"
DEFAULT_SUBSCRIBERS_CSV = VAR / "subscribers.csv"
DEFAULT_CRM = VAR / "crm"


def store_url() -> sa.URL:
    return _database("HOOKCRON_URL", "SITE_DATABASE_URL")


def site_url() -> sa.URL:
    return _database("SITE_DATABASE_URL", "HOOKCRON_URL")


def smtp_server() -> str:
    return _variable("SITE_SMTP_SERVER")


def sender() -> str:
    return _variable("SITE_MAIL_FROM") or "newsletter@example.com"


def maildir() -> Path:
    return Path(_variable("SITE_MAILDIR") or VAR / "mail")


def subscribers_csv() -> Path:
    return Path(_variable("SITE_SUBSCRIBERS_CSV") or DEFAULT_SUBSCRIBERS_CSV)


def crm_url() -> str:
    return _variable("SITE_CRM_URL").rstrip("/") or DEFAULT_CRM.as_uri()


def _database(own: str, other: str) -> sa.URL:
    """The site and the store share a database unless each is given one, as only then is a fence atomic."""
    return parse_url(_variable(own) or _variable(other) or sa.URL.create("sqlite", database=str(VAR / "site.db")))


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()
