"""Hands messages to an SMTP server or, when none is set, to a Maildir."""

import mailbox
import smtplib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from email.message import EmailMessage
from functools import partial

from jobs import settings


class NotSent(Exception):
    """The message certainly did not leave, and may on another try."""


class Undeliverable(Exception):
    """The server refuses this recipient for good."""


@contextmanager
def open_outbox() -> Iterator[Callable[[EmailMessage], None]]:
    """Gives a function that sends. After any other error than the two above, the message may have left."""
    if address := settings.smtp_server():
        with smtplib.SMTP(address, timeout=30) as server:
            server.ehlo_or_helo_if_needed()
            yield partial(_send, server)
    else:
        for folder in ("tmp", "new", "cur"):
            (settings.maildir() / folder).mkdir(parents=True, exist_ok=True)
        yield partial(_save, mailbox.Maildir(settings.maildir()))


def _send(server: smtplib.SMTP, message: EmailMessage) -> None:
    if server.sock is None:
        raise NotSent("the server has closed the connection")
    try:
        server.send_message(message)
    except smtplib.SMTPRecipientsRefused as error:
        [(code, _)] = error.recipients.values()
        raise (Undeliverable if code >= 500 else NotSent)(error) from error
    except smtplib.SMTPResponseException as error:
        raise NotSent(error) from error


def _save(maildir: mailbox.Maildir, message: EmailMessage) -> None:
    try:
        maildir.add(message)
    except OSError as error:
        raise NotSent(error) from error
