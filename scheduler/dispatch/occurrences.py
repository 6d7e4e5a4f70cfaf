"""The rules that turn a chosen event into a claim. No I/O."""

from scheduler.dispatch.lane import ActiveRun
from scheduler.domain import lifecycle
from scheduler.domain.lifecycle import Waiting
from scheduler.domain.registry import Hook
from scheduler.domain.times import describe_duration
from scheduler.store.claim_conditions import Claim, Move
from scheduler.store.claim_statements import RunStart
from scheduler.store.due_events import DueEvent
from scheduler.store.events import timetable_of
from scheduler.store.held_names import name_of_key
from scheduler.store.rate_limits import with_margin


def plan_claim(run: ActiveRun, now: int, host: str, pid: int, *, exact_clock: bool) -> tuple[Claim, int | None]:
    """The claim, and when the occurrence expired, if it has and so is only to be recorded."""
    hook, row, lane = run.hook, run.row, run.lane
    begun, move = _begin(hook, row, now)
    expired_at = None
    if hook.expires is not None and not lane.manual and now - (begun.late_since or now) > hook.expires:
        expired_at = (begun.late_since or now) + hook.expires
    deadline_at = None if hook.timeout is None else now + hook.timeout
    retry_delay = hook.retry_delay(row.attempt) if hook.retries and expired_at is None else None
    times = (begun.due_at, row.recurrence is not None, now, deadline_at, begun.missed, retry_delay)
    holder = (*run.slots[0].key, host, pid)
    start = RunStart(row.id, row.revision, hook.name, *times, *holder, hook.on_failure, begun.scheduled_for)
    origin = row.origin_id or (None if row.recurrence is None else row.id)
    line = None if row.lock_name is None or lane.manual else (row, lane.backlog.scope)
    rate = hook.rate if expired_at is None and row.waits != "hand-over" else None
    if rate is not None and not exact_clock:
        rate = with_margin(rate)
    rate_name = None if hook.rate_by is None else row.lock_name or ""
    names = () if row.lock_name is None and row.event_key is None else _names(run)
    return Claim(start, names, origin, line, rate, move, rate_name), expired_at


def _begin(hook: Hook, row: DueEvent, now: int) -> tuple[lifecycle.Start, Move | None]:
    if not row.retry_of:
        timetable = None if row.recurrence is None else timetable_of(row)
        begun = lifecycle.start(row.due_at, timetable, now, catch_up=hook.catch_up)
        return begun, Move(row.id, row.revision, begun.next_due) if begun.moves else None
    schedule, by_hand = row.schedule, bool(row.by_hand)
    waiting = Waiting(row.waits or "retry", row.due_at, row.attempt, row.scheduled_for or row.due_at, row.missed)
    if schedule and lifecycle.merges(catch_up=hook.catch_up, by_hand=by_hand, has_checkpoint=schedule.has_checkpoint):
        begun = lifecycle.start_again(waiting, schedule.timetable, now)
        return begun, Move(row.origin_id or 0, schedule.revision, begun.next_due) if begun.moves else None
    return lifecycle.start_again(waiting, None, now), None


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
