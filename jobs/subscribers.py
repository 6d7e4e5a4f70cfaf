"""Imports subscribers from a CSV file: all of it or nothing, and safe to repeat."""

import logging
from collections.abc import Mapping

import sqlalchemy as sa

from jobs import settings
from jobs.app import cron
from jobs.site import DEFAULT_LOCALE, fenced, open_site, subscribers
from jobs.subscriber_file import read_subscribers

logger = logging.getLogger(__name__)


@cron.hook("subscribers_import", every="hourly")
def import_subscribers() -> None:
    path = settings.subscribers_csv()
    if path == settings.DEFAULT_SUBSCRIBERS_CSV and not path.exists():
        return
    locales = read_subscribers(path)
    with open_site() as engine, fenced(engine) as connection:
        added = save_subscribers(connection, locales)
    logger.info("%s lists %d subscribers, %d of them new", path, len(locales), added)


def save_subscribers(connection: sa.Connection, locales: Mapping[str, str | None]) -> int:
    """Returns how many were new. It removes nobody, and whoever has unsubscribed stays so."""
    known = {row.email: row.locale for row in connection.execute(sa.select(subscribers))}
    new = []
    for email, locale in locales.items():
        if email not in known:
            new.append({"email": email, "locale": locale or DEFAULT_LOCALE})
        elif locale and locale != known[email]:
            connection.execute(subscribers.update().where(subscribers.c.email == email).values(locale=locale))
    if new:
        connection.execute(subscribers.insert(), new)
    return len(new)
