"""Turns a crontab's lines into hooks."""

import hashlib
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from scheduler.crontab.mail import Mail, find_sendmail, mail_for
from scheduler.crontab.ownership import Ownership
from scheduler.crontab.parsing import Crontab, Entry, Problem, leading_time_field, split_input
from scheduler.crontab.users import is_own, own_account, split_user
from scheduler.domain.commands import Command, parse_command
from scheduler.domain.policies import parse_policies
from scheduler.domain.recurrence.crontab import Crontab as Calendar
from scheduler.domain.recurrence.crontab import NeverFires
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
    def __init__(
        self, crontab: Crontab, user_field: bool | None, settings: Settings, zone: str | None, ownership: Ownership
    ) -> None:
        """``zone`` is the host's, if it has a name."""
        self.registry = Registry()
        self.registry.require_plain_lock_names(settings.plain_lock_names)
        self.problems = list(crontab.problems)
        self.has_mistakes = bool(crontab.problems)
        self.warnings: dict[tuple[str, str], list[int]] = {}  # Each with its advice, and the lines that it concerns.
        self.names: dict[str, int] = {}  # With each one's line; also of the lines that are for other users.
        self.to_claim: set[str] = set()  # The names that say nothing of whose lines they are.
        self._user_field = user_field
        self._zone = zone
        self._ownership = ownership
        self._account = own_account()
        self._copies = Counter[str]()
        for entry in crontab.entries:
            try:
                if not _flag(entry.options, "skip"):
                    self._add(entry)
            except InvalidInput as error:
                self.problems.append(Problem(entry.number, str(error)))
                self.has_mistakes |= not isinstance(error, _NotForUs)
        self.problems.sort()

    def _add(self, entry: Entry) -> None:
        env = self._environment(entry.variables)
        _refuse_sixth_field(entry, env["PATH"])
        schedule = self._schedule(entry)
        user, text = split_user(entry.text, self._user_field, env["PATH"])
        text, only_failures = re.subn(r"\A-n\s+", "", text)  # cronie's "mail only on failure"
        name = entry.options.get("name") or self._derived_name(entry, text, names_user=user is not None)
        if (first := self.names.setdefault(name, entry.number)) != entry.number:
            raise InvalidInput(f"line {first} is already called {name!r}")
        if user is not None and not is_own(user):
            raise _NotForUs(f"it is for the user {user!r}, and hookcron runs as {self._account.name!r}")
        shell_text, stdin = split_input(text)
        mail = mail_for(env, shell_text, only_failures=bool(only_failures))
        policies = parse_policies(schedule=schedule, **_policies(entry.options))
        command = _command(entry, shell_text, stdin, env, mail)
        self.registry.add_command(name, command, policies, per_host=_flag(entry.options, "per_host"))
        for warning in _warnings(entry, schedule, shell_text, stdin, mail):
            self.warnings.setdefault(warning, []).append(entry.number)

    def _schedule(self, entry: Entry) -> Calendar | None:
        """None for a date that never comes, which is a way to keep a line for running by hand."""
        if entry.schedule.lower() == "@reboot":
            raise _NotForUs("@reboot names no time, so leave it to the system's cron")
        if "~" in entry.schedule:
            raise _NotForUs("a random range would differ from host to host, so choose a time")
        if (zone := entry.variables.get("CRON_TZ") or self._zone) is None:
            raise InvalidInput("this host's time zone has no name: set one above the line, as in CRON_TZ=Europe/Paris")
        try:
            return Calendar(entry.schedule, zone)
        except NeverFires:
            return None
        except InvalidInput as error:
            raise (_NotForUs(*error.args) if _only_ranges_fall(entry.schedule, zone) else error) from None

    def _environment(self, variables: Mapping[str, str]) -> dict[str, str]:
        name, home = self._account
        inherited = {each: os.environ[each] for each in _INHERITED if each in os.environ}
        # An account such as www-data may have no home.
        defaults = {**_DEFAULTS, "HOME": home if os.path.isdir(home) else "/", "USER": name}
        return {**inherited, **defaults, **variables, "LOGNAME": name}

    def _derived_name(self, entry: Entry, command: str, *, names_user: bool) -> str:
        """From the line's own words, so it is the same on every host and wherever the line stands."""
        identity = "\n".join([entry.schedule.lower(), entry.variables.get("CRON_TZ", ""), *entry.text.split()])
        digest = hashlib.sha256(os.fsencode(identity)).hexdigest()[:10]
        name = f"{_program_of(command)}-{digest}"
        self._copies[name] += 1
        name = name if self._copies[name] == 1 else f"{name}-{self._copies[name]}"
        if not names_user:
            self.to_claim.add(name := self._ownership.name_for(name))
        return name


def _refuse_sixth_field(entry: Entry, search_path: str) -> None:
    word = None if entry.schedule.startswith("@") else leading_time_field(entry.text)
    if word is not None and shutil.which(word, path=search_path) is None:
        kind = InvalidInput if word.startswith("*") else _NotForUs  # cron itself refuses only the first.
        raise kind("it has six or seven time fields, and cron has five: leave out the seconds and the year")


def _only_ranges_fall(schedule: str, zone: str) -> bool:
    """cron accepts a range such as 22-2, and matches nothing with it."""
    try:
        Calendar(schedule.replace("-", ","), zone)
    except InvalidInput:
        return False
    return True


def _warnings(
    entry: Entry, schedule: Calendar | None, command: str, stdin: str, mail: Mail
) -> Iterator[tuple[str, str]]:
    """Where a line will not do all that its writer expects, with the advice."""
    if schedule is None:
        yield f"no date matches {entry.schedule!r}, so it runs only by hand", "Choose a day that exists."
    if command[-1:].strip() and stdin[:1].strip():
        advice = r"Write \% for a percent sign, or put a space before a % that starts the input."
        yield "a % ends the command in the middle of a word, as it does in cron", advice
    if entry.variables.get("RANDOM_DELAY", "").strip("0"):
        yield ("RANDOM_DELAY is ignored, so the lines start on time", "Remove it, or begin a line with sleep.")
    for setting in mail.unusable:
        yield f"{setting}, which is no address, so mail goes without it", "List bare addresses, with commas."
    if mail.asked_for and mail.recipients and find_sendmail() is None:
        yield "MAILTO is set, but this host has no sendmail", 'Install a mail transfer agent, or set MAILTO="".'


def _program_of(command: str) -> str:
    """A word to know the line by. Never an argument or a variable's value, which may be a secret."""
    command = re.sub(r"\A(?:(?:cd|test|\[|\.|source)\s[^&|;]*(?:&&|\|\||;)[\s{(]*)+", "", command)
    found = re.match(r"(?:[^\s=]*/)?(\w[\w.-]{0,39})(?:\s|;|\Z)", command, re.ASCII)
    return found[1] if found else "line"


def _command(entry: Entry, text: str, stdin: str, env: Mapping[str, str], mail: Mail) -> Command:
    return replace(
        parse_command(text, env["HOME"], env, _flag(entry.options, "detach")),
        label=f"Line {entry.number}",
        inherit_env=False,
        shell=env["SHELL"] or _DEFAULTS["SHELL"],
        stdin=os.fsencode(stdin),
        on_exit=mail.send,
        logs_exit_status=False,
    )


def _policies(options: Mapping[str, str]) -> dict[str, Any]:
    policies: dict[str, Any] = {
        key: value for key, value in options.items() if key not in ("name", "per_host", "detach", "skip")
    }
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
