"""Turns a crontab's lines into hooks."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from scheduler.crontab.mail import Mail, mail_for
from scheduler.crontab.parsing import Crontab, Entry, Problem, split_input
from scheduler.crontab.users import is_own, own_account, split_user
from scheduler.domain.commands import Command, parse_command
from scheduler.domain.policies import parse_policies
from scheduler.domain.recurrence.crontab import Crontab as Calendar
from scheduler.domain.registry import Registry
from scheduler.domain.settings import Settings
from scheduler.errors import InvalidInput

_DEFAULTS = {"SHELL": "/bin/sh", "PATH": "/usr/bin:/bin"}
# cron gets these from the system. No other variable of ours is passed on: some hold the store's password.
_INHERITED = ("LANG", "LC_ALL", "TZ")
_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


class _NotForUs(InvalidInput):
    """The line is no mistake, and may stay in the file for good."""


class CrontabHooks:
    def __init__(self, crontab: Crontab, user_field: bool | None, settings: Settings, zone: str | None) -> None:
        """``zone`` is the host's, if it has a name."""
        self.registry = Registry()
        self.registry.require_plain_lock_names(settings.plain_lock_names)
        self.problems = list(crontab.problems)
        self.has_mistakes = bool(crontab.problems)
        self.names: dict[str, int] = {}  # With each one's line; also of the lines that are for other users.
        self.needs_sendmail = False
        self._user_field = user_field
        self._zone = zone
        self._account = own_account()
        self._copies = Counter[str]()
        for entry in crontab.entries:
            try:
                if not _flag(entry.options, "skip"):
                    self._add(entry)
            except InvalidInput as error:
                self.problems.append(Problem(entry.number, str(error)))
                self.has_mistakes |= not (isinstance(error, _NotForUs) or "~" in entry.schedule)
        self.problems.sort()

    def _add(self, entry: Entry) -> None:
        schedule, env = self._schedule(entry), self._environment(entry.variables)
        user, text = split_user(entry.text, self._user_field, env["PATH"])
        name = entry.options.get("name") or self._derived_name(entry, schedule, text)
        if (first := self.names.setdefault(name, entry.number)) != entry.number:
            raise InvalidInput(f"line {first} is already called {name!r}")
        if user is not None and not is_own(user):
            raise _NotForUs(f"it is for the user {user!r}, and hookcron runs as {self._account.name!r}")
        shell_text, stdin = split_input(text)
        mail = mail_for(entry.variables, self._account.name, shell_text)
        policies = parse_policies(schedule=schedule, **_policies(entry.options))
        command = _command(shell_text, stdin, env, mail)
        self.registry.add_command(name, command, policies, per_host=_flag(entry.options, "per_host"))
        self.needs_sendmail |= mail is not None and mail.asked_for

    def _schedule(self, entry: Entry) -> Calendar:
        if entry.schedule.lower() == "@reboot":
            raise _NotForUs("@reboot names no time, so leave it to the system's cron")
        if (zone := entry.variables.get("CRON_TZ") or self._zone) is None:
            raise InvalidInput("this host's time zone has no name: set one above the line, as in CRON_TZ=Europe/Paris")
        return Calendar(entry.schedule, zone)

    def _environment(self, variables: Mapping[str, str]) -> dict[str, str]:
        name, home = self._account
        inherited = {each: os.environ[each] for each in _INHERITED if each in os.environ}
        # An account such as www-data may have no home.
        defaults = {**_DEFAULTS, "HOME": home if os.path.isdir(home) else "/", "USER": name}
        return {**inherited, **defaults, **variables, "LOGNAME": name}

    def _derived_name(self, entry: Entry, schedule: Calendar, command: str) -> str:
        """From the line's own words, so it is the same on every host and wherever the line stands."""
        identity = "\n".join([schedule.expression, entry.variables.get("CRON_TZ", ""), *entry.text.split()])
        digest = hashlib.sha256(os.fsencode(identity)).hexdigest()[:10]
        name = f"{_program_of(command)}-{digest}"
        self._copies[name] += 1
        return name if self._copies[name] == 1 else f"{name}-{self._copies[name]}"


def _program_of(command: str) -> str:
    """A word to know the line by. Never an argument or a variable's value, which may be a secret."""
    command = re.sub(r"\A(?:(?:cd|test|\[|\.|source)\s[^&|;]*(?:&&|\|\||;)[\s{(]*)+", "", command)
    found = re.match(r"(?:[^\s=]*/)?(\w[\w.-]{0,39})(?:\s|;|\Z)", command, re.ASCII)
    return found[1] if found else "line"


def _command(text: str, stdin: str, env: Mapping[str, str], mail: Mail | None) -> Command:
    return replace(
        parse_command(text, env["HOME"], env),
        inherit_env=False,
        shell=env["SHELL"] or _DEFAULTS["SHELL"],
        stdin=os.fsencode(stdin),
        on_exit=None if mail is None else mail.send,
    )


def _policies(options: Mapping[str, str]) -> dict[str, Any]:
    policies: dict[str, Any] = {key: value for key, value in options.items() if key not in ("name", "per_host", "skip")}
    if re.fullmatch(r"[0-9]{1,9}", options.get("retries", "")):
        policies["retries"] = int(options["retries"])
    if "," in options.get("backoff", ""):
        policies["backoff"] = options["backoff"].split(",")
    return policies


def _flag(options: Mapping[str, str], key: str) -> bool:
    value = options.get(key, "false").lower()
    if value not in _YES + _NO:
        raise InvalidInput(f"{key} must be true or false, not {value!r}")
    return value in _YES
