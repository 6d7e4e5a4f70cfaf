"""Reads a list of subscribers as spreadsheets save it."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

_EMAIL_HEADINGS = {"email", "emailaddress", "mail"}
_LOCALE_HEADINGS = {"locale", "language", "lang"}
_EMAIL = re.compile(r"[a-z0-9_%+'=&/-]+(\.[a-z0-9_%+'=&/-]+)*@[a-z0-9-]+(\.[a-z0-9-]+)+")
_LOCALE = re.compile(r"(?P<language>[a-z]{2,3})([-_][a-z0-9]{2,8})*")
_LINES_ABOVE_HEADER = 20


class BadSubscriberFile(ValueError):
    pass


class _Header(NamedTuple):
    line: int
    delimiter: str
    headings: list[str]


def read_subscribers(path: Path) -> dict[str, str | None]:
    """Each address in lower case, with its language if the file gives one."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            return _parse(list(file))
    except UnicodeDecodeError:
        raise BadSubscriberFile(f"{path} is not UTF-8: save it as 'CSV UTF-8'") from None
    except BadSubscriberFile as error:
        raise BadSubscriberFile(f"nothing was imported from {path}: {error}") from None


def _parse(lines: list[str]) -> dict[str, str | None]:
    header = _find_header(lines)
    email_at, locale_at = _column(header, _EMAIL_HEADINGS), _column(header, _LOCALE_HEADINGS)
    locales: dict[str, str | None] = {}
    for line, cells in _rows(lines, header):
        email = "" if email_at is None else cells[email_at].lower()
        if len(email) > 254 or not _EMAIL.fullmatch(email):
            raise BadSubscriberFile(f"line {line}: {email[:80]!r} is not an email address")
        locale = None if locale_at is None else _language(cells[locale_at], line)
        earlier = locales.get(email)
        if locale and earlier and locale != earlier:
            raise BadSubscriberFile(f"line {line}: {email} is listed with both {earlier!r} and {locale!r}: keep one")
        locales[email] = locale or earlier
    return locales


def _find_header(lines: list[str]) -> _Header:
    """The first line that names the email column, which also shows the delimiter."""
    for line, text in enumerate(islice(lines, _LINES_ABOVE_HEADER + 1), 1):
        for delimiter in ",;\t|":
            headings = _headings(next(csv.reader([text[:10_000]], delimiter=delimiter, skipinitialspace=True), []))
            if _EMAIL_HEADINGS.intersection(headings):
                return _Header(line, delimiter, headings)
    raise BadSubscriberFile("it has no header: start it with the line 'email,locale'")


def _headings(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s_-]", "", cell).lower() for cell in cells]


def _column(header: _Header, spellings: set[str]) -> int | None:
    found = [at for at, heading in enumerate(header.headings) if heading in spellings]
    if len(found) > 1:
        names = " and ".join(repr(header.headings[at]) for at in found)
        raise BadSubscriberFile(f"line {header.line}: the columns {names} mean the same: keep one")
    return found[0] if found else None


def _rows(lines: list[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Those that hold something, each as wide as the header."""
    reader = csv.reader(lines[header.line :], delimiter=header.delimiter, skipinitialspace=True, strict=True)
    width, line = len(header.headings), header.line + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[width:]):
                raise BadSubscriberFile(f"line {line} has more cells than the header")
            if any(cells) and _headings(cells) != header.headings:
                yield line, cells + [""] * (width - len(cells))
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise BadSubscriberFile(f"line {line}: {error}; check its quotes") from None


def _language(cell: str, line: int) -> str | None:
    if not cell:
        return None
    if match := _LOCALE.fullmatch(cell.lower()):
        return match["language"]
    raise BadSubscriberFile(f"line {line}: {cell[:80]!r} is not a language code such as 'de' or 'pt-BR'")
