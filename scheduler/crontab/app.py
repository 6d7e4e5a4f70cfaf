"""The Scheduler of a crontab file. Like cron, it notices when the file changes."""

import codecs
import os
import threading
import time
from collections.abc import Iterator
from typing import Any
from zoneinfo import ZoneInfoNotFoundError

from scheduler.app import Scheduler, services_of
from scheduler.crontab.hooks import CrontabHooks
from scheduler.crontab.ownership import Ownership
from scheduler.crontab.parsing import Crontab, parse_crontab
from scheduler.crontab.users import has_user_field, own_account
from scheduler.domain.model import Finding
from scheduler.domain.times import SECOND, UTC_NAMES, parse_timezone
from scheduler.errors import ConfigurationError, InvalidInput
from scheduler.scheduling.removed_lines import RemovedLines
from scheduler.store.connection.urls import url_in_environment
from scheduler.system.logs import logger

_LARGEST_FILE = 1024 * 1024
# cron starts every line that is due. A thread is only made when a run needs it.
_THREADS = 64
_SETTLE_SECONDS = 60


class CrontabApp:
    def __init__(self, path: str) -> None:
        if not url_in_environment():
            raise ConfigurationError(
                "--crontab needs a store: set HOOKCRON_URL to a database that all hosts reach, "
                "or for one host to a file such as sqlite:////var/lib/hookcron/cron.db"
            )
        self._path = os.path.abspath(path)
        self._zone = _local_zone()
        self._content = self._read()
        self._can_change = os.path.isfile(path)  # A pipe can be read only once.
        self._ownership = Ownership.of(own_account().name, self._path if self._can_change else None)
        self._mutex = threading.Lock()
        self._settle_at = 0.0
        crontab = self._parse(self._content)
        self._options = crontab.options
        settings: dict[str, Any] = {key: value for key, value in crontab.options.items() if key != "format"}
        self.cron = Scheduler(timezone=self._zone or "UTC", threads=_THREADS, **settings)
        self._registry = services_of(self.cron).registry
        self._adopt(crontab)
        self._registry.refresh = self._refresh

    def learn_names(self) -> None:
        """Asks the store which of the lines' names other accounts have. It changes nothing there."""
        before, self._ownership = self._ownership, self._ownership.read(services_of(self.cron).store)
        if (before.account, before.theirs) != (self._ownership.account, self._ownership.theirs):
            findings = self._registry.findings  # They may say that the file can no longer be read.
            self._adopt(self._crontab)
            self._registry.findings = findings

    def _read(self) -> bytes:
        try:
            with open(self._path, "rb") as file:
                content = file.read(_LARGEST_FILE + 1)
                self._modified_at = os.fstat(file.fileno()).st_mtime
                return content
        except OSError as error:
            raise ConfigurationError(f"cannot read the crontab {self._path}: {error.strerror}") from None

    def _parse(self, content: bytes) -> Crontab:
        if len(content) > _LARGEST_FILE:
            raise ConfigurationError(f"the crontab {self._path} is larger than the limit of 1 MiB")
        if b"\0" in content:
            raise ConfigurationError(f"the crontab {self._path} holds NUL bytes, as UTF-16 does: save it as UTF-8")
        try:
            # As the system decodes arguments, so that the shell gets the file's very bytes in any locale.
            return parse_crontab(os.fsdecode(content.removeprefix(codecs.BOM_UTF8)))
        except InvalidInput as error:
            raise ConfigurationError(f"{self._path}: {error}") from None

    def _adopt(self, crontab: Crontab) -> None:
        user_field = has_user_field(self._path, crontab.options.get("format"))
        hooks = CrontabHooks(crontab, user_field, services_of(self.cron).settings, self._zone, self._ownership)
        self._crontab, self._hooks = crontab, hooks
        self._registry.per_host, self._registry.hooks = hooks.registry.per_host, hooks.registry.hooks
        self._registry.findings = list(self._findings(crontab))
        self._settle_at = 0.0

    def _findings(self, crontab: Crontab) -> Iterator[Finding]:
        advice = "Correct the line, or put '# hookcron: skip' above a line that something else runs."
        for number, reason in self._hooks.problems:
            yield Finding("crontab", None, "error", f"{self._path}, line {number} is not run: {reason}.", advice)
        for (reason, advice), (first, *others) in self._hooks.warnings.items():
            lines = f"line {first}" + (f" and {len(others)} more" if others else "")
            yield Finding("crontab", None, "warning", f"{self._path}, {lines}: {reason}.", advice)
        if {**crontab.options, "format": ""} != {**self._options, "format": ""}:
            message = f"The settings in {self._path} have changed since this process started."
            yield Finding("crontab", None, "warning", message, "Restart it.")

    def _refresh(self) -> None:
        """At the start of each pass."""
        with self._mutex:
            if self._can_change:
                self._reload()
            if time.monotonic() >= self._settle_at:
                services = services_of(self.cron)
                self.learn_names()
                while unclaimed := self._hooks.to_claim - self._ownership.claimed:
                    self._ownership.claim(services.store, unclaimed)
                    self.learn_names()
                lines = RemovedLines(services.store, services.settings, self._path, own_account().name)
                age = int((time.time() - self._modified_at) * SECOND)
                to_keep = self._hooks.names.keys() | self._ownership.theirs
                lines.settle(self._registry.hooks, to_keep, age=age, has_mistakes=self._hooks.has_mistakes)
                self._settle_at = time.monotonic() + _SETTLE_SECONDS

    def _reload(self) -> None:
        before = self._registry.findings
        try:
            if (content := self._read()) != self._content:
                self._adopt(self._parse(content))
                self._content = content
                logger.info("%s has changed, and has %d lines to run", self._path, len(self._registry.hooks))
        except (ConfigurationError, InvalidInput) as error:
            message = f"The crontab's last good lines stay in force: {error}."
            self._registry.findings, self._content = [Finding("crontab", None, "error", message, "Correct it.")], b"\0"
        for finding in self._registry.findings:
            if finding not in before:
                logger.warning("%s", finding.message)


def _local_zone() -> str | None:
    """cron reads a line's times on the host's clock."""
    from tzlocal import get_localzone

    try:
        name = parse_timezone(get_localzone()).key
    except (InvalidInput, ZoneInfoNotFoundError, ValueError):
        return None
    # A zone that was mounted over /etc/localtime still goes by the name of the link's target.
    return None if name in UTC_NAMES and (time.timezone or time.daylight) else name
