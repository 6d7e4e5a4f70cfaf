"""Findings about failures that other successes would hide: a key that keeps failing, and work that was given up."""

import shlex
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice

from scheduler.domain.model import Finding
from scheduler.operations.reports.overview import Count, Overview
from scheduler.store.connection.session import Session
from scheduler.store.failures import FailingKey, Failures

_COUNTED = 1000


def count_given_up(failures: Failures, session: Session) -> dict[str, Count]:
    """For each hook, among the newest."""
    hooks = [row.hook for row in islice(failures.given_up(session), _COUNTED + 1)]
    return {hook: Count(n, more=len(hooks) > _COUNTED) for hook, n in Counter(hooks[:_COUNTED]).items()}


def failure_findings(
    overview: Overview, failures: Failures, session: Session, reported: Collection[str | None]
) -> Iterator[Finding]:
    """One for each hook at most, and none for those whose failures are ``reported`` already."""
    keys: dict[str, list[FailingKey]] = {}
    for key in failures.failing_keys(session):
        keys.setdefault(key.hook, []).append(key)
    for name, hook in overview.hooks.items():
        if name in reported:
            continue
        if name in keys and not hook.paused:
            yield _failing_keys(keys[name])
        elif count := overview.given_up.get(name):
            runs = "A run has failed its" if count == Count(1) else f"{count} runs have failed their"
            advice = f"Retry or dismiss what `hookcron failures list --hook={shlex.quote(name)}` shows."
            yield Finding("given_up", name, "warning", f"{runs} last attempt, so that work is not done.", advice)


def _failing_keys(keys: list[FailingKey]) -> Finding:
    latest = keys[0]
    message = f"The key {latest.key!r} has failed {latest.in_a_row:,} times in a row."
    if len(keys) > 1:
        message = f"{len(keys):,} keys keep failing. {message}"
    advice = f"`hookcron runs show {latest.last_id}` gives the error. A success or a dismissal clears this."
    return Finding("failing", latest.hook, "warning", message, advice)
