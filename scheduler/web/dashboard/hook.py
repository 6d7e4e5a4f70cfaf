"""The page of one hook: its schedule, its policies, and how long its latest runs took."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from werkzeug.exceptions import NotFound
from werkzeug.wrappers import Response

from scheduler.domain.registry import Hook
from scheduler.operations.reports.overview import newest_groups
from scheduler.operations.reports.search import Filter
from scheduler.operations.reports.waiting import Waiting
from scheduler.web.dashboard.page_context import PageContext
from scheduler.web.dashboard.wording import count, duration

_CHARTED = 60
_EVENTS = 5
_KEYS = 200
_FEWEST_TO_COMPARE = 3


class Trend(NamedTuple):
    """The median durations of the latest successes, and of as many before them."""

    runs: int
    latest: int
    earlier: int


def hook(ctx: PageContext) -> Response:
    store, name = ctx.store, ctx.named_hook()
    browsing, known = ctx.browsing, ctx.known(name)
    with ctx.session() as session:
        stored, waiting = store.hooks.get(session, name), Waiting(store, session)
        events = browsing.events(session, wanted=Filter(name), after=None, size=_EVENTS)
        paused_keys = browsing.paused_keys(session, name, _KEYS + 1)
        groups = newest_groups(store, session, name)
        runs = browsing.runs(session, wanted=Filter(name), before=None, size=_CHARTED).rows
    if not (known or stored or events.rows or runs):
        raise NotFound(f"There is no hook “{name}”.")
    ended = [run for run in reversed(runs) if type(run.started_at) is int and type(run.finished_at) is int]
    # A crashed run's end is only when somebody noticed, which may be hours later.
    bars = [(run, 0 if run.status == "crashed" else max(run.finished_at - run.started_at, 0)) for run in ended]
    return ctx.render(
        "hook.html",
        name=name,
        known=known,
        policies=known and list(_policies(known)),
        paused=stored is not None and stored.paused,
        paused_keys=paused_keys[:_KEYS],
        has_more_keys=len(paused_keys) > _KEYS,
        events=events,
        waiting=waiting,
        groups=groups,
        bars=bars,
        trend=_trend([took for run, took in bars if run.status == "succeeded"]),
    )


def _trend(durations: Sequence[int]) -> Trend | None:
    if (half := len(durations) // 2) < _FEWEST_TO_COMPARE:
        return None
    return Trend(half, statistics.median_low(durations[-half:]), statistics.median_low(durations[-2 * half : -half]))


def _policies(hook: Hook) -> Iterator[tuple[str, Any]]:
    """Under the names that the code gives them. The first four are shown even if it does not state them."""
    if isinstance(hook.backoff, tuple):
        backoff = ", ".join(map(duration, hook.backoff))
    else:
        backoff = f"{duration(hook.backoff)}, doubling each time"
    yield from {
        "retries": hook.retries or "None",
        "timeout": "None" if hook.timeout is None else duration(hook.timeout),
        "concurrency": f"{count(hook.concurrency, 'run')} at a time",
        "queue": hook.queue,
    }.items()
    others = {
        "backoff": hook.retries and backoff,
        "expires": hook.expires and f"{duration(hook.expires)} after it is due",
        "catch_up": hook.catch_up and "Every missed occurrence runs",
        "rate": hook.rate and f"{count(hook.rate.starts, 'start')} in {duration(hook.rate.span)}",
        "rate_by": hook.rate_by,
        "lock_name": hook.lock_name != hook.name and hook.lock_name,
        "formerly": ", ".join(hook.formerly),
        "on_failure": hook.on_failure,
        "ping": hook.ping and "Set",  # Its address is a secret.
        "isolate": hook.isolate and "Each run has a process of its own",
        "per_host": hook.per_host and "Each host runs its own",
        "keep_result": hook.keep_result and "Results are stored",
    }
    yield from ((policy, value) for policy, value in others.items() if value)
