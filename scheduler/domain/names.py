"""The rules for names: of hooks, locks and keys, and of an app."""

import difflib
import re
from collections.abc import Collection

from scheduler.domain import limits
from scheduler.errors import InvalidInput

_MYSQL_LOCK_LENGTH = 64


def check_name(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise InvalidInput(f"{what} must be text, not {type(value).__name__}")
    if not value:
        raise InvalidInput(f"{what} is empty")
    if len(value) > limits.NAME_LENGTH:
        raise InvalidInput(f"{what} has {len(value)} characters; the limit is {limits.NAME_LENGTH}")
    # PostgreSQL cannot store NUL, and no database can store half a surrogate pair.
    if "\0" in value or value.encode(errors="replace").decode() != value:
        raise InvalidInput(f"{what} {value!r} holds NUL or a character that is not valid Unicode")
    # A plain str, also for an enum member, which drivers would write in their own ways.
    return str.__str__(value)


def check_plain_lock_name(name: str, slots: int = 1) -> None:
    """Refuses a name that GET_LOCK cannot get as it is, on MySQL and MariaDB alike."""
    longest = _MYSQL_LOCK_LENGTH - (len(f"#{slots - 1}") if slots > 1 else 0)
    if len(name) > longest:
        problem = f"has {len(name)} characters; the limit is {longest}"
    elif max(name) > "\uffff":
        problem = f"holds {max(name)!r}, which MySQL cannot keep in a lock's name"
    elif ends_like_a_slot(name):
        problem = "ends with # and a number, as the locks of a hook's further slots do"
    else:
        return
    raise InvalidInput(f'with lock_names="plain", {name!r} cannot be a lock name: it {problem}')


def ends_like_a_slot(name: str) -> bool:
    return re.search(r"#[1-9][0-9]*(#0)*\Z", name) is not None


def suggestion(name: str, known: Collection[str]) -> str:
    by_spelling = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower(), by_spelling, n=1)
    return f" (did you mean {by_spelling[close[0]]!r}?)" if close else ""


def split_app(spec: str) -> tuple[str, str]:
    """``MODULE[:NAME]`` as the module and the variable. A file's path will do for the module."""
    path, _, name = (part.strip() for part in spec.partition(":"))
    return path.removesuffix(".py").removeprefix("./").replace("/", "."), name or "cron"
