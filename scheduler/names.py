"""The rules for names: of hooks, locks and keys, and of an app."""

from scheduler import limits
from scheduler.errors import InvalidInput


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


def split_app(spec: str) -> tuple[str, str]:
    """``MODULE[:NAME]`` as the module and the variable. A file's path will do for the module."""
    path, _, name = (part.strip() for part in spec.partition(":"))
    return path.removesuffix(".py").removeprefix("./").replace("/", "."), name or "cron"
