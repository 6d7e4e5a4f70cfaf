"""Findings about work that waits: late events, backlogs, unknown hooks, and triggers or hosts that have gone."""

import shlex
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property

from scheduler.domain.commands import split_host
from scheduler.domain.model import Finding, Severity
from scheduler.domain.registry import Hook
from scheduler.domain.settings import Settings
from scheduler.domain.times import DAY, HOUR, describe_duration
from scheduler.operations.reports.inspection import Inspection
from scheduler.operations.reports.overview import HookSummary, Overview
from scheduler.operations.reports.waiting import Waiting

_START_A_TRIGGER = "Run `hookcron tick` every minute from the system cron, or keep `hookcron work` running."
_RESTART_TRIGGERS = "The triggers run code without it: restart them on the code that has it."
_BACKLOG_AGE = HOUR


def trigger_findings(
    overview: Overview, inspection: Inspection, waiting: Waiting, known: Mapping[str, Hook], settings: Settings
) -> Iterator[Finding]:
    late_after = settings.late_after
    triggers = _Triggers(overview, settings, inspection.last_manual_pass())
    delays = _Delays(overview, inspection, waiting, late_after)
    if triggers.last_seen is not None and not triggers.alive:
        message = f"No trigger has made a pass for {describe_duration(overview.now - triggers.last_seen)}."
        yield Finding("no_trigger", None, "warning", message, _START_A_TRIGGER)
    # No trigger may have reached a new store yet, and a live trigger may be about to store a new schedule.
    forsaken = not triggers.alive and overview.now - inspection.created_at() > late_after
    for hook in overview.hooks.values():
        if hook.paused:
            continue
        if hook.name in known and _lacks_its_schedule(known[hook.name], hook, overview):
            message = "It declares a schedule that no trigger has stored, so it has never been due."
            advice = _RESTART_TRIGGERS if triggers.alive else _START_A_TRIGGER
            yield Finding("unscheduled", hook.name, "error" if forsaken else "warning", message, advice)
        if hook.next_event is None:
            continue
        lateness = overview.now - hook.next_event.due_at
        if hook.name not in known and not triggers.know(hook):
            yield _unknown(hook, "error" if lateness > late_after else "warning")
        elif (
            lateness > late_after and not triggers.work_on(hook) and (since := delays.late_since(hook.name)) is not None
        ):
            yield from triggers.explain_lateness(hook, overview.now - since)
        elif lateness > (patience := max(_BACKLOG_AGE, late_after)):
            yield from _backlog(hook, known.get(hook.name), overview.now, patience, inspection, waiting)
    yield from _unknown_alerts(overview, known, triggers)


def _lacks_its_schedule(known: Hook, hook: HookSummary, overview: Overview) -> bool:
    if known.schedule is None or known.name != hook.name:
        return False
    return not any(overview.hooks[name].declared for name in (hook.name, *known.formerly) if name in overview.hooks)


class _Delays:
    """An event is not late while it waits for its rate or its lock name, nor for ``late_after`` after that."""

    def __init__(self, overview: Overview, inspection: Inspection, waiting: Waiting, late_after: int) -> None:
        self._overview = overview
        self._inspection = inspection
        self._waiting = waiting
        self._lately = overview.now - late_after

    def late_since(self, hook: str) -> int | None:
        """The due time of the hook's oldest late event, if it has one."""
        if self._waiting.rate_until(hook) >= self._lately:
            return None
        events = list(self._inspection.events_due_before(hook, self._lately))
        over_rate = self._waiting.names_over_rate(hook, {name for _, name in events}, self._lately)
        events = [(due_at, name) for due_at, name in events if name not in over_rate]
        return min((due_at for due_at, name in events if name is None or not self._in_use(name)), default=None)

    def _in_use(self, lock_name: str) -> bool:
        return self._waiting.is_held(lock_name) or lock_name in self._released_lately

    @cached_property
    def _released_lately(self) -> set[str | None]:
        # A long run is no longer among the newest when it ends, but may well be its hook's last.
        last = (run for hook in self._overview.hooks.values() for run in hook.last_by_status.values())
        names = {run.lock_name for run in last if (run.finished_at or 0) >= self._lately}
        return names | self._inspection.lock_names_released_since(self._lately)


class _Triggers:
    def __init__(self, overview: Overview, settings: Settings, manual_at: int | None) -> None:
        self._late_after, self._gap = settings.late_after, settings.trigger_gap
        self._lately = overview.now - self._late_after
        self._live = [lease for lease in overview.leases if not lease.expired]
        hooks = overview.hooks.values()
        self.last_seen = max((hook.seen_at for hook in hooks if hook.seen_at is not None), default=None)
        # Hooks that share a lock wait for each other, so the others are not late while one makes progress.
        self._working = {hook.lock_name for hook in hooks if self._is_working(hook, overview.now)}
        self._blocked = {lease.name for lease in overview.leases if lease.expired}
        self._blocked |= {hook.lock_name for hook in hooks if hook.open_runs}
        # Runs are a sign of a trigger at work on a long pass, unless somebody has started a pass by hand since.
        last_was_manual = manual_at is not None and manual_at > (self.last_seen or 0)
        self.alive = (bool(self._working) and not last_was_manual) or (
            self.last_seen is not None and self.last_seen >= overview.now - self._gap
        )

    def _is_working(self, hook: HookSummary, now: int) -> bool:
        """In a healthy run, or between two: a backlog's holder gives way, and the next pass takes it up."""
        tokens, last = {lease.token for lease in self._live}, hook.last_run
        if hook.open_runs and any(run.token in tokens and now <= (run.deadline_at or now) for run in hook.open_runs):
            return True
        return last is not None and (last.finished_at or 0) >= self._lately

    def know(self, hook: HookSummary) -> bool:
        """Whether the latest triggers knew the hook, however long ago they came."""
        if hook.seen_at is None or self.last_seen is None:
            return False
        return self.last_seen - hook.seen_at <= self._gap or hook.lock_name in self._working

    def work_on(self, hook: HookSummary) -> bool:
        return hook.lock_name in self._working

    def explain_lateness(self, hook: HookSummary, lateness: int) -> Iterator[Finding]:
        waiting = "An event is" if hook.due == 1 else f"{hook.due_count} events are due, the oldest"
        message = f"{waiting} {describe_duration(lateness)} late."
        holder = next((lease for lease in self._live if lease.name == hook.lock_name), None)
        if hook.lock_name in self._blocked:
            advice = f"It waits for the lock {hook.lock_name!r}, whose holder is stuck: see to that first."
        elif holder is not None:
            if holder.read_at - holder.acquired_at > self._late_after:
                advice = f"{holder.holder} holds it with cron.lock(). It will run once that lets go."
                yield Finding("late", hook.name, "warning", message, advice)
            return
        elif not self.alive:
            advice = _START_A_TRIGGER
        elif not self.know(hook):
            advice = _RESTART_TRIGGERS
        else:
            advice = "Triggers come, yet cannot start it. Read their log; if every thread is taken, raise threads=."
        yield Finding("late", hook.name, "error", message, advice)


def _backlog(
    hook: HookSummary, known: Hook | None, now: int, patience: int, inspection: Inspection, waiting: Waiting
) -> Iterator[Finding]:
    """Events that are not late, since their hook is at work or over its rate, and that still have waited long."""
    starts = inspection.starts_since(hook.name, now - HOUR)
    overdue = inspection.events_due_before(hook.name, now - patience)
    if hook.due < 2 or not overdue or not (starts or _waits_for_rate(hook, waiting, now)):
        return
    message = (
        f"{hook.due_count} events are due, the oldest for {describe_duration(now - overdue[0].due_at)}, "
        f"and {starts} started in the last hour."
    )
    advice = "To start more, trigger more often or keep `hookcron work` running, or raise concurrency= and threads=."
    if known is not None and (rate := known.rate) is not None:
        each = " for each lock name" if known.rate_by else ""
        advice += f" Its rate= allows no more than {rate.starts:,} in {describe_duration(rate.span)}{each}."
    yield Finding("backlog", hook.name, "warning", message, advice)


def _waits_for_rate(hook: HookSummary, waiting: Waiting, now: int) -> bool:
    names = [] if hook.next_event is None else [hook.next_event.lock_name]
    return waiting.rate_until(hook.name) > now or bool(waiting.names_over_rate(hook.name, names, now))


def _unknown(hook: HookSummary, severity: Severity) -> Finding:
    waiting = "An event waits" if hook.pending == 1 else f"{hook.pending_count} events wait"
    advice = "Check the name's spelling. Start a trigger on code that registers it, or cancel its events."
    return Finding("unknown_hook", hook.name, severity, f"{waiting} for a hook that no process knows.", advice)


def _unknown_alerts(overview: Overview, known: Mapping[str, Hook], triggers: _Triggers) -> Iterator[Finding]:
    """A misspelt ``on_failure`` should show before the failure. Once its event waits, ``_unknown`` reports it."""
    for name, user in {hook.on_failure: hook.name for hook in known.values() if hook.on_failure}.items():
        alert = overview.hooks.get(name)
        if name not in known and (alert is None or not (alert.next_event or triggers.know(alert))):
            message = f"Hook {user!r} names it in on_failure, but no process knows it, so no alert would run."
            advice = "Check the name's spelling, or start a trigger on code that registers it."
            yield Finding("unknown_hook", name, "warning", message, advice)


def allow_for_gone_hosts(
    findings: Collection[Finding], overview: Overview, known: Mapping[str, Hook], late_after: int
) -> list[Finding]:
    """A host that has gone can never clear an error, so one warning replaces all about its ``per_host`` command."""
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
