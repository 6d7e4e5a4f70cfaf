"""What a command answers with: exit statuses, messages, and listings in WP-CLI's formats, written row by row."""

import csv
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo
from enum import IntEnum
from functools import wraps
from itertools import chain, islice
from typing import Any

import click

from scheduler.domain.model import Summary
from scheduler.errors import LockBusy, LockUnavailable, SchedulerError, StoreUnavailable

Fields = Mapping[str, Callable[[Any], Any]]
Row = Sequence[Any]

# A table's columns are as wide as its first rows need, up to a point; a longer cell pushes the rest along.
_MEASURED_ROWS = 200
_WIDEST_COLUMN = 60

quiet_option = click.option("-q", "--quiet", is_flag=True, help="Print only warnings and errors.")


class Exit(IntEnum):
    """docs/reference/command-line.md lists these."""

    OK = 0
    FAILED = 1  # a run did not succeed, or check found a problem
    USAGE = 2  # bad input or set-up; click's own status for it
    UNAVAILABLE = 3  # the store or the lock service
    STUCK = 4
    BUSY = 75  # EX_TEMPFAIL
    TIMED_OUT = 124  # as timeout(1)

    @classmethod
    def of(cls, error: SchedulerError) -> "Exit":
        if isinstance(error, StoreUnavailable | LockUnavailable):
            return cls.UNAVAILABLE
        return cls.BUSY if isinstance(error, LockBusy) else cls.USAGE

    @classmethod
    def after(cls, summary: Summary) -> "Exit":
        if summary.stuck:
            return cls.STUCK
        if summary.errors:
            return cls.UNAVAILABLE
        return cls.FAILED if summary.failed or summary.timed_out else cls.OK


def fail(message: str, status: Exit = Exit.USAGE) -> click.ClickException:
    error = click.ClickException(message)
    vars(error)["exit_code"] = int(status)
    return error


def printable(text: str, keep: str = "") -> str:
    """With escapes for whatever a terminal would act on, or hide."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)


def as_text(value: object, keep: str = "") -> str:
    if value is None:
        return ""
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), keep)


def stamp(moment: datetime, zone: tzinfo) -> str:
    """WP-CLI's form, which names no zone."""
    return local(moment, zone).isoformat(" ", "seconds")[:19]


def iso(moment: datetime, zone: tzinfo) -> str:
    return local(moment, zone).isoformat(timespec="seconds")


def local(moment: datetime, zone: tzinfo) -> datetime:
    try:
        return moment.astimezone(zone)
    except OverflowError:  # The last hours of 9999 are already 10000 in the east.
        return moment


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def program() -> str:
    """As the user calls it, such as ``manage.py hookcron``, for messages that name a command."""
    return click.get_current_context().find_root().command_path


def say(message: str) -> None:
    print(printable(message), flush=True)


def warn(message: str) -> None:
    print(f"Warning: {printable(message)}", file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Listing:
    """What ``--fields``, ``--field`` and ``--format`` ask for."""

    names: Sequence[str]
    format: str
    bare: bool  # One field's values, without its name.

    def show(self, items: Iterable[Any], fields: Fields) -> None:
        """The first of ``fields`` is an item's id."""
        getters = [fields[name] for name in self.names]
        items = iter(items)
        # A store that is down should fail before a header has been written.
        items = chain(list(islice(items, 1)), items)
        rows = ([get(item) for get in getters] for item in items)
        if self.format == "count":
            print(sum(1 for _ in items))
        elif self.format == "ids":
            ids = map(as_text, map(next(iter(fields.values())), items))
            sys.stdout.writelines(chain(islice(ids, 1), (f" {each}" for each in ids), "\n"))
        elif self.format in ("json", "yaml"):
            records = (row[0] if self.bare else dict(zip(self.names, row, strict=True)) for row in rows)
            sys.stdout.writelines(json_array(records) if self.format == "json" else _yaml(records))
        elif self.format == "csv":
            writer = csv.writer(sys.stdout, lineterminator="\n")
            writer.writerows(chain([] if self.bare else [self.names], (map(_cell, row) for row in rows)))
        else:
            sys.stdout.writelines((f"{as_text(row[0])}\n" for row in rows) if self.bare else _table(self.names, rows))
        sys.stdout.flush()  # Here, where click still knows what to do about a closed pipe.


def listing_options(fields: Iterable[str], default: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Gives a command the three options, as one argument called ``listing``."""
    known = list(fields)

    def choose(given: str, option: str) -> list[str]:
        names = given.lower().replace("-", "_").replace(",", " ").split()
        for name in names or [given]:
            if name not in known:
                raise click.BadParameter(f"no field {name!r}; the fields are {', '.join(known)}", param_hint=option)
        return names

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @click.option(
            "--fields", metavar="A,B", help=f"Of: {', '.join(known)}.  [default: {default.replace(',', ', ')}]"
        )
        @click.option("--field", metavar="NAME", help="Print only this field's values.")
        @click.option(
            "--format",
            "form",
            default="table",
            show_default=True,
            type=click.Choice(["table", "csv", "json", "yaml", "ids", "count"], case_sensitive=False),
        )
        @wraps(command)
        def with_listing(*args: Any, fields: str | None, field: str | None, form: str, **kwargs: Any) -> Any:
            if field is None:
                names = choose(default if fields is None else fields, "--fields")
            elif len(names := choose(field, "--field")) > 1 or fields is not None:
                raise click.UsageError("give one field with --field, or several with --fields")
            return command(*args, listing=Listing(names, form, field is not None), **kwargs)

        return with_listing

    return decorate


def json_array(records: Iterable[object]) -> Iterator[str]:
    """One record a line."""
    opening = "[\n"
    for record in records:
        yield opening + json.dumps(record)
        opening = ",\n"
    yield "[]\n" if opening == "[\n" else "\n]\n"


def _yaml(records: Iterator[object]) -> Iterator[str]:
    try:
        import yaml
    except ModuleNotFoundError:
        raise fail("--format=yaml needs PyYAML: install hookcron[yaml]") from None

    yield yaml.safe_dump(list(islice(records, 1)), sort_keys=False)
    while batch := list(islice(records, 100)):
        yield yaml.safe_dump(batch, sort_keys=False)


def _cell(value: object) -> str:
    text = as_text(value, keep="\n")
    # A spreadsheet would take such text for a formula.
    return f"'{text}" if isinstance(value, str) and text.lstrip().startswith(("=", "+", "-", "@")) else text


def _table(names: Sequence[str], rows: Iterator[Row]) -> Iterator[str]:
    # rich's own Table keeps every row until it prints.
    from rich.cells import cell_len

    lines = chain([list(names)], ([as_text(value) for value in row] for row in rows))
    first = list(islice(lines, _MEASURED_ROWS))
    widths = [min(max(map(cell_len, column)), _WIDEST_COLUMN) for column in zip(*first, strict=True)]
    for line in chain(first, lines):
        cells = (
            cell + " " * (width - (len(cell) if cell.isascii() else cell_len(cell)))
            for cell, width in zip(line, widths, strict=True)
        )
        yield "  ".join(cells).rstrip() + "\n"
