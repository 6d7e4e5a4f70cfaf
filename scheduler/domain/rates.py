"""A hook's rate: at most so many starts in any span of a given length."""

import re
from typing import NamedTuple

from scheduler.domain import limits
from scheduler.domain.times import UnreadableDuration, parse_duration, refusal
from scheduler.errors import InvalidInput

_FORM = re.compile(r"(\d+|\d{1,3}(?:[, _]\d{3})+)(?: ?/ ?| (?:per|an?|each|every) )([^/]+)", re.ASCII)
_FORMS = "give a whole number of starts and a span, as in '10/s', '100/m' or '5000/2h'"
_LONGEST_TEXT = 100


class Rate(NamedTuple):
    starts: int
    span: int  # microseconds


def parse_rate(value: object) -> Rate:
    """Text such as ``"10/s"``, ``"5,000/2h"`` or ``"100 per minute"``."""
    short = isinstance(value, str) and len(value) <= _LONGEST_TEXT
    match = _FORM.fullmatch(" ".join(str.lower(value).split())) if isinstance(value, str) and short else None
    if match is None:
        raise refusal("rate", value, f"is not a rate: {_FORMS}")
    starts, span = int(re.sub(r"\D", "", match[1])), match[2]
    if starts == 0:
        raise refusal("rate", value, "allows no start: to stop a hook, pause it")
    if starts > limits.RATE_STARTS:
        raise refusal("rate", value, f"has more than {limits.RATE_STARTS:,} starts: give fewer, in a shorter span")
    try:
        return Rate(starts, parse_duration(f"1 {span}" if span[0].isalpha() else span, "span"))
    except UnreadableDuration:
        raise refusal("rate", value, f"is not a rate: {_FORMS}") from None
    except InvalidInput:
        raise refusal(
            "rate", value, "has no usable span: give a positive one in seconds, minutes, hours or days"
        ) from None
