"""The text of a crontab, as crontab(5) defines it, and the comments by which it speaks to hookcron."""

import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from scheduler.errors import InvalidInput

_COMMENT = re.compile(r"#+\s*hookcron(-file)?\s*:(.*)", re.IGNORECASE)
_VARIABLE = re.compile(r"""("[^"=]+"|'[^'=]+'|[^\s="']+)\s*=\s*(.*)""")
# cronie takes a leading dash to mean "keep this out of syslog".
_ENTRY = re.compile(r"-?(@\S*|[\d*~]\S*(?:\s+\S+){0,4})\s*(.*)")
_DISABLED_ENTRY = re.compile(r"#+\s*(@[a-z]+\s|([\d*][\d*,/-]*\s+){3})")
_COMMAND_AND_INPUT = re.compile(r"((?:\\.?|[^\\%])*)%?(.*)")
_ESCAPE_OR_PERCENT = re.compile(r"\\.|%")
_DAY = "(?:sun|mon|tue|wed|thu|fri|sat)"
_TIME_FIELD = re.compile(rf"(?:[*?]\S*|\d[\d,/#L-]*|{_DAY}(?:[,/#-](?:{_DAY}|\d))*)(?=\s)", re.IGNORECASE)

_LINE_OPTIONS = (
    *("name", "timeout", "retries", "backoff", "expires", "lock_name", "queue"),
    *("ping", "on_failure", "per_host", "detach", "skip"),
)
_FILE_OPTIONS = (
    *("format", "lock", "lock_names", "lock_namespace", "lock_ca_file", "table_prefix"),
    *("lease", "heartbeat", "grace", "wait_timeout", "keep_runs", "late_after"),
)


class Problem(NamedTuple):
    number: int
    reason: str


@dataclass(frozen=True)
class Entry:
    number: int
    schedule: str
    text: str  # All that follows the schedule, so with the user field if there is one.
    variables: Mapping[str, str] = field(repr=False)
    options: Mapping[str, str] = field(repr=False)


@dataclass
class Crontab:
    entries: list[Entry] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    options: dict[str, str] = field(default_factory=dict)


def parse_crontab(text: str) -> Crontab:
    """Raises InvalidInput only for a bad ``# hookcron-file:`` comment, which concerns every line."""
    crontab, variables = Crontab(), dict[str, str]()
    comments: list[tuple[int, str]] = []  # Those that wait for their line.
    for number, line in enumerate(map(str.strip, [*re.split(r"\r\n?|\n", text), ""]), 1):
        if comment := _COMMENT.fullmatch(line):
            if comment[1]:
                _read_options(number, comment[2], _FILE_OPTIONS, crontab.options)
            else:
                comments.append((number, comment[2]))
        elif _DISABLED_ENTRY.match(line):
            comments = []  # They go with the line that was commented out, and must not name the next.
        elif entry := _ENTRY.fullmatch(line):
            try:
                options: dict[str, str] = {}
                for place, words in comments:
                    _read_options(place, words, _LINE_OPTIONS, options)
                crontab.entries.append(Entry(number, " ".join(entry[1].split()), entry[2], variables, options))
            except InvalidInput as error:
                crontab.problems.append(Problem(number, str(error)))
            comments = []
        elif not line.startswith("#"):
            if variable := _VARIABLE.fullmatch(line):
                variables = {**variables, _unquoted(variable[1]): _unquoted(variable[2])}
            elif line:
                crontab.problems.append(Problem(number, "it is neither NAME=value nor a schedule and a command"))
            crontab.problems += [Problem(place, "no command line stands directly below it") for place, _ in comments]
            comments = []
    return crontab


def split_input(text: str) -> tuple[str, str]:
    """The command, and its standard input: what follows the first bare %, where each further one ends a line.

    As in Debian's cron, two backslashes in the command stand for one. cronie keeps both.
    """
    [(command, rest), *_] = _COMMAND_AND_INPUT.findall(text)
    stdin = _ESCAPE_OR_PERCENT.sub(lambda found: {"%": "\n", r"\%": "%"}.get(found[0], found[0]), rest)
    return re.sub(r"\\([\\%])", r"\1", command), stdin if not stdin or stdin.endswith("\n") else f"{stdin}\n"


def leading_time_field(text: str) -> str | None:
    """The first word after five fields, if it could be a sixth."""
    found = _TIME_FIELD.match(text)
    return found and found[0]


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def _read_options(number: int, text: str, known: Collection[str], options: dict[str, str]) -> None:
    """No message repeats a value, which may be a secret."""
    place = f"the comment on line {number}"
    try:
        words = shlex.split(re.sub(r"""("[^"]*"|'[^']*')|\s*=\s*""", lambda found: found[1] or "=", text))
    except ValueError:
        raise InvalidInput(f"{place} has a quote that is not closed") from None
    for word in words:
        key, equals, value = word.removesuffix(",").partition("=")
        key = key.lower().replace("-", "_")
        if key not in known:
            named = equals and key.isidentifier()  # A bare URL may have "=" in its query.
            what = f"the unknown option {key!r}" if named else "a word that is no option (quote a value with spaces)"
            raise InvalidInput(f"{place} has {what}: the options are {', '.join(known)}")
        if key in options:
            raise InvalidInput(f"{place} gives {key} a second time")
        if not value and (equals or key not in ("per_host", "detach", "skip")):
            raise InvalidInput(f"{place} gives {key} no value: write {key}=VALUE")
        options[key] = value or "true"
