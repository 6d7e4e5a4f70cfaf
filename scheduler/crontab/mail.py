"""A line's output, mailed through sendmail as cron does it."""

import os
import re
import shutil
import socket
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from string import Template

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
    only_failures: bool
    unusable: tuple[str, ...]  # What was left out of the recipients and the sender.

    def send(self, output: str, exit_code: int) -> None:
        """A failure is logged, and leaves the run's outcome as it is."""
        if not output or (self.only_failures and exit_code == 0):
            return
        for setting in self.unusable:
            logger.warning("%s, which is no address, so a line's mail goes without it", setting)
        if not self.recipients:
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


def mail_for(env: Mapping[str, str], command: str, *, only_failures: bool) -> Mail:
    """``env`` is the line's environment. As in cronie, an address may use its variables."""
    user, unusable = env["LOGNAME"], list[str]()

    def addresses(variable: str, default: str) -> tuple[str, ...]:
        listed = [each.strip() for each in Template(env.get(variable, default)).safe_substitute(env).split(",")]
        unusable.extend(f"{variable} holds {each!r}" for each in listed if not _is_usable(each))
        return tuple(each for each in listed if each and _is_usable(each))

    recipients, senders = addresses("MAILTO", user), addresses("MAILFROM", "")
    is_html = env.get("CONTENT_TYPE", "").lower().startswith("text/html")
    sender = senders[0] if senders else None
    return Mail(recipients, sender, user, command, is_html, "MAILTO" in env, only_failures, tuple(unusable))


def _is_usable(address: str) -> bool:
    """sendmail would take some words for an option, a file or a program."""
    return address.isprintable() and not re.search(r'\A[-/]|[ |<>"();]|\$[\w{]', address)
