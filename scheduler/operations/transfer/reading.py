"""Reads a file of either kind as a stream, and checks all of it before the store is touched."""

import codecs
import json
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import IO, Any, TypeVar

import ijson

from scheduler.domain.names import check_name
from scheduler.domain.registry import Registry
from scheduler.domain.times import refusal
from scheduler.errors import InvalidInput
from scheduler.operations.transfer.entries import FORMAT, VERSION, Entry, read_entry, read_group, read_list, read_object
from scheduler.operations.transfer.wp_cli import FIELDS, read_row
from scheduler.store.events import NewEvent
from scheduler.store.transfers import Attempt, NewGroup

T = TypeVar("T")
Tokens = Iterator[tuple[str, Any]]

_NEITHER = "the file is neither the output of hookcron export nor that of wp cron event list --format=json"
# The C parsers refuse large integers and alter half a surrogate pair, both of which arguments can hold.
_PARSER = ijson.get_backend("python")
_CHUNK = 64 * 1024
_MOST_FIELDS_NAMED = 10


class Staged:
    """A file's entries, kept in ``spool`` so that they can be gone through more than once."""

    def __init__(self, spool: IO[str], registry: Registry) -> None:
        self.from_wordpress = False
        self.paused: list[str] = []
        self.paused_keys: list[tuple[str, str]] = []
        self.groups: dict[int, NewGroup] = {}
        self.has_ties = False
        self.hooks: dict[str, None] = {}
        self.count = 0
        self.earliest: int | None = None
        self.warnings: dict[str, str] = {}  # By subject, so that each is said once.
        self._spool = spool
        self._registry = registry
        self._keys: set[tuple[str, str | None]] = set()
        self._unused: list[str] = []
        self._named_groups: set[int] = set()

    def __iter__(self) -> Iterator[Entry]:
        self._spool.seek(0)
        for event, attempt, *rest in map(json.loads, self._spool):
            yield Entry(NewEvent(*event), Attempt(*attempt), *rest)

    def read(self, file: IO[bytes]) -> None:
        head = file.read(_CHUNK)
        tokens = _tokens(chain([head], iter(lambda: file.read(_CHUNK), b"")))
        opening = None
        try:
            opening, _ = next(tokens)
            if opening == "start_array":
                self.from_wordpress = True
                self._entries(tokens, self._wp_cli_row)
            elif opening == "start_map":
                self._export(tokens)
            else:
                raise InvalidInput(_NEITHER)
            next(tokens, None)  # Raises if anything follows.
        except InvalidInput:
            raise
        except UnicodeError as error:
            raise InvalidInput(f"the file is not in UTF-8 ({error}): save it as that") from None
        except (ijson.JSONError, ValueError) as error:
            if opening is None:
                raise InvalidInput(_not_json(head)) from None
            place = f"after entry {self.count}" if self.count else "before its first entry ends"
            raise InvalidInput(f"the file is cut short or not JSON {place}: {str(error)[:200]}") from None
        finally:
            tokens.close()
        self._keys.clear()

    def _export(self, tokens: Tokens) -> None:
        seen, rename = set(), self._registry.name_of
        while (token := next(tokens))[0] == "map_key":
            name, first = token[1], next(tokens)
            seen.add(name)
            if name == "events" and first[0] == "start_array":
                self._entries(tokens, lambda record: read_entry(record, rename))
                continue
            if name not in ("format", "version", "paused", "paused_keys", "groups"):
                raise InvalidInput(f"{_NEITHER}: it has an unexpected {name[:50]!r}")
            value = _value(first, tokens)
            if name == "format" and value != FORMAT:
                raise InvalidInput(_NEITHER)
            if name == "version" and type(value) is not int:
                raise refusal(name, value, "is not what export writes: give the number without quotes or a point")
            if name == "version" and not 1 <= value <= VERSION:
                raise refusal(name, value, "is unknown: upgrade hookcron if a newer one wrote the file")
            if name == "paused":
                self.paused = _each(value, name, lambda hook: rename(check_name(hook, "a paused hook's name")))
            if name == "paused_keys":
                self.paused_keys = _each(value, name, self._paused_key)
            if name == "groups":
                self.groups = dict(_each(value, name, lambda record: read_group(record, rename)))
                if len(self.groups) < len(value):
                    raise InvalidInput("two groups have the same id")
        if missing := {"format", "version", "events"} - seen:
            raise InvalidInput(f"{_NEITHER}: it has no {min(missing)!r}")
        if unknown := self._named_groups - self.groups.keys():
            raise InvalidInput(f"an event names the group {min(unknown)}, which is not among the file's groups")

    def _paused_key(self, record: object) -> tuple[str, str]:
        given = read_object(record, ("hook", "key"), ("hook", "key"))
        return self._registry.name_of(check_name(given["hook"], "hook")), check_name(given["key"], "key")

    def _wp_cli_row(self, row: dict[str, Any]) -> Entry:
        for name in (repr(name[:50]) for name in row if name not in FIELDS):  # A plugin or a later WP-CLI adds some.
            if name not in self._unused and len(self._unused) < _MOST_FIELDS_NAMED:
                self._unused.append(name)
                self.warnings["unused"] = f"fields that hookcron does not use are left out: {', '.join(self._unused)}"
        return read_row(row, self._registry, self._warn)

    def _entries(self, tokens: Tokens, read: Callable[[dict[str, Any]], Entry]) -> None:
        while (first := next(tokens))[0] != "end_array":
            record = _value(first, tokens)
            try:
                if not isinstance(record, dict):
                    raise InvalidInput("it is not a JSON object")
                self._add(read(record))
            except (InvalidInput, RecursionError) as error:
                hook = record.get("hook") if isinstance(record, dict) else None
                named = f" (hook {hook[:60]!r})" if isinstance(hook, str) else ""
                raise InvalidInput(f"entry {self.count + 1}{named}: {error}") from None

    def _add(self, entry: Entry) -> None:
        event = entry.event
        if entry.declaration is not None or (event.event_key is not None and not entry.attempt.retry):
            if (event.hook, event.event_key) in self._keys:
                what = "a declaration" if event.event_key is None else f"the key {event.event_key!r}"
                raise InvalidInput(f"an earlier entry of this hook also has {what}")
            self._keys.add((event.hook, event.event_key))
        if (known := self._registry.hooks.get(event.hook)) is not None:
            try:
                known.check_arguments(json.loads(event.args), json.loads(event.kwargs))
            except InvalidInput as error:  # The code may yet be fixed; refusing would lose the event.
                self.warnings.setdefault(f"misfit {event.hook}", f"entry {self.count + 1} will fail: {error}")
        self._spool.write(json.dumps(entry) + "\n")
        self.hooks[event.hook] = None
        self.has_ties = self.has_ties or entry.is_tied
        self._named_groups.update(entry.groups, [entry.summary_of] if entry.summary_of else [])
        self.count += 1
        self.earliest = event.due_at if self.earliest is None else min(self.earliest, event.due_at)

    def _warn(self, message: str) -> None:
        self.warnings[message] = message


def _each(value: object, name: str, read: Callable[[object], T]) -> list[T]:
    found = []
    for number, record in enumerate(read_list(value, name), 1):
        try:
            found.append(read(record))
        except InvalidInput as error:
            raise InvalidInput(f"item {number} of {name}: {error}") from None
    return found


def _not_json(head: bytes) -> str:
    """WP-CLI prints a table unless asked otherwise, and PHP may print its warnings first."""
    lines = head.decode("utf-8-sig", "replace").strip().splitlines()
    if not lines:
        return "the file is empty: see whether the command that wrote it failed"
    return (
        f"the file is not JSON, as it starts with {lines[0][:60]!r}: remove what comes before the JSON, "
        "or list the events with --format=json"
    )


def _tokens(chunks: Iterable[bytes]) -> Generator[tuple[str, Any], None, None]:
    """Fed by hand: left halfway, ijson's own iterator prints a traceback when it is collected."""
    found = ijson.sendable_list()
    parser = _PARSER.basic_parse_coro(found, use_float=True)
    try:
        for text in codecs.iterdecode(chunks, "utf-8-sig"):
            try:
                parser.send(text.encode())
            finally:
                yield from found  # Also before an error, which can then be placed.
            found.clear()
        parser.close()
        yield from found
    finally:
        with suppress(ijson.JSONError):
            parser.close()


def _value(first: tuple[str, Any], tokens: Tokens) -> Any:
    builder, depth, token = ijson.ObjectBuilder(), 0, first
    while True:
        builder.event(*token)
        depth += token[0].startswith("start_") - token[0].startswith("end_")
        if not depth:
            return builder.value
        token = next(tokens)
