"""The rules that turn a pending event into a claim. No I/O."""

from scheduler.registry import Hook
from scheduler.store.claims import Claim, Pending
from scheduler.times import describe_duration


def plan_claim(hook: Hook, pending: Pending, now: int, *, by_hand: bool) -> tuple[Claim, int | None]:
    """The claim, and when the occurrence expired, if it has and so is only to be recorded."""
    recurrence, due_at = pending.event.recurrence, pending.due_at
    next_due, missed, latest = None, 0, due_at
    if by_hand and due_at > now:
        # Run early, a recurring event stays where it is.
        due_at, next_due = now, None if recurrence is None else due_at
    elif recurrence is not None:
        next_due, missed, latest = recurrence.advance(due_at, now)
    expired = not by_hand and hook.expires is not None and now - latest > hook.expires
    expired_at = latest + (hook.expires or 0) if expired else None
    deadline_at = None if hook.timeout is None else now + hook.timeout
    retry_delay = None if expired else hook.retry_delay(pending.event.attempt)
    return Claim(pending, due_at, next_due, missed, now, deadline_at, retry_delay), expired_at


def explain_expiry(hook: Hook, expired_at: int, busy_until: int, pass_began: int) -> str:
    """``busy_until`` is when the hook's latest run ended."""
    if busy_until >= expired_at:
        cause = "it waited behind earlier runs of its hook"
    elif pass_began <= expired_at:
        cause = "a trigger came in time, but it waited for a free thread or for its lock"
    else:
        cause = "no trigger came while its hook was free and not paused"
    return f"Not started within {describe_duration(hook.expires or 0)}: {cause}."
