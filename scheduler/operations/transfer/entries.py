"""An event in a file, and its form in hookcron's own export."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from scheduler.domain import limits
from scheduler.domain.arguments import digest, dump_arguments, dump_carried
from scheduler.domain.model import DEFAULT_PRIORITY
from scheduler.domain.names import check_name
from scheduler.domain.recurrence import load_recurrence
from scheduler.domain.settings import check_count, check_priority
from scheduler.domain.times import parse_instant, refusal
from scheduler.errors import InvalidInput
from scheduler.store.events import NewEvent, to_event

FORMAT = "hookcron"
VERSION = 3  # Each version only adds fields, so one reader serves them all.

_FIELDS = (
    "hook",
    "due_at",
    "args",
    "kwargs",
    "recurrence",
    "key",
    "attempt",
    "retry",
    "declaration",
    "priority",
    "lock_name",
    "carried",
)
_MOST_ATTEMPTS = 2**31 - 2 - limits.RETRIES


class Entry(NamedTuple):
    event: NewEvent
    retry: bool = False  # Queued by retries= or Snooze, so it may share its key with the event that it came from.
    declaration: str | None = None  # For a hook's declared event, the identity of what the code declared.


def write_entry(row: Any) -> dict[str, Any]:
    """Raises InvalidInput for a corrupt row."""
    event = to_event(row)
    return {
        "hook": event.hook,
        "due_at": event.due_at.isoformat(),
        "args": event.args,
        "kwargs": event.kwargs,
        "recurrence": None if event.recurrence is None else json.loads(event.recurrence.dumps()),
        "key": event.key,
        "attempt": event.attempt,
        "retry": bool(row.retry_of),
        "declaration": row.declaration,
        "priority": event.priority,
        "lock_name": event.lock_name,
        "carried": event.carried or None,
    }


def read_entry(record: Mapping[str, Any]) -> Entry:
    if unknown := [name for name in record if name not in _FIELDS]:
        raise InvalidInput(f"{unknown[0][:50]!r} is not one of the fields {', '.join(_FIELDS)}")
    given = {name: value for name, value in record.items() if value is not None}
    if missing := [name for name in _FIELDS[:2] if name not in given]:
        raise InvalidInput(f"it has no {missing[0]}")
    hook, args = check_name(given["hook"], "hook"), given.get("args", [])
    texts = dump_arguments(args, given.get("kwargs"))
    recurrence = load_recurrence(json.dumps(given["recurrence"])).dumps() if "recurrence" in given else None
    key = check_name(given["key"], "key") if "key" in given else None
    attempt = check_count(given.get("attempt", 1), "attempt", 1, _MOST_ATTEMPTS)
    retry, declaration = given.get("retry", False), given.get("declaration")
    if not isinstance(retry, bool) or (retry and recurrence):
        raise refusal("retry", retry, "does not fit: give true or false, and false for an event that recurs")
    if declaration is not None:
        if not isinstance(declaration, str) or not declaration.isprintable():
            raise refusal("declaration", declaration, "is not what export writes: leave it as it was, or out")
        if recurrence is None or key is not None or texts != ("[]", "{}"):
            raise InvalidInput("an event with a declaration must recur, and can have no arguments or key")
    due_at = read_instant(given["due_at"], "due_at")
    priority = check_priority(given.get("priority", DEFAULT_PRIORITY))
    lock_name = check_name(given["lock_name"], "lock_name") if "lock_name" in given else None
    carried = dump_carried(given.get("carried", {}), texts)
    new = NewEvent(hook, due_at, *texts, digest(hook, args), recurrence, key, attempt, priority, lock_name, carried)
    return Entry(new, retry, declaration)


def read_instant(value: object, name: str) -> int:
    """ISO 8601 with an offset, or Unix seconds."""
    if isinstance(value, str):
        try:
            moment = datetime.fromisoformat(value.strip().upper())
        except ValueError:
            raise refusal(name, value, "is not a time in ISO 8601: write it as 2027-02-01T09:00:00+00:00") from None
        if moment.tzinfo is None:
            raise refusal(name, value, "names no zone: add an offset, such as +00:00")
        return parse_instant(moment, name)
    return parse_instant(value, name)
