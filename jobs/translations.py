"""Publishes changed translations, a batch at a time.

A batch is read, then written. Were two copies to overlap, the slower would write what it read over newer
text. Nothing here prevents that: the guard and the fence do.
"""

import logging
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from jobs.app import cron
from jobs.site import fenced, open_site, published, translations
from scheduler import current_run

BATCH_SIZE = 100

Batch = list[dict[str, Any]]
logger = logging.getLogger(__name__)


@cron.hook("site_i18n_resync_batch", every="hourly", timeout="20m")
def resync() -> None:
    with open_site() as engine:
        for batch in current_run().each(changed_batches(engine), key=lambda batch: batch[-1]["id"]):
            with fenced(engine) as connection:
                publish(connection, batch)
            logger.info("published %d translations", len(batch))


def changed_batches(engine: sa.Engine) -> Iterator[Batch]:
    current = sa.exists().where(published.c.id == translations.c.id, published.c.revision == translations.c.revision)
    changed = sa.select(translations).where(~current).order_by(translations.c.id).limit(BATCH_SIZE)
    page = changed
    while True:
        with engine.connect() as connection:
            batch = [dict(row) for row in connection.execute(page).mappings()]
        if not batch:
            return
        yield batch
        page = changed.where(translations.c.id > batch[-1]["id"])


def publish(connection: sa.Connection, batch: Batch) -> None:
    connection.execute(published.delete().where(published.c.id.in_([row["id"] for row in batch])))
    connection.execute(published.insert(), batch)


def save_translation(connection: sa.Connection, locale: str, name: str, text: str) -> None:
    """What the site does when a translator saves."""
    edit = translations.update().where(translations.c.locale == locale, translations.c.name == name)
    if not connection.execute(edit.values(text=text, revision=translations.c.revision + 1)).rowcount:
        connection.execute(translations.insert().values(locale=locale, name=name, text=text, revision=1))


def published_texts(connection: sa.Connection) -> dict[tuple[str, str], str]:
    """What readers see, by locale and name."""
    return {(row.locale, row.name): row.text for row in connection.execute(sa.select(published))}
