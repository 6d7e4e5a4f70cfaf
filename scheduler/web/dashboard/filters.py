"""What a list is narrowed to. All of it is in the address."""

from typing import Any

from werkzeug.wrappers import Response

from scheduler.domain import limits
from scheduler.domain.model import parse_status
from scheduler.domain.names import check_name
from scheduler.errors import InvalidInput
from scheduler.operations.reports.search import Filter, parse_day, parse_words
from scheduler.web.dashboard.page_context import PageContext

GIVEN_UP = "given_up"


def read_filter(ctx: PageContext) -> Filter:
    values = ctx.request.values
    key, lock_name = (values.get(name, "") for name in ("key", "lock_name"))
    status = values.get("status", "").strip()
    given_up = status.lower().replace(" ", "_").replace("-", "_") == GIVEN_UP
    zone, day = ctx.times.zone, values.get("date", "").strip()
    if (period := parse_day(day, zone)) is None and day:
        raise InvalidInput(f"date must be a day such as 2026-03-10, not {day[:40]!r}")
    return Filter(
        hook=ctx.hook(),
        key=check_name(key, "the key") if key else None,
        lock_name=check_name(lock_name, "the lock name") if lock_name else None,
        words=parse_words(_words(values.get("q", "")), zone, ctx.services.registry.hooks),
        period=period,
        status=parse_status(status[:40]) if status and not given_up else None,
        given_up=given_up,
    )


def query_of(ctx: PageContext, wanted: Filter) -> dict[str, Any]:
    return {
        "q": " ".join(word.typed for word in wanted.words),
        "hook": wanted.hook,
        "key": wanted.key,
        "lock_name": wanted.lock_name,
        "date": ctx.request.values.get("date", "").strip(),
        "status": GIVEN_UP if wanted.given_up else wanted.status,
        "size": ctx.number("size", 1, limits.PAGE_SIZE),
    }


def search(ctx: PageContext) -> Response:
    """The form is posted, since a pasted traceback is longer than servers let an address be."""
    query = query_of(ctx, wanted := read_filter(ctx))
    # Spaces around a pasted name are seldom part of it. A link keeps them.
    query.update(key=(wanted.key or "").strip(), lock_name=(wanted.lock_name or "").strip())
    return ctx.redirect(ctx.url(ctx.request.path.removesuffix("/search"), **query))


def _words(text: str) -> tuple[str, ...]:
    """Of a long text, those that tell most: the last, where an exception is named, then numbers and long words."""
    if "\0" in text:
        raise InvalidInput("a search cannot hold NUL")
    words = list(dict.fromkeys(filter(None, (word.removesuffix("…")[: limits.SEARCH_LENGTH] for word in text.split()))))
    half = limits.SEARCH_WORDS // 2
    others = sorted(words[:-half], key=lambda word: (any(map(str.isdigit, word)), len(word)))
    kept = {*words[-half:], *others[-half:]}
    return tuple(word for word in words if word in kept)
