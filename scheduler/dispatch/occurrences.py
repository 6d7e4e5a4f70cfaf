"""The rules that turn a chosen event into a claim. No I/O."""

from scheduler.dispatch.lane import ActiveRun
from scheduler.domain.policies import Rate
from scheduler.domain.registry import Hook
from scheduler.domain.times import SECOND, describe_duration
from scheduler.store.claim_statements import RunStart
from scheduler.store.claims import Claim
from scheduler.store.held_names import name_of_key

_WIDEST_RATE_MARGIN = SECOND // 20


def plan_claim(run: ActiveRun, now: int, host: str, pid: int, *, exact_clock: bool) -> tuple[Claim, int | None]:
    """The claim, and when the occurrence expired, if it has and so is only to be recorded."""
    hook, row, recurrence, lane = run.hook, run.row, run.event.recurrence, run.lane
    due_at, next_due, missed, latest = row.due_at, None, 0, row.due_at
    if lane.manual and due_at > now:
        # Run early, a recurring event stays where it is.
        due_at, next_due = now, None if recurrence is None else due_at
    elif recurrence is not None:
        next_due, missed, latest = recurrence.advance(due_at, now)
    expired_at = None
    if hook.expires is not None and not lane.manual and now - latest > hook.expires:
        expired_at = latest + hook.expires
    deadline_at = None if hook.timeout is None else now + hook.timeout
    retry_delay = hook.retry_delay(row.attempt) if hook.retries and expired_at is None else None
    times = (due_at, next_due, now, deadline_at, missed, retry_delay)
    start = RunStart(row.id, row.revision, hook.name, *times, *run.slots[0].key, host, pid, hook.on_failure)
    origin = row.origin_id or (None if recurrence is None else row.id)
    line = None if row.lock_name is None or lane.manual else (row, lane.backlog.scope)
    rate = hook.rate if expired_at is None else None
    if rate is not None and not exact_clock:
        # Callbacks start a moment after their claims, and not always the same moment.
        rate = Rate(rate.starts, rate.span + min(rate.span // 50, _WIDEST_RATE_MARGIN))
    names = () if row.lock_name is None and row.event_key is None else _names(run)
    return Claim(start, names, origin, line, rate), expired_at


def _names(run: ActiveRun) -> tuple[str, ...]:
    row, locks, names = run.row, run.lane.locks, []
    if row.lock_name is not None:
        names.append(locks[row.lock_name].name if row.lock_name in locks else row.lock_name)
    if row.event_key is not None:  # Even with a single slot, since a deploy may bring code that has more.
        names += [name_of_key(hook, row.event_key) for hook in (row.hook, *run.hook.formerly)]
    return tuple(names)


def explain_expiry(hook: Hook, row_lock_name: str | None, expired_at: int, busy_until: int, pass_began: int) -> str:
    """``busy_until`` is when the hook's latest run ended."""
    if busy_until >= expired_at:
        cause = "it waited behind earlier runs of its hook"
    elif pass_began <= expired_at:
        cause = "a trigger came in time, but it waited for a free thread or for its lock"
    else:
        conditions = ["its hook was free and not paused"]
        conditions += [] if hook.rate is None else ["within its rate"]
        conditions += [] if row_lock_name is None else [f"the lock name {row_lock_name!r} was free"]
        cause = f"no trigger came while {', and '.join(conditions)}"
    return f"Not started within {describe_duration(hook.expires or 0)}: {cause}."
