"""The seven rules of an event's life for one key of one hook, in memory. It imports nothing of the product.

Times are whole seconds. An occurrence is an object from the moment that it comes due (a one-off's, from the start), and
`close` is the only way to end one.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

RETRIES = 2
BACKOFF = [30, 150]


class Start(NamedTuple):
    """What a run shows of itself."""

    event_id: int
    args: list
    attempt: int
    scheduled_for: int
    missed: int
    checkpoint: int | None
    expired: bool = False


@dataclass(eq=False)
class Event:
    id: int
    args: list
    every: int | None
    next: int | None  # None once nothing more will come due
    has_recurred: bool = False


@dataclass(eq=False)
class Occurrence:
    event: Event
    args: list
    time: int
    due: int
    attempt: int = 1
    missed: int = 0
    checkpoint: int | None = None
    waits: str | None = None  # "retry" or "snooze", once it has run
    by_hand: bool = False
    doomed: bool = False  # It was cancelled or superseded while it ran.
    runs: list = field(default_factory=list)
    last: Start | None = None
    end: str | None = None
    ended_before: str | None = None  # the end that a retry by hand reopened, until that starts


class Key:
    def __init__(self, clock, *, catch_up=False, expires=None):
        self.clock, self.catch_up, self.expires = clock, catch_up, expires
        self.event = None  # the latest
        self.occurrences, self.alerts = [], []
        self.running, self.paused = None, False

    def come_due(self):
        if (event := self.event) and event.every:
            event.has_recurred = True
        while event and event.next is not None and (event.next <= self.clock() or not event.every):
            self.occurrences.append(Occurrence(event, event.args, event.next, event.next))
            event.next = event.every and event.next + event.every

    def open(self, event=None):
        """Those that are due or waiting, oldest first."""
        self.come_due()
        found = (each for each in self.occurrences if each.end is None and each is not self.running)
        return [each for each in found if event in (None, each.event)]

    def close(self, occurrence, end):
        assert occurrence.end is None
        occurrence.end = end

    def is_pending(self):
        """Whether the latest event is still to start, or to recur."""
        return bool(self.event) and (self.event.next is not None or any(not o.runs for o in self.open(self.event)))

    def most_rows(self):
        """One for the event, one for its waiting occurrence, and one for each retry by hand."""
        waiting = [each for each in self.open() if each.runs]
        return 1 + len({each.event if each.event.every and not each.by_hand else each for each in waiting})

    def verdicts(self):
        """What the latest run of each occurrence must say."""
        ran = (each for each in self.occurrences if each.runs and each is not self.running)
        return {each.runs[-1]: each.end or each.ended_before or "continued" for each in ran}

    def schedule(self, event_id, args, every, delay, replace):
        """`event_id` is what the product returned."""
        event, due = self.event, self.clock() + (delay or 0)
        pending, waiting = self.is_pending(), self.open()
        if not replace:
            if not pending and (every or not waiting):
                self.event = Event(event_id, args, every, due)
        elif pending and event.every and every:
            assert event_id == event.id
            for occurrence in self.open(event):
                if occurrence.checkpoint is None:
                    occurrence.args = args
            if delay is not None or every != event.every:
                is_due = any(not each.runs for each in self.open(event))
                event.next = due + every if is_due and not delay else due  # One that is due stands for "now".
            event.args, event.every = args, every
            for occurrence in waiting:
                self._follow_schedule(occurrence)
        else:
            self._cancel(waiting)
            self.event = event if pending else Event(event_id, args, every, due)
            self.event.args, self.event.every, self.event.next = args, every, due

    def can_join_a_group(self):
        """Which occurrence a key stands for is plain only if none is of a schedule, and at most one is open."""
        waiting = self.open()
        events = [each.event for each in waiting] + ([self.event] if self.is_pending() else [])
        return len(waiting) <= 1 and not any(event.has_recurred for event in events)

    def cancel(self):
        self._cancel(self.open())
        if self.running:
            self.running.doomed = True
        if self.event:
            self.event.every = self.event.next = None

    def _cancel(self, occurrences):
        for occurrence in occurrences:
            self.close(occurrence, occurrence.ended_before or "cancelled")

    def retry(self, run_id, restart):
        """Returns whether an attempt is queued."""
        occurrence = next(each for each in self.occurrences if run_id in each.runs)
        if occurrence is self.running:
            return False
        if occurrence.end is None:
            is_snooze = occurrence.waits == "snooze"
            occurrence.due = min(occurrence.due, self.clock() if is_snooze else self._snoozed_until(occurrence))
            if restart:
                occurrence.checkpoint = None
                self._follow_schedule(occurrence)
        elif run_id == occurrence.runs[-1]:
            if restart or occurrence.end != "given_up":
                occurrence.checkpoint = None
            until = self._snoozed_until(occurrence)
            occurrence.ended_before, occurrence.end = occurrence.end, None
            occurrence.args, occurrence.attempt = occurrence.last.args, occurrence.last.attempt + 1
            occurrence.due, occurrence.waits, occurrence.by_hand, occurrence.doomed = until, "retry", True, False
        return occurrence.end is None

    def _siblings(self, occurrence):
        """A one-off that has replaced a schedule has its id, but no part in the attempts that it left."""
        event = occurrence.event
        return [each for each in self.open(event) if event.every or bool(each.runs) == bool(occurrence.runs)]

    def _snoozed_until(self, occurrence):
        """A snooze holds the whole event, but somebody may end it by asking for that very attempt."""
        own = occurrence.end is None and occurrence.waits == "snooze"
        holders = [occurrence] if own else self._siblings(occurrence)
        return max([self.clock(), *(each.due for each in holders if each.waits == "snooze")])

    def startable(self):
        """Each run that may start now, with its occurrence and those that merge into it."""
        now, found = self.clock(), []
        for occurrence in [] if self.paused or self.running else self.open():
            if self._snoozed_until(occurrence) > now:
                continue
            in_line = occurrence.event.every and not occurrence.by_hand
            line = [each for each in self.open(occurrence.event) if not each.by_hand] if in_line else [occurrence]
            if occurrence is not line[0]:
                continue
            if occurrence.due > now:
                continue
            merged = line[1:] if self._merges(occurrence) else []
            latest = merged[-1] if merged else occurrence
            expired = self.expires is not None and now - max(latest.due, occurrence.due) > self.expires
            facts = (
                occurrence.event.id,
                occurrence.args,
                occurrence.attempt,
                latest.time,
                occurrence.missed + len(merged),
            )
            found.append((Start(*facts, None if expired else occurrence.checkpoint, expired), occurrence, merged))
        return found

    def start(self, run_id, seen):
        allowed = self.startable()
        matching = [each for each in allowed if each[0] == seen]
        assert matching, f"run {run_id} is {seen}, but the rules allow {[each[0] for each in allowed]}"
        _, occurrence, merged = matching[0]
        for other in merged:
            self.close(other, "merged")
        occurrence.time, occurrence.missed = seen.scheduled_for, seen.missed
        occurrence.runs.append(run_id)
        occurrence.last, occurrence.ended_before = seen, None
        if not seen.expired:
            self.running = occurrence
        elif occurrence.waits:
            self._give_up(occurrence)
        else:
            self.close(occurrence, "expired")

    def finish(self, how, at, snooze=None):
        """`how` is "succeed", "fail", "give up" or "snooze"."""
        occurrence, self.running = self.running, None
        if how == "succeed":
            self.close(occurrence, "succeeded")
        elif occurrence.doomed:
            self.close(occurrence, "cancelled")
        elif how == "snooze":
            occurrence.waits, occurrence.due = "snooze", at + snooze
            for other in self.open(occurrence.event):
                other.due = max(other.due, occurrence.due) if other.runs else other.due
        elif how == "give up" or occurrence.attempt > RETRIES:
            self._give_up(occurrence)
        else:
            occurrence.waits, occurrence.due = "retry", at + BACKOFF[occurrence.attempt - 1]
            occurrence.attempt += 1
        self._follow_schedule(occurrence)

    def _merges(self, occurrence):
        return not (self.catch_up or occurrence.by_hand or occurrence.checkpoint is not None)

    def _follow_schedule(self, occurrence):
        """A waiting attempt has its schedule's latest arguments, and a retry waits only until the next occurrence."""
        event = occurrence.event
        if occurrence.end is None and event.every and occurrence.checkpoint is None and not occurrence.by_hand:
            occurrence.args = event.args
            if occurrence.waits == "retry" and self._merges(occurrence):
                following = min([each.time for each in self.open(event) if not each.runs], default=event.next)
                occurrence.due = min(occurrence.due, max(following, self._snoozed_until(occurrence)))

    def _give_up(self, occurrence):
        self.close(occurrence, "given_up")
        self.alerts.append(occurrence.runs[-1])


@dataclass
class Group:
    members: list
    counts: dict | None = None  # as they stood when its summary was scheduled

    def is_over(self):
        return all(each.end for each in self.members)

    def count(self):
        ends = ["failed" if each.end == "given_up" else each.end for each in self.members]
        return {end: ends.count(end) for end in ("succeeded", "failed", "cancelled", "expired")}
