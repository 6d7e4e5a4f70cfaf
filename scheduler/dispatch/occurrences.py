"""The rules that turn a pending event into a claim. No I/O."""

from scheduler.registry import Hook
from scheduler.store.claims import Claim, Pending


def plan_claim(hook: Hook, pending: Pending, now: int, *, by_hand: bool) -> tuple[Claim, bool]:
    """The claim, and whether the occurrence has expired and is only to be recorded."""
    recurrence, due_at = pending.event.recurrence, pending.due_at
    next_due, missed, latest = None, 0, due_at
    if by_hand and due_at > now:
        # Run early, a recurring event stays where it is.
        due_at, next_due = now, None if recurrence is None else due_at
    elif recurrence is not None:
        next_due, missed, latest = recurrence.advance(due_at, now)
    expired = not by_hand and hook.expires is not None and now - latest > hook.expires
    deadline_at = None if hook.timeout is None else now + hook.timeout
    retry_delay = None if expired else hook.retry_delay(pending.event.attempt)
    return Claim(pending, due_at, next_due, missed, now, deadline_at, retry_delay), expired
