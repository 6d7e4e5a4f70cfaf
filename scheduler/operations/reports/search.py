"""What a list is narrowed to, what the words of a search mean, and where in an event or a run each may be found."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

import sqlalchemy as sa

from scheduler.domain.limits import NAME_LENGTH
from scheduler.domain.model import FAILURES, STATUSES
from scheduler.domain.registry import Hook
from scheduler.domain.times import to_micros
from scheduler.store.base import StoreBase

Condition = sa.ColumnElement[bool]
Period = tuple[int, int]  # its first and its last instant

_PUNCTUATION = "\"'`,;\u201c\u201d\u201e\u2018\u2019"  # Phones type curly quotes.
_OF_THE_WORK = ("key", "lock name", "arguments")


class Word(NamedTuple):
    typed: str
    text: str  # without the quotes or the # around it
    day: Period | None = None  # if it is a date
    argument: tuple[str, str] | None = None  # if it is name=value
    unlike_hooks: Collection[str] = ()  # those known to have no parameter of that name
    row_id: int | None = None  # if the whole search is this number

    @property
    def is_number(self) -> bool:
        """Whether it begins or ends with a digit, as 4711 and order:4711 do."""
        is_plain = self.day is None and re.fullmatch(r"[\w:./@#-]+", self.text, re.ASCII)
        return bool(is_plain) and (self.text[0].isdigit() or self.text[-1].isdigit())


class Filter(NamedTuple):
    hook: str | None = None
    key: str | None = None
    lock_name: str | None = None
    words: Sequence[Word] = ()
    period: Period | None = None  # in which an event is due, or a run began
    status: str | None = None  # of runs
    given_up: bool = False  # of runs
    names_the_work: bool = False  # The words must be in the key or the arguments.
    row_id: int | None = None
    skip: Sequence[int] = ()

    @property
    def share(self) -> float:
        """Of a page's time. With words, a page scans twice: first for the best matches."""
        return 0.5 if self.words else 1

    def best_matches(self) -> Iterator["Filter"]:
        """Narrower filters, for the rows that go to the top. Where an index serves one, its rows may be of any age."""
        if not self.words:
            return
        first, day = self.words[0], next((word.day for word in self.words if word.day), None)
        # No index finds a key or an id among the runs that were given up.
        is_one_word = len(self.words) == 1 and not self.given_up
        if is_one_word and self.key is None and first.text.isascii() and len(first.text) <= NAME_LENGTH:
            yield self._replace(key=first.text)
        yield self._replace(period=day) if day and not self.period else self._replace(names_the_work=True)
        if is_one_word and first.row_id is not None:
            yield self._replace(row_id=first.row_id)


def parse_words(typed: Sequence[str], zone: ZoneInfo, hooks: Mapping[str, Hook]) -> list[Word]:
    if number := re.fullmatch(r"(?:(?:run|event) )?([0-9]{1,18})", " ".join(map(_bare, typed)), re.IGNORECASE):
        return [Word(" ".join(typed), number[1], row_id=int(number[1]))]
    words = []
    for each in typed:
        word = Word(each, text := _bare(each), parse_day(text, zone))
        if named := re.fullmatch(r"(\w+)=(.+)", text):
            unlike = [name for name, hook in hooks.items() if not _has_parameter(hook, named[1])]
            word = word._replace(argument=(named[1], _bare(named[2])), unlike_hooks=unlike)
        words.append(word)
    return words


def parse_day(text: str, zone: ZoneInfo) -> Period | None:
    """None unless the text is a date such as 2026-03-10."""
    if not re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", text):
        return None
    try:
        start = datetime.combine(date.fromisoformat(text), time(), zone)
        return to_micros(start), to_micros(start + timedelta(days=1)) - 1
    except (ValueError, OverflowError):
        return None


def _bare(word: str) -> str:
    return re.sub(r"^#(?=\d)", "", word.strip(_PUNCTUATION)) or word


def _has_parameter(hook: Hook, name: str) -> bool:
    return any(callback.signature and name in callback.signature.parameters for callback in hook.callbacks)


class Search:
    """Conditions on the table of events or of runs. No index serves them."""

    def __init__(self, store: StoreBase, table: sa.Table, words: Sequence[Word]) -> None:
        self._store = store
        self._table = table
        self._words = words
        # Names are bytes on MySQL.
        columns = {"key": table.c.event_key, "lock name": table.c.lock_name, "hook": table.c.hook}
        self._names = {place: sa.cast(column, sa.String) for place, column in columns.items()}
        self._found = [self._places_of(word) for word in words]

    def matches(self) -> list[Condition]:
        """Every word is somewhere."""
        return [sa.or_(*places.values()) for places in self._found]

    def names_the_work(self) -> Condition:
        """It matches, and by its key or arguments: with each number whole, or else with any word."""
        numbers = [word for word in self._words if word.is_number]
        columns = (self._names["key"], self._names["lock name"], self._table.c.args, self._table.c.kwargs)
        whole = [sa.or_(*(_has_whole(column, word.text) for column in columns)) for word in numbers]
        mentioned = sa.or_(*(places[place] for places in self._found for place in _OF_THE_WORK))
        # CASE keeps the costly tests for the rows that passed the cheap one.
        return sa.case((mentioned, sa.case((sa.and_(*self.matches(), *whole), 1), else_=0)), else_=0) == 1

    def places(self) -> dict[str, Condition]:
        """By the name of each place, whether it has any of the words."""
        names = dict.fromkeys(place for places in self._found for place in places)
        return {name: sa.or_(*(places[name] for places in self._found if name in places)) for name in names}

    def _places_of(self, word: Word) -> dict[str, Condition]:
        table, tables = self._table, self._store.tables
        # Databases agree only on the case of ASCII letters, and know nothing of letters that JSON has escaped.
        text = word.text
        spellings = sorted({text} if text.isascii() else {text, text.lower(), text.upper(), text.title()})
        escaped = {json.dumps(spelling)[1:-1] for spelling in spellings}
        escaped |= {spelling.replace('\\"', '"') for spelling in escaped}
        storable = [self._store.storable(spelling) for spelling in spellings]
        places: dict[str, Condition] = {"arguments": _has(table.c.args, escaped) | _has(table.c.kwargs, escaped)}
        if word.argument is not None:
            places["arguments"] |= self._has_argument(*word.argument, word.unlike_hooks)
        places |= {place: _has(column, storable) for place, column in self._names.items()}
        if word.row_id is not None:
            places["id"] = table.c.id + 0 == word.row_id
        if word.day is not None:
            places["date"] = (table.c.get("started_at", table.c.due_at) + 0).between(*word.day)
        if table is tables.runs:
            status, details = table.c.status + "", tables.run_details
            printed = sa.select(details.c.run_id).where(
                details.c.run_id == table.c.id, _has(details.c.output, storable)
            )
            places["output"] = sa.case((status != "succeeded", printed.scalar_subquery())).is_not(None)
            places |= {"error": _has(table.c.error, storable), "host": _has(table.c.host, storable)}
            named = [each for each in STATUSES if text.lower() in (each, *each.split("_"))]
            if named:
                places["status"] = status.in_(FAILURES if named == ["failed"] else named)
        return places

    def _has_argument(self, name: str, value: str, unlike_hooks: Collection[str]) -> Condition:
        """As a keyword, as the key of an object, or by position where the hook may have such a parameter."""
        args, kwargs, forms = self._table.c.args, self._table.c.kwargs, (json.dumps(value)[1:-1], json.dumps(value))
        named = [f"{json.dumps(name)}:{form}{end}" for form in forms for end in ",}"]
        placed = [f"{start}{form}{end}" for form in forms for start in "[," for end in ",]"]
        in_args = _has(args, named) | (_has(args, placed) & (self._table.c.hook + "").not_in(unlike_hooks))
        return (_has(args, forms[:1]) & in_args) | (_has(kwargs, forms[:1]) & _has(kwargs, named))


def _has(column: sa.ColumnElement[str], spellings: Collection[str]) -> Condition:
    return sa.or_(*(column.icontains(spelling, autoescape=True) for spelling in sorted(spellings)))


def _has_whole(column: sa.ColumnElement[str], word: str) -> Condition:
    return sa.func.lower(column).regexp_match(f"(^|[^0-9a-z]){word.lower().replace('.', '[.]')}([^0-9a-z]|$)")
