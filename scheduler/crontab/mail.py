"""A line's output, mailed through sendmail as cron does it."""

import os
import shutil
import socket
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from scheduler.errors import InvalidInput
from scheduler.system.logs import logger

_SENDMAIL_SECONDS = 30


def find_sendmail() -> str | None:
    return shutil.which("sendmail", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/usr/lib"]))


@dataclass(frozen=True)
class Mail:
    recipients: tuple[str, ...]
    sender: str | None
    user: str
    command: str
    is_html: bool
    asked_for: bool  # By MAILTO. Mail to the owner is dropped on a host that cannot send any.

    def send(self, output: str, exit_code: int) -> None:
        """A failure is logged, and leaves the run's outcome as it is."""
        if not output:
            return
        if (sendmail := find_sendmail()) is None:
            if self.asked_for:
                logger.warning("no mail was sent to %s: there is no sendmail", ", ".join(self.recipients))
            return
        argv = [sendmail, "-i", *(["-f", self.sender] if self.sender else []), *self.recipients]
        try:
            # Not pipes: a sendmail that delivers in the background would keep them open.
            subprocess.run(
                argv,
                input=self._message(output, exit_code),
                stdout=subprocess.DEVNULL,
                timeout=_SENDMAIL_SECONDS,
                check=True,
            )
        except (OSError, subprocess.SubprocessError) as error:
            logger.warning("no mail was sent to %s: %s", ", ".join(self.recipients), error)

    def _message(self, output: str, exit_code: int) -> bytes:
        from email.message import EmailMessage

        message = EmailMessage()
        command = " ".join(os.fsencode(self.command).decode(errors="replace").split())
        message["From"] = self.sender or f"{self.user} (Cron Daemon)"
        message["To"] = ", ".join(self.recipients)
        message["Subject"] = f"Cron <{self.user}@{socket.gethostname()}> {command}"
        message["Auto-Submitted"] = "auto-generated"
        message["X-Hookcron-Exit-Code"] = str(exit_code)
        message.set_content(output, subtype="html" if self.is_html else "plain")
        return message.as_bytes()


def mail_for(variables: Mapping[str, str], user: str, command: str) -> Mail | None:
    """None if MAILTO is empty."""
    listed = variables.get("MAILTO", user).split(",")
    recipients = tuple(_address(each, "MAILTO") for each in listed if each.strip())
    sender = _address(variables["MAILFROM"], "MAILFROM") if variables.get("MAILFROM") else None
    is_html = variables.get("CONTENT_TYPE", "").lower().startswith("text/html")
    return Mail(recipients, sender, user, command, is_html, "MAILTO" in variables) if recipients else None


def _address(text: str, variable: str) -> str:
    """sendmail would take some words for an option, a file or a program."""
    address = text.strip()
    if address.startswith(("-", "/")) or not address.isprintable() or any(each in address for each in ' |<>"();'):
        raise InvalidInput(f"{variable} holds {address!r}, which is no address: list bare addresses with commas")
    return address
