"""Findings about runs: stuck, crashed, failing, given up, slow, and forgotten by the store."""

import shlex
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice

from scheduler.domain.model import FAILURES, Finding
from scheduler.domain.recurrence import Recurrence
from scheduler.domain.times import DAY, HOUR, MINUTE, describe_duration
from scheduler.operations.reports.inspection import Inspection
from scheduler.operations.reports.overview import Count, HookSummary, Overview, RunSummary
from scheduler.store.connection.session import Session
from scheduler.store.failures import FAILURES_IN_A_ROW, FailingKey, Failures
from scheduler.store.leases import Lease

_GIVEN_UP_COUNTED = 1000
_END_THE_THREAD = "A thread cannot be killed: restart that process. Have the callback heed current_run().cancelled."
_DETACH = (
    "The hook is busy until that process ends. If it is meant to stay, give the command detach=True, or put "
    "`# hookcron: detach` above the crontab line, and then cancel this run and start it again."
)
# How long a run with no timeout may show no progress.
_TIMES_THE_USUAL = 3
_LEAST_PATIENCE = 15 * MINUTE
_PATIENCE_AFTER_PROGRESS = HOUR
_PATIENCE_WITH_A_NEW_HOOK = 6 * HOUR


def run_findings(overview: Overview, inspection: Inspection, late_after: int) -> Iterator[Finding]:
    # Pausing is how one answers a failing hook, but it does not end a stuck run.
    active = [hook for hook in overview.hooks.values() if not hook.paused]
    yield from _stuck(overview, inspection, late_after)
    yield from _crashed(active, inspection)
    yield from _failing(active, inspection)
    yield from _slow(active, inspection, overview.now)


def _stuck(overview: Overview, inspection: Inspection, late_after: int) -> Iterator[Finding]:
    runs = [run for hook in overview.hooks.values() for run in hook.open_runs]
    silent = {lease.token: lease for lease in overview.leases if lease.expired}
    leaseless = inspection.leaseless_runs() if runs else set()
    cancelled_at = inspection.detail_times("cancel_requested_at") if runs else {}
    reported_at = inspection.detail_times("reported_at") if runs else {}
    leftovers = inspection.leftovers() if runs else {}
    for run in runs:
        subject = f"Run {run.id} on {run.host} (pid {run.pid})"
        if run.token in silent:
            yield _silent(run.hook, f"Run {run.id}'s holder", silent[run.token])
        elif run.id in leaseless:
            advice = "Its lease was deleted by hand. Once its process has ended, delete the run's row too."
            yield Finding("stuck", run.hook, "error", f"{subject} is open, yet has no lease.", advice)
        elif run.deadline_at is not None and (overview.now > run.deadline_at or run.status == "timed_out"):
            message = f"{subject} is {describe_duration(max(0, overview.now - run.deadline_at))} past its timeout."
            yield Finding("stuck", run.hook, "error", message, _END_THE_THREAD)
        elif (ignored_for := overview.now - cancelled_at.get(run.id, overview.now)) > late_after:
            message = f"{subject} was cancelled {describe_duration(ignored_for)} ago, and is still going."
            yield Finding("stuck", run.hook, "error", message, _END_THE_THREAD)
        elif run.id in leftovers:
            if (due := overview.hooks[run.hook].due) or overview.now - run.started_at > late_after:
                message = f"{subject} cannot end. {leftovers[run.id]}"
                yield Finding("held_up", run.hook, "error" if due else "warning", message, _DETACH)
        elif run.deadline_at is None and overview.now - run.started_at > late_after:
            yield from _hung(subject, run, reported_at.get(run.id), overview, inspection)
    named = {(run.host, run.pid) for run in runs if run.token in silent}  # A run may have several leases.
    yield from (
        _silent(each.name, "The holder", each) for each in silent.values() if (each.host, each.pid) not in named
    )


def _hung(
    subject: str, run: RunSummary, reported_at: int | None, overview: Overview, inspection: Inspection
) -> Iterator[Finding]:
    """A run with no timeout is judged by its progress, its hook's past runs or, failing those, its schedule."""
    quiet = overview.now - (reported_at or run.started_at)
    if quiet <= (_LEAST_PATIENCE if reported_at is None else _PATIENCE_AFTER_PROGRESS):
        return
    successes = [stat for stat in overview.run_stats if (stat.hook, stat.status) == (run.hook, "succeeded")]
    if successes:
        usual = max(stat.micros // stat.runs for stat in successes)
        patience, known = _TIMES_THE_USUAL * usual, f"Its longer runs take about {describe_duration(usual)}."
    else:
        interval = _interval(inspection.recurrences([run.origin_id]).get(run.origin_id), run)
        patience = min(_TIMES_THE_USUAL * (interval or DAY), _PATIENCE_WITH_A_NEW_HOOK)
        known = "Its hook has never succeeded."
    if quiet > patience:
        waiting = ", and ".join(_waiting_for(run, overview, inspection))
        message = f"{subject} has shown no progress for {describe_duration(quiet)}. {known}"
        advice = (
            f"If it hangs, end it with `hookcron runs cancel {run.id}` or restart that process, and give the hook a "
            "timeout=. If it is only long, have it call current_run().progress()."
        )
        message += waiting and f" Waiting behind it: {waiting}."
        yield Finding("stuck", run.hook, "error" if waiting else "warning", message, advice)


def _waiting_for(run: RunSummary, overview: Overview, inspection: Inspection) -> Iterator[str]:
    def events(count: Count) -> str:
        return "an event" if count == Count(1) else f"{count} events"

    lock_name = overview.hooks[run.hook].lock_name
    for hook in overview.hooks.values():
        overdue = hook.next_event is not None and overview.now - hook.next_event.due_at > MINUTE
        if hook.lock_name == lock_name and overdue and not hook.paused:
            yield f"{events(hook.due_count)} of {hook.name!r}"
    for name in sorted({run.hook, lock_name, run.lock_name or lock_name}):
        if count := inspection.due_under(name, overview.now):
            yield f"{events(count)} with the lock name {name!r}"


def _silent(hook: str, subject: str, lease: Lease) -> Finding:
    message = f"{subject}, {lease.holder}, has been silent for {describe_duration(lease.read_at - lease.heartbeat_at)}."
    advice = "If that process is dead, the next trigger frees the hook. If it is frozen, resume it or kill it."
    return Finding("stuck", hook, "error", message, advice)


def _unanswered(hook: HookSummary, inspection: Inspection, *statuses: str) -> RunSummary | None:
    """The newest run with one of these statuses, unless a success or a dismissal has followed it."""
    lasts = hook.last_by_status.values()
    successes = [run for run in lasts if (run.verdict or run.status) == "succeeded"]
    newest = max((*successes, *(run for run in lasts if run.status in statuses)), default=None)
    if newest is None or newest in successes:
        return None
    return None if newest.id <= inspection.dismissed_up_to.get(hook.name, 0) else newest


def _crashed(hooks: list[HookSummary], inspection: Inspection) -> Iterator[Finding]:
    crashes = [(hook, run) for hook in hooks if (run := _unanswered(hook, inspection, "crashed"))]
    crashes = [(hook, run) for hook, run in crashes if run.resolution != "dismissed" and run.verdict != "cancelled"]
    retried = inspection.awaiting_retry([run for _, run in crashes])
    for hook, run in crashes:
        message = f"Run {run.id} crashed on {run.host} (pid {run.pid}), and none has succeeded since."
        advice = "Find out what ended that process, such as a deploy or a lack of memory."
        snoozed = hook.last_run is not None and hook.last_run.status == "snoozed"
        if snoozed or run.id in retried or any(later.id > run.id for later in hook.open_runs):
            yield Finding("crashed", hook.name, "warning", message, f"Another run is on its way. {advice}")
        else:
            advice += f" If the work is safe to repeat: `hookcron runs retry {run.id}`."
            yield Finding("crashed", hook.name, "error", message, advice)


def _failing(hooks: list[HookSummary], inspection: Inspection) -> Iterator[Finding]:
    last = {hook.name: run for hook in hooks if (run := _unanswered(hook, inspection, *FAILURES))}
    since = {hook.name: hook.last_success.id if hook.last_success else 0 for hook in hooks if hook.name in last}
    for name, count in inspection.failures_since(since).items():
        if count >= FAILURES_IN_A_ROW:
            advice = f"`hookcron runs show {last[name].id}` gives the latest error. Pause the hook while you fix it."
            yield Finding("failing", name, "error", f"Its last {count:,} runs did not succeed.", advice)


def _slow(hooks: list[HookSummary], inspection: Inspection, now: int) -> Iterator[Finding]:
    # A crashed run's end is only when somebody noticed.
    latest = [[run for run in (*hook.open_runs, hook.last_run) if run and run.status != "crashed"] for hook in hooks]
    recurrences = inspection.recurrences({run.origin_id for runs in latest for run in runs})
    for runs in latest:
        for run in runs:
            took, interval = (run.finished_at or now) - run.started_at, _interval(recurrences.get(run.origin_id), run)
            if interval is not None and took > interval:
                message = (
                    f"Run {run.id} {'took' if run.finished_at else 'has taken'} {describe_duration(took)}, "
                    f"longer than its interval of {describe_duration(interval)}."
                )
                advice = "Occurrences are merged, never overlapped. Lengthen the interval, or do less in each run."
                yield Finding("slow", run.hook, "warning", message, advice)
                break


def _interval(recurrence: Recurrence | None, run: RunSummary) -> int | None:
    """The longer of two steps, since a retry or a run by hand is off the calendar's grid."""
    if recurrence is None or (first := recurrence.following(run.due_at, run.due_at)) is None:
        return None
    return max(first - run.due_at, (recurrence.following(first, first) or first) - first)


def rewind_findings(seen_at: int | None, now: int) -> Iterator[Finding]:
    if seen_at is not None and now - seen_at < DAY:
        message = (
            f"The store went back in time: {describe_duration(max(0, now - seen_at))} ago, "
            "a worker found that a run which it had started was no longer recorded."
        )
        advice = (
            "After a failover or a restore, events may have run twice or overlapped, and new ones may be missing. "
            "Check the work of that time. Synchronous replication prevents this in a failover."
        )
        yield Finding("went_back", None, "warning", message, advice)


def count_given_up(failures: Failures, session: Session) -> dict[str, Count]:
    """For each hook, among the newest."""
    hooks = [row.hook for row in islice(failures.given_up(session), _GIVEN_UP_COUNTED + 1)]
    return {
        hook: Count(n, more=len(hooks) > _GIVEN_UP_COUNTED) for hook, n in Counter(hooks[:_GIVEN_UP_COUNTED]).items()
    }


def failure_findings(
    overview: Overview, failures: Failures, session: Session, reported: Collection[str | None]
) -> Iterator[Finding]:
    """What other successes would hide. One for each hook at most, and none for those ``reported`` already."""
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
