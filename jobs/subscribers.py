"""Imports subscribers from a CSV file. A bad file imports nothing, and a retry goes on from the last batch."""

import hashlib
import json
import logging
from collections.abc import Mapping

import sqlalchemy as sa

from jobs import settings
from jobs.app import cron
from jobs.site import DEFAULT_LOCALE, fenced, open_site, subscribers
from jobs.subscriber_file import read_subscribers
from scheduler import Snooze, current_run

BATCH = 500
logger = logging.getLogger(__name__)


@cron.hook("subscribers_import", every="hourly", retries=2)
def import_subscribers() -> None:
    path = settings.subscribers_csv()
    if path == settings.DEFAULT_SUBSCRIBERS_CSV and not path.exists():
        return
    locales = read_subscribers(path)
    run, rows, added = current_run(), list(locales.items()), 0
    # A position means nothing in a file that has changed since.
    version, last = hashlib.sha256(json.dumps(rows).encode()).hexdigest(), run.last_checkpoint
    with open_site() as engine:
        for start in range(last["done"] if last and last["version"] == version else 0, len(rows), BATCH):
            if run.cancelled:  # Returning would count as a success if only the guard was in doubt.
                raise InterruptedError(f"stopped after {start} of {len(rows)} subscribers")
            done = min(start + BATCH, len(rows))
            with fenced(engine) as connection:
                added += save_subscribers(connection, dict(rows[start:done]))
            # After the commit, since the site's database need not be the store's. A batch is safe to repeat.
            run.checkpoint({"version": version, "done": done})
            run.progress(done, len(rows))
            if run.stopping and done < len(rows):
                raise Snooze(0)
    logger.info("%s lists %d subscribers, %d of them new", path, len(locales), added)


def save_subscribers(connection: sa.Connection, locales: Mapping[str, str | None]) -> int:
    """Returns how many were new. It removes nobody, and whoever has unsubscribed stays so."""
    listed = sa.select(subscribers).where(subscribers.c.email.in_(locales))
    known = {row.email: row.locale for row in connection.execute(listed)}
    new = []
    for email, locale in locales.items():
        if email not in known:
            new.append({"email": email, "locale": locale or DEFAULT_LOCALE})
        elif locale and locale != known[email]:
            connection.execute(subscribers.update().where(subscribers.c.email == email).values(locale=locale))
    if new:
        connection.execute(subscribers.insert(), new)
    return len(new)
