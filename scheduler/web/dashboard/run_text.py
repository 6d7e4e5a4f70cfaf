"""A run's output, as a terminal would show it."""

import re
from collections.abc import Iterator
from functools import lru_cache

from markupsafe import Markup, escape
from rich.ansi import AnsiDecoder
from rich.color import ColorSystem
from rich.style import Style
from rich.text import Text

from scheduler.web.dashboard.wording import visible

_BEFORE_A_WORD = 60  # characters
_ERASE_LINE, _ERASE_REST = "\x1b[2K", re.compile(r"\x1b\[0?K")
_TO_FIRST_COLUMN = re.compile(r"\r|\x1b\[[01]?G")


def as_terminal(output: object) -> Markup:
    """In colour, and with only the last state of a ``\\r`` meter."""
    return Markup("\n".join(map(_line_as_html, _screen(str(output)))))


def last_line(output: str) -> str | None:
    """The last that is not blank, as plain text."""
    shown = (next(_screen(line)).plain.strip() for line in reversed(output.split("\n")))
    return next(filter(None, shown), None)


def line_with(word: str, text: str) -> str | None:
    """The last line that has this word, from a little before it, as plain text."""
    for line in reversed(text.splitlines()):
        if word.lower() in line.lower():
            plain = last_line(line) or ""
            return plain[max(plain.lower().find(word.lower()) - _BEFORE_A_WORD, 0) :]
    return None


def _screen(output: str) -> Iterator[Text]:
    decoder = AnsiDecoder()
    for line in output.replace(_ERASE_LINE, "\r\x1b[K").split("\n"):
        shown = Text()
        for part in _TO_FIRST_COLUMN.split(line):
            text = decoder.decode_line(part)
            covers_all = len(text) >= len(shown) or _ERASE_REST.search(part)
            shown = text if covers_all else text + shown[len(text) :] if text else shown
        yield shown


def _line_as_html(line: Text) -> str:
    def piece(start: int, end: int | None) -> str:
        return str(escape("\t".join(map(visible, line.plain[start:end].split("\t")))))

    html, done = [], 0
    for start, end, style in line.spans:
        if isinstance(style, Style) and (classes := _classes(style)):
            html += [piece(done, start), f'<span class="{classes}">{piece(start, end)}</span>']
            done = end
    return "".join([*html, piece(done, None)])


@lru_cache(256)
def _classes(style: Style) -> str:
    """The pages' security policy forbids inline styles, so each colour becomes the nearest of the basic 16."""
    colours = {"fg": style.color, "bg": style.bgcolor}
    basic = {kind: colour.downgrade(ColorSystem.STANDARD).number for kind, colour in colours.items() if colour}
    names = [f"{kind}{number % 8}" for kind, number in basic.items() if number is not None]
    return " ".join([*names, *(name for name in ("bold", "dim", "italic", "underline") if getattr(style, name))])
