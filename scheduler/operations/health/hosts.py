"""Findings about ``per_host`` commands. Hosts come and go, and one that has gone can never clear an error."""

import shlex
from collections.abc import Collection, Mapping

from scheduler.domain.commands import split_host
from scheduler.domain.model import Finding
from scheduler.domain.registry import Hook
from scheduler.domain.times import DAY, describe_duration
from scheduler.operations.reports.overview import HookSummary, Overview


def allow_for_gone_hosts(
    findings: Collection[Finding], overview: Overview, known: Mapping[str, Hook], late_after: int
) -> list[Finding]:
    """Replaces all that was found about the hook of a host that has gone with one warning."""
    commands = {split_host(name)[0] for name, hook in known.items() if hook.per_host}
    elsewhere = {name for name in overview.hooks if name not in known and split_host(name)[0] in commands}
    gone = {name for name in elsewhere if _has_gone(overview.hooks[name], overview.now, late_after)}
    kept = [
        finding
        for finding in findings
        if finding.hook not in gone and not (finding.kind == "unknown_hook" and finding.hook in elsewhere)
    ]
    waiting = [hook for name, hook in overview.hooks.items() if name in gone and hook.pending and not hook.paused]
    return kept + [_gone(hook, overview.now) for hook in waiting]


def _has_gone(hook: HookSummary, now: int, late_after: int) -> bool:
    """A host whose trigger comes seldom has not gone until it misses an event."""
    silence = now - (hook.seen_at or 0)
    missed = hook.next_event is not None and now - hook.next_event.due_at > late_after
    return not hook.open_runs and silence > late_after and (missed or (hook.next_event is None and silence > DAY))


def _gone(hook: HookSummary, now: int) -> Finding:
    since = "" if hook.seen_at is None else f" for {describe_duration(now - hook.seen_at)}"
    message = f"Host {split_host(hook.name)[1]} has made no pass{since}, so its events wait."
    advice = f"Start its trigger. If the host is gone for good: `hookcron event unschedule {shlex.quote(hook.name)}`."
    return Finding("host_gone", hook.name, "warning", message, advice)
