"""Sends each subscriber the day's edition, in their language, at most once."""

import logging
from collections.abc import Callable, Mapping
from datetime import date, timedelta
from email.message import EmailMessage
from email.utils import formatdate, make_msgid, parseaddr

import sqlalchemy as sa

from jobs import settings
from jobs.app import cron
from jobs.mail import NotSent, Undeliverable, open_outbox
from jobs.site import DEFAULT_LOCALE, deliveries, fenced, open_site, subscribers
from jobs.translations import published_texts
from scheduler import Snooze, current_run

Texts = Mapping[tuple[str, str], str]
logger = logging.getLogger(__name__)


@cron.hook("newsletter", crontab="0 7 * * *", expires="3h", retries=3, backoff="5m")
def send_newsletter() -> None:
    run = current_run()
    edition = run.due_at.date() + timedelta(days=run.missed)  # After an outage, due_at is the first day missed.
    # An edition is named by its day. A retry has a due time of its own, so the checkpoint keeps that name.
    edition = date.fromisoformat(run.last_checkpoint or edition.isoformat())
    run.checkpoint(edition.isoformat())
    served = sa.exists().where(deliveries.c.edition == edition, deliveries.c.email == subscribers.c.email)
    waiting = sa.select(subscribers).where(~subscribers.c.unsubscribed, ~served).order_by(subscribers.c.email)
    with open_site() as engine:
        with engine.connect() as connection:
            readers, texts = connection.execute(waiting).all(), published_texts(connection)
        if not readers:
            return
        failures = []
        with open_outbox() as send:
            for number, reader in enumerate(readers, 1):
                if run.cancelled:  # Returning would count as a success if only the guard was in doubt.
                    raise InterruptedError(f"stopped after {number - 1} of {len(readers)} messages")
                try:
                    _deliver(engine, send, edition, reader.email, _compose(texts, edition, reader.email, reader.locale))
                except NotSent as error:
                    failures.append(error)
                run.progress(number, len(readers))
                # No each() here: a retry must go back for the messages that failed, and deliveries knows which.
                if run.stopping and len(failures) < number < len(readers):
                    raise Snooze(0)
    if failures:
        raise NotSent(f"{len(failures)} of {len(readers)} messages were not sent; the first: {failures[0]}")


def _deliver(
    engine: sa.Engine, send: Callable[[EmailMessage], None], edition: date, email: str, message: EmailMessage
) -> None:
    # Mail cannot join a transaction. Recording it first means that a crash may lose one message, but repeats none.
    with fenced(engine) as connection:
        connection.execute(deliveries.insert().values(edition=edition, email=email))
    try:
        send(message)
    except Undeliverable as error:
        logger.warning("the newsletter was refused: %s", error)
    except NotSent:
        with engine.begin() as connection:
            connection.execute(deliveries.delete().where(deliveries.c.edition == edition, deliveries.c.email == email))
        raise


def _compose(texts: Texts, edition: date, email: str, locale: str) -> EmailMessage:
    def text(name: str) -> str:
        found = texts.get((locale, name)) or texts.get((DEFAULT_LOCALE, name))
        if not found:
            raise LookupError(f"no text {name!r} is published in {locale!r} or {DEFAULT_LOCALE!r}")
        return found

    message = EmailMessage()
    message["From"] = settings.sender()
    message["To"] = email
    message["Subject"] = " ".join([*text("newsletter.subject").split(), f"({edition})"])
    message["Date"] = formatdate()
    message["Message-ID"] = make_msgid(domain=parseaddr(settings.sender())[1].rpartition("@")[2])
    message.set_content(text("newsletter.body"), cte="quoted-printable")
    return message
