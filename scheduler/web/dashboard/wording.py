"""Stored values as a page shows them. Any of them may come from a corrupt row, so nothing here raises."""

import json
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import quote
from zoneinfo import ZoneInfo

from markupsafe import Markup, escape

from scheduler.domain.model import FAILURES, STATUSES
from scheduler.domain.recurrence import load_recurrence
from scheduler.domain.times import DAY, HOUR, MINUTE, SECOND, to_datetime
from scheduler.errors import InvalidInput
from scheduler.operations.reports.browsing import PREVIEW, version_of
from scheduler.operations.reports.occurrences import Occurrence

SILENT = "holder_silent"  # shown in place of the status of an open run whose lease has lapsed
_UNREADABLE = "unreadable"
# Controls, which a browser hides; marks that reverse the text around them; halves of surrogate pairs.
_HIDDEN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_JSON_ESCAPES = re.compile(r"\\\\|(?:\\u[0-9a-f]{4})+")
_LONGEST_INDENTED = 100_000
_LATER_ATTEMPT = {
    "running": "has begun",
    "waiting": "is queued",
    "succeeded": "succeeded",
    "cancelled": "was cancelled",
    "unknown": "followed",
}
_AFTER_GIVING_UP = {
    "given_up": "Given up",
    "dismissed": "Dismissed",
    "superseded": "A later run succeeded",
    "retried": "Retried with a later run",
}


def visible(text: str) -> str:
    return _HIDDEN.sub(lambda found: ascii(found[0])[1:-1], text)


def finalize(value: object) -> object:
    """Every value passes here on its way into a page, before it is escaped."""
    return visible(value) if type(value) is str else value


def lines(text: object) -> Markup:
    """For a block that keeps its line breaks."""
    return escape("\n".join(visible(line.expandtabs(4)) for line in str(text).replace("\r\n", "\n").split("\n")))


def with_code(text: str) -> Markup:
    """Advice marks its commands with backticks."""
    parts = enumerate(visible(text).split("`"))
    return Markup().join(Markup("<code>{}</code>").format(part) if n % 2 else part for n, part in parts)


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def duration(micros: int) -> str:
    if micros < SECOND:
        return "<1 ms" if 0 < micros < 1000 else f"{micros // 1000} ms"
    if micros < 10 * SECOND:
        return f"{micros / SECOND:.1f}".removesuffix(".0") + " s"
    units = [unit for unit in (("d", DAY), ("h", HOUR), ("min", MINUTE), ("s", SECOND)) if unit[1] <= micros]
    words = []
    for unit, length in units[:2]:
        count, micros = divmod(micros, length)
        words += [f"{count} {unit}"] if count else []
    return " ".join(words)


def status_class(status: object) -> str:
    return str(status) if status in (*STATUSES, SILENT) else "unknown"


def status_label(status: object) -> str:
    return str(status).replace("_", " ").capitalize()


def sequel(run: Any, occurrence: Occurrence) -> str | None:
    """What has become of a run's occurrence, where its own status does not say so."""
    state, has_failed = occurrence.state, run.status in FAILURES
    if run.id == occurrence.latest.id and state == "waiting":
        return "Retry queued" if occurrence.waiting.waits in ("retry", "by hand", None) else "Waits to go on"
    if state == "cancelled" and run.status != "cancelled":
        had_retry = has_failed and (run.retry_delay is not None or run.id != occurrence.latest.id)
        return "Retry cancelled" if had_retry else "Cancelled"
    if run.id != occurrence.latest.id:
        return f"A later attempt {_LATER_ATTEMPT.get(state, 'failed')}"
    return "Finished late" if state == "succeeded" and has_failed else _AFTER_GIVING_UP.get(state)


def schedule(recurrence: Any) -> str:
    try:
        return "Once" if recurrence is None else load_recurrence(recurrence).describe()
    except InvalidInput:
        return "Unreadable schedule"


def preview(row: Any) -> str:
    """The start of a row's arguments. It is not parsed, since the store may have cut it."""
    texts = [str(text) for text in (row.args, row.kwargs) if text not in ("[]", "{}")]
    shown = " ".join(text if len(text) <= PREVIEW else text[:PREVIEW] + "…" for text in texts)
    return _JSON_ESCAPES.sub(lambda found: found[0] if found[0] == "\\\\" else json.loads(f'"{found[0]}"'), shown)


def work(row: Any) -> str:
    """Which of a hook's many events or runs this is."""
    parts = [f"key “{row.event_key}”" if row.event_key else "", f"arguments {text}" if (text := preview(row)) else ""]
    return f"“{row.hook}”" + (f" ({', '.join(filter(None, parts))})" if any(parts) else "")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def amount(number: object) -> str:
    return f"{round(number, 2):,}" if isinstance(number, int | float) else _UNREADABLE


def indented(stored: object) -> str:
    text = str(stored)
    try:
        return json.dumps(json.loads(text), ensure_ascii=False, indent=2 if len(text) < _LONGEST_INDENTED else None)
    except (ValueError, RecursionError):
        return text


def is_repeated(moment: datetime) -> bool:
    """Whether the clocks go back over this time."""
    first, second = (moment.replace(fold=fold).utcoffset() or timedelta() for fold in (0, 1))
    return first > second


@dataclass(frozen=True)
class Times:
    """Instants in the scheduler's time zone, and against the store's present time."""

    zone: ZoneInfo
    now: int | None

    def local(self, micros: Any) -> datetime | None:
        try:
            return to_datetime(micros).astimezone(self.zone)
        except (TypeError, OverflowError, ValueError):
            return None

    def at(self, micros: Any) -> str:
        moment = self.local(micros)
        if moment is None:
            return _UNREADABLE
        offset = f" {moment.isoformat()[-6:]}" if is_repeated(moment) else ""
        return f"{moment:%Y-%m-%d %H:%M:%S}{offset}"

    def exactly(self, micros: Any) -> str:
        moment = self.local(micros)
        if moment is None:
            return _UNREADABLE
        return f"{moment:%Y-%m-%d %H:%M:%S}.{moment.microsecond // 1000:03} {moment:%Z}"

    def relative(self, micros: Any) -> str:
        if self.now is None or self.local(micros) is None:
            return _UNREADABLE
        distance = abs(micros - self.now)
        if distance < SECOND:
            return "now"
        words = duration(distance - distance % (MINUTE if distance >= MINUTE else SECOND))
        return f"in {words}" if micros > self.now else f"{words} ago"

    def between(self, start: Any, end: Any) -> str:
        """Up to now if there is no end."""
        end = self.now if end is None else end
        return duration(max(0, end - start)) if type(start) is int and type(end) is int else _UNREADABLE

    def is_past(self, micros: Any, by: int = 0) -> bool:
        return type(micros) is int and self.now is not None and micros + by <= self.now


FILTERS: dict[str, Callable[..., Any]] = {
    "amount": amount,
    "count": count,
    "duration": duration,
    "indented": indented,
    "lines": lines,
    "preview": preview,
    "quoted": lambda text: quote(str(text), safe=""),
    "schedule": schedule,
    "sequel": sequel,
    "status_class": status_class,
    "status_label": status_label,
    "version": version_of,
    "row_id": lambda name: f"{zlib.crc32(ascii(name).encode()):x}",
    "with_code": with_code,
}
