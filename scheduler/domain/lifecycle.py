"""The life of an event, as pure functions from a state and what happened to what is to be stored.

docs/how-to/life.md numbers the same rules. A recurring event's row holds its next occurrence. An occurrence that is
between two attempts has a row of its own, and *waits*. Instants are microseconds.
"""

import json
from typing import Literal, NamedTuple

from scheduler.domain.recurrence import Advance, Recurrence, load_recurrence
from scheduler.domain.times import LAST_INSTANT, MINUTE
from scheduler.errors import InvalidInput

# What a run meant for its occurrence. After "continued", another attempt was queued.
Verdict = Literal["succeeded", "continued", "given_up", "cancelled", "expired"]
# How a run stopped. One that "returned" has done its work, however late.
Stop = Literal["returned", "failed", "gave_up", "snoozed", "handed_over", "cancelled", "expired"]
Wait = Literal["retry", "snooze", "hand-over", "by hand"]

# A clock that is put back by less than this has only been trimmed.
CLOCK_TOLERANCE = MINUTE


class Stretch(NamedTuple):
    """A recurrence that an edit replaced while occurrences of it were due."""

    recurrence: Recurrence
    until: int
    then_at: int | None  # The first occurrence after the edit.


class Timetable(NamedTuple):
    """The occurrences of a recurring event that have not started."""

    recurrence: Recurrence
    due_at: int
    earlier: tuple[Stretch, ...] = ()

    @classmethod
    def load(cls, recurrence: str, due_at: int, earlier: str | None) -> "Timetable":
        """Raises InvalidInput for a corrupt row."""
        try:
            stretches = [
                Stretch(load_recurrence(text), int(until), then_at and int(then_at))
                for text, until, then_at in (json.loads(earlier) if earlier else ())
            ]
            return cls(load_recurrence(recurrence), due_at, tuple(each for each in stretches if due_at <= each.until))
        except (ValueError, TypeError) as error:
            raise InvalidInput(f"its schedule cannot be read ({error})") from None

    def dump_earlier(self) -> str | None:
        stretches = [[each.recurrence.dumps(), each.until, each.then_at] for each in self.earlier]
        return json.dumps(stretches) if stretches else None

    def advance(self, now: int) -> Advance:
        """Takes every occurrence up to ``now`` as one."""
        due_at, missed = self.due_at, 0
        for recurrence, until, then_at in self.earlier:
            next_due, more, latest = recurrence.advance(due_at, min(now, until))
            next_due = then_at if next_due is None or next_due > until else next_due
            if next_due is None or next_due > now:
                return Advance(next_due, missed + more, latest)
            due_at, missed = next_due, missed + more + 1
        next_due, more, latest = self.recurrence.advance(due_at, now)
        return Advance(next_due, missed + more, latest)


class Waiting(NamedTuple):
    """An occurrence between two attempts."""

    kind: Wait
    due_at: int
    attempt: int
    scheduled_for: int
    missed: int


class Start(NamedTuple):
    due_at: int
    scheduled_for: int
    missed: int
    late_since: int | None  # None if it cannot expire.
    moves: bool = False  # Whether it takes occurrences from the timetable, which then goes on at ``next_due``.
    next_due: int | None = None


def merges(*, catch_up: bool, by_hand: bool, has_checkpoint: bool) -> bool:
    """Rule 2: whether a waiting occurrence takes in those that come due behind it."""
    return not (catch_up or by_hand or has_checkpoint)


def start(due_at: int, timetable: Timetable | None, now: int, *, catch_up: bool) -> Start:
    """An occurrence's first attempt. One that is run early leaves the timetable as it is."""
    if due_at > now:
        return Start(now, now, 0, None, timetable is not None, due_at)
    if timetable is None:
        return Start(due_at, due_at, 0, due_at)
    next_due, missed, latest = timetable.advance(due_at if catch_up else now)
    return Start(due_at, latest, missed, latest, True, next_due)


def start_again(waiting: Waiting, merging: Timetable | None, now: int) -> Start:
    """A later attempt. ``merging`` is its event's timetable, if the occurrence ``merges``."""
    due_at = min(waiting.due_at, now)
    expires = waiting.kind != "hand-over"
    if merging is None or merging.due_at > now:
        return Start(due_at, waiting.scheduled_for, waiting.missed, due_at if expires else None)
    next_due, missed, latest = merging.advance(now)
    return Start(due_at, latest, waiting.missed + missed + 1, max(due_at, latest) if expires else None, True, next_due)


def verdict_of(stop: Stop, *, cancelled: bool, has_retry: bool, has_waited: bool) -> Verdict:
    """Rules 1 and 3. ``cancelled`` is true if the run or its event was cancelled while it ran."""
    if stop == "returned":
        return "succeeded"
    if cancelled or stop == "cancelled":
        return "cancelled"
    if stop == "expired":
        return "given_up" if has_waited else "expired"
    return "continued" if stop in ("snoozed", "handed_over") or (stop == "failed" and has_retry) else "given_up"


def next_attempt(stop: Stop, attempt: int, ended_at: int, retry_delay: int, snooze: int) -> tuple[Wait, int, int]:
    """For a run that is continued: what it waits as, until when, and the attempt's number. Only a failure counts."""
    if stop == "failed":
        return "retry", min(ended_at + retry_delay, LAST_INSTANT), attempt + 1
    return "hand-over" if stop == "handed_over" else "snooze", min(ended_at + snooze, LAST_INSTANT), attempt


def wait_ends(kind: Wait, due_at: int, next_merging: int | None, now: int) -> int:
    """Rules 4 and 5: the next occurrence that would merge into it cuts a retry's wait short, and never a snooze."""
    return due_at if kind != "retry" or next_merging is None else min(due_at, max(next_merging, now))


def verdict_without_retry(verdict: str | None) -> str | None:
    """Rule 7: a run's verdict once its waiting attempt is removed. A retry by hand had left the verdict as it was."""
    return "cancelled" if verdict == "continued" else verdict


def edit(old: Timetable, recurrence: Recurrence, first: int, *, timed: bool, ran_until: int, now: int) -> Timetable:
    """Rule 6: a recurring event is saved with this recurrence, whose ``first`` time was given if it is ``timed``."""
    same = recurrence.identity() == old.recurrence.identity()
    if same and not timed:
        return old
    is_due = old.due_at <= now
    past = now if is_due else min(ran_until, now if same else now - 1)
    next_due = first if first > past else recurrence.following(first, past)
    if not is_due:
        return Timetable(recurrence, first if next_due is None else next_due)
    if old.earlier and (old.earlier[-1].then_at or LAST_INSTANT) > now:  # Nothing of the last edit has come due.
        return Timetable(recurrence, old.due_at, (*old.earlier[:-1], old.earlier[-1]._replace(then_at=next_due)))
    return Timetable(recurrence, old.due_at, (*old.earlier, Stretch(old.recurrence, now, next_due)))


def debounced(due_at: int, first_scheduled_at: int, max_delay: int | None) -> int:
    return due_at if max_delay is None else min(due_at, first_scheduled_at + max_delay)


def after_clock_error(recurrence: Recurrence, due_at: int, now: int) -> int:
    """When an event is due whose time was worked out under a clock that was ahead.

    A time that skips only one occurrence stays, since that one has run early, and would otherwise run twice.
    """
    soonest = recurrence.following(now, now)
    second = None if soonest is None else recurrence.following(soonest, soonest)
    return due_at if soonest is None or second is None or due_at <= second else recurrence.rewound(due_at, now)
