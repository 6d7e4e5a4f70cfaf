"""An event or a group in a file, and its form in hookcron's own export."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, get_args

from scheduler.domain import limits
from scheduler.domain.arguments import digest, dump_arguments, dump_carried, dump_value
from scheduler.domain.lifecycle import Stretch, Timetable, Wait
from scheduler.domain.model import DEFAULT_PRIORITY, Group
from scheduler.domain.names import check_name
from scheduler.domain.policies import check_flag
from scheduler.domain.recurrence import Recurrence, load_recurrence
from scheduler.domain.settings import check_count, check_priority
from scheduler.domain.times import parse_instant, refusal, to_datetime
from scheduler.errors import InvalidInput
from scheduler.store.events import NewEvent, as_added, timetable_of, to_event
from scheduler.store.transfers import Attempt, NewGroup

FORMAT = "hookcron"
VERSION = 3  # Each version only adds fields, so one reader serves them all.

_CALL = ("hook", "args", "kwargs", "carried")
_OF_ATTEMPTS = ("waits", "scheduled_for", "missed", "checkpoint")
_FIELDS = (
    *(*_CALL, "due_at", "recurrence", "key", "attempt", "retry", "declaration", "priority", "lock_name"),
    *(*_OF_ATTEMPTS, "by_hand", "event_id", "groups", "summary_of", "created_at", "planned_at", "earlier"),
)
_COUNTS = ("total", "succeeded", "failed", "expired")  # The other members that have ended were cancelled.
_MOST_ATTEMPTS = 2**31 - 2 - limits.RETRIES
_LARGEST = 2**62

Rename = Callable[[str], str]  # Gives a hook's present name for one that it had formerly.


class Entry(NamedTuple):
    """Its ids are those of the store that wrote the file, and serve only to tie entries together."""

    event: NewEvent
    attempt: Attempt = Attempt()
    declaration: str | None = None  # For a hook's declared event, the identity of what the code declared.
    checkpoint: str | None = None
    event_id: int | None = None  # A recurring event shares it with its waiting attempts.
    groups: Sequence[int] = ()  # that it is a member of
    summary_of: int | None = None

    @property
    def is_tied(self) -> bool:
        """Whether something must be stored under the id that it gets."""
        belongs = self.event_id is not None and self.event.recurrence is None
        return bool(belongs or self.checkpoint or self.groups or self.summary_of)


def write_entry(row: Any, groups: Sequence[int], summary_of: int | None) -> dict[str, Any]:
    """Raises InvalidInput for a corrupt row."""
    event = to_event(row)
    try:
        checkpoint = None if row.checkpoint is None else json.loads(row.checkpoint)
    except ValueError as error:
        raise InvalidInput(f"its checkpoint is not JSON ({error})") from None
    earlier = [
        {"recurrence": _write_recurrence(each.recurrence), "until": _write(each.until), "then_at": _write(each.then_at)}
        for each in (timetable_of(row).earlier if row.earlier and row.recurrence else ())
    ]
    unusual = {
        "carried": event.carried or None,
        "event_id": row.id if event.recurrence else row.origin_id,
        "waits": row.waits,
        "by_hand": bool(row.by_hand) or None,
        "missed": row.missed or None,
        "checkpoint": checkpoint,
        "groups": groups or None,
        "summary_of": summary_of,
        "earlier": earlier or None,
        **{name: _write(getattr(row, name)) for name in ("scheduled_for", "created_at", "planned_at")},
    }
    return {
        "hook": event.hook,
        "due_at": event.due_at.isoformat(),
        "args": event.args,
        "kwargs": event.kwargs,
        "recurrence": event.recurrence and _write_recurrence(event.recurrence),
        "key": event.key,
        "attempt": event.attempt,
        "retry": bool(row.retry_of),
        "declaration": row.declaration,
        "priority": event.priority,
        "lock_name": event.lock_name,
        **{name: value for name, value in unusual.items() if value is not None},
    }


def read_entry(record: object, rename: Rename) -> Entry:
    given = read_object(record, _FIELDS, ("hook", "due_at"))

    def read(name: str, check: Callable[[Any, str], Any], default: Any = None) -> Any:
        return check(given[name], name) if name in given else default

    hook, args = rename(check_name(given["hook"], "hook")), given.get("args", [])
    texts, due_at = dump_arguments(args, given.get("kwargs")), _read_instant(given["due_at"], "due_at")
    recurrence, key = read("recurrence", _read_recurrence), read("key", check_name)
    retry, declaration = given.get("retry", False), given.get("declaration")
    if not isinstance(retry, bool) or (retry and recurrence):
        raise refusal("retry", retry, "does not fit: give true or false, and false for an event that recurs")
    if not retry and (misplaced := given.keys() & _OF_ATTEMPTS):
        raise InvalidInput(f'{min(misplaced)} belongs to a waiting attempt, which has "retry": true')
    if misplaced := given.keys() & (("groups", "summary_of", "by_hand") if recurrence else ("earlier",)):
        raise InvalidInput(f"{min(misplaced)} does not fit {'an event that recurs' if recurrence else 'a one-off'}")
    if declaration is not None:
        if not isinstance(declaration, str) or not declaration.isprintable():
            raise refusal("declaration", declaration, "is not what export writes: leave it as it was, or out")
        if recurrence is None or key is not None or texts != ("[]", "{}"):
            raise InvalidInput("an event with a declaration must recur, and can have no arguments or key")
    if "waits" in given and given["waits"] not in get_args(Wait):
        raise refusal("waits", given["waits"], f"is none of {', '.join(map(repr, get_args(Wait)))}")
    earlier = tuple(map(_read_stretch, read("earlier", read_list, ())))
    event = NewEvent(
        hook,
        due_at,
        *texts,
        digest(hook, args),
        recurrence and recurrence.dumps(),
        key,
        check_count(given.get("attempt", 1), "attempt", 1, _MOST_ATTEMPTS),
        check_priority(given.get("priority", DEFAULT_PRIORITY)),
        read("lock_name", check_name),
        dump_carried(given.get("carried", {}), texts),
        read("created_at", _read_instant),
        read("planned_at", _read_instant),
        Timetable(recurrence, due_at, earlier).dump_earlier(),
    )
    by_hand, missed = read("by_hand", check_flag, False), check_count(given.get("missed", 0), "missed", 0, _LARGEST)
    attempt = Attempt(retry, given.get("waits"), int(by_hand), read("scheduled_for", _read_instant), missed)
    groups = sorted({_read_id(each, "groups") for each in read("groups", read_list, ())})
    ties = read("checkpoint", dump_value), read("event_id", _read_id), groups, read("summary_of", _read_id)
    return Entry(event, attempt, declaration, *ties)


def write_group(row: Any, group: Group) -> dict[str, Any]:
    then = as_added(0, NewEvent(**json.loads(row.summary)))
    return {
        "id": group.id,
        "hook": group.hook,
        "created_at": _write(row.created_at),
        "then": {name: getattr(then, name) for name in _CALL},
        "ended": row.summary_id is not None,
        **{name: getattr(group, name) for name in _COUNTS},
    }


def read_group(record: object, rename: Rename) -> tuple[int, NewGroup]:
    needed = ("id", "hook", "created_at", "then", "total")
    given = read_object(record, {*needed, *_COUNTS, "ended"}, needed)
    hook, created_at = rename(check_name(given["hook"], "hook")), _read_instant(given["created_at"], "created_at")
    then = read_entry({**read_object(given["then"], _CALL, ("hook",), "then"), "due_at": given["created_at"]}, rename)
    counts = (check_count(given.get(name, 0), name, 0, _LARGEST) for name in _COUNTS)
    ended = check_flag(given.get("ended", False), "ended")
    return _read_id(given["id"], "id"), NewGroup(hook, then.event, created_at, ended, *counts)


def read_object(record: object, known: Collection[str], needed: Sequence[str], what: str = "it") -> Mapping[str, Any]:
    """Its fields that are not null."""
    if not isinstance(record, dict):
        raise InvalidInput(f"{what} is not a JSON object")
    if unknown := [name for name in record if name not in known]:
        raise InvalidInput(f"{unknown[0][:50]!r} is not one of the fields {', '.join(sorted(known))}")
    given = {name: value for name, value in record.items() if value is not None}
    if missing := [name for name in needed if name not in given]:
        raise InvalidInput(f"{what} has no {missing[0]}")
    return given


def read_list(value: object, name: str) -> list[Any]:
    if not isinstance(value, list):
        raise refusal(name, value, "is not a list")
    return value


def _read_id(value: object, name: str) -> int:
    return check_count(value, name, 1, _LARGEST)


def _read_stretch(record: object) -> Stretch:
    given = read_object(record, ("recurrence", "until", "then_at"), ("recurrence", "until"), "an item of earlier")
    then_at = _read_instant(given["then_at"], "then_at") if "then_at" in given else None
    return Stretch(_read_recurrence(given["recurrence"], "recurrence"), _read_instant(given["until"], "until"), then_at)


def _read_recurrence(value: object, name: str) -> Recurrence:
    return load_recurrence(json.dumps(value))


def _write_recurrence(recurrence: Recurrence) -> Any:
    return json.loads(recurrence.dumps())


def _write(instant: int | None) -> str | None:
    return None if instant is None else to_datetime(instant).isoformat()


def _read_instant(value: object, name: str) -> int:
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
