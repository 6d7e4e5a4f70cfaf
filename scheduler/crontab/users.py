"""Whose line it is. A system crontab names a user after the schedule, and nothing in its text says that it is one."""

import os
import pwd
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from scheduler.errors import InvalidInput

_USER_NAME = re.compile(r"[A-Za-z_][\w.-]*\$?")
_SHELL_WORDS = {
    *(".", ":", "[", "[[", "{", "!", "case", "cd", "command", "eval", "exec", "exit", "export", "for", "if"),
    *("set", "source", "test", "time", "trap", "ulimit", "umask", "until", "while", "echo", "pushd", "builtin"),
}
_SAY_WHICH = "add the line '# hookcron-file: format=system' if the file has a user field, or format=user if not"


class Account(NamedTuple):
    name: str
    home: str


def own_account() -> Account:
    try:
        entry = pwd.getpwuid(os.geteuid())
    except KeyError:  # A container may run under any number.
        return Account(str(os.geteuid()), os.environ.get("HOME", "/"))
    return Account(entry.pw_name, entry.pw_dir)


def is_own(user: str) -> bool:
    return _id_of(user) == os.geteuid()


def has_user_field(path: str, stated: str | None) -> bool | None:
    """What the file says, or else its place, by which cron tells. None if neither does."""
    if stated is not None:
        if stated.lower() not in ("system", "user"):
            raise InvalidInput(f"format must be system or user, not {stated!r}")
        return stated.lower() == "system"
    for place in (Path(os.path.abspath(path)), Path(path).resolve()):
        if place == Path("/etc/crontab") or place.parent.name == "cron.d":
            return True
        if place.is_relative_to("/var/spool/cron"):
            return False
    return None


def split_user(text: str, user_field: bool | None, search_path: str) -> tuple[str | None, str]:
    """The user, if the line names one, and the rest. Raises InvalidInput rather than guess."""
    first, rest = [*text.split(maxsplit=1), "", ""][:2]
    if user_field is None:
        words = rest.removeprefix("-n ").split()  # cronie's option stands between the user and the command.
        user_field = bool(words) and _is_user(first, words[0], search_path)
    if user_field and not (rest and _USER_NAME.fullmatch(first)):
        raise InvalidInput("a system crontab needs a user's name and a command after the schedule")
    return (first, rest) if user_field else (None, text)


def _is_user(word: str, following: str, search_path: str) -> bool:
    if not _USER_NAME.fullmatch(word) or word in _SHELL_WORDS or following[0] in "-&|;<>":
        return False
    is_account, is_program = _id_of(word) is not None, shutil.which(word, path=search_path) is not None
    if is_account != is_program:
        return is_account
    starts_command = following in _SHELL_WORDS or re.match(r"\(|\w+=", following)
    if is_account and (starts_command or shutil.which(following, path=search_path)):
        raise InvalidInput(f"{word!r} is both a user and a program: {_SAY_WHICH}")
    if not is_account and (starts_command or following[0] in "/~$." or shutil.which(following, path=search_path)):
        raise InvalidInput(f"{word!r} is no user here, and no program in the file's PATH: set PATH, or {_SAY_WHICH}")
    return False


def _id_of(user: str) -> int | None:
    try:
        return pwd.getpwnam(user).pw_uid
    except KeyError:
        return None
