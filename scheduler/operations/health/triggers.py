"""Findings about work that nobody picks up: late events, unknown hooks, and triggers that have stopped."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from scheduler.domain.model import Finding, Severity
from scheduler.domain.registry import Hook
from scheduler.domain.times import describe_duration
from scheduler.operations.reports.inspection import Inspection
from scheduler.operations.reports.overview import HookSummary, Overview
from scheduler.operations.reports.waiting import Waiting

_START_A_TRIGGER = "Run `hookcron tick` every minute from the system cron, or keep `hookcron work` running."
_RESTART_TRIGGERS = "The triggers run code without it: restart them on the code that has it."


def trigger_findings(
    overview: Overview, inspection: Inspection, waiting: Waiting, known: Mapping[str, Hook], late_after: int
) -> Iterator[Finding]:
    triggers = _Triggers(overview, late_after, inspection.last_manual_pass())
    delays = _Delays(overview, inspection, waiting, late_after)
    if triggers.last_seen is not None and not triggers.alive:
        message = f"No trigger has made a pass for {describe_duration(overview.now - triggers.last_seen)}."
        yield Finding("no_trigger", None, "warning", message, _START_A_TRIGGER)
    # No trigger may have reached a new store yet, and a live trigger may be about to store a new schedule.
    forsaken = not triggers.alive and overview.now - inspection.created_at() > late_after
    for hook in overview.hooks.values():
        if hook.paused:
            continue
        if hook.name in known and known[hook.name].schedule is not None and not hook.declared:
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
    yield from _unknown_alerts(overview, known, triggers)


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
        events = self._inspection.events_due_before(hook, self._lately)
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
    def __init__(self, overview: Overview, late_after: int, manual_at: int | None) -> None:
        self._late_after = late_after
        self._lately = overview.now - late_after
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
            self.last_seen is not None and self.last_seen >= self._lately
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
        return self.last_seen - hook.seen_at <= self._late_after or hook.lock_name in self._working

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
