"""Holds the journal and the store against the promises. It takes no test's word for what should be."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

RECOVERY_SECONDS = 20
# Between the monotonic clock and the database's, which is this machine's wall clock.
CLOCK_SLACK = 0.05
# A fault is noted just before it strikes, and may so strike a hold that began a little later.
NOTE_SLACK = 2


class Violation(NamedTuple):
    promise: str
    detail: str


@dataclass
class Checker:
    journal: object
    scheduled: dict  # the arguments of `schedule`, by (hook, number)
    runs: list
    pending: list
    writes: set  # the runs whose fenced write is in the database
    leases: list
    held_names: list
    hooks: dict
    grace: float
    lock_outlasts_silence: bool

    def __post_init__(self):
        find = self.journal.find
        self.starts = find("start")
        self.started = {start.run: start for start in self.starts}
        self.ends = {end.run: end for end in find("end")}
        self.kills = {kill.pid: kill.at for kill in find("killed")}
        self.last_alive = {entry.run: entry.at for entry in find("alive")}
        self.recorded = {run.id: run for run in self.runs}
        self.fenced = {entry.run: entry.at for entry in find("fenced")}
        self.risks = find("lock_at_risk")
        self.beats = defaultdict(list)
        for beat in find("beat"):
            self.beats[beat.token].append(beat)
        self.clock_offset = time.time() - time.monotonic()

    def violations(self):
        promises = {
            "once": self._once,
            "alone": self._alone,
            "recovers": self._recovers,
            "nothing lost": self._nothing_lost,
            "free for visitors": self._free_for_visitors,
            "alone by name": self._alone_by_name,
            "within the rate": self._within_the_rate,
        }
        return [Violation(promise, detail) for promise, check in promises.items() for detail in check()]

    def _once(self):
        occurrences = Counter((start.hook, start.number, start.due, start.attempt) for start in self.starts)
        yield from (f"{occurrence} started {count} times" for occurrence, count in occurrences.items() if count > 1)
        attempts = {(run.hook, run.args[0], run.attempt): run for run in self.runs}
        for start in self.starts:
            run = self.recorded.get(start.run)
            if run is None or (run.hook, run.args, run.pid) != (start.hook, [start.number], start.pid):
                yield f"{start} is recorded as {run}"
            if start.attempt > 1:
                before = attempts.get((start.hook, start.number, start.attempt - 1))
                asked = start.attempt <= 1 + self.hooks[start.hook].get("retries", 0)
                if not asked or before is None or before.status == "succeeded":
                    yield f"{start} repeats {before} unasked"

    def _alone(self):
        alive = defaultdict(list)
        for start in sorted(self.starts, key=lambda start: start.at):
            others = alive[start.hook] = [other for other in alive[start.hook] if self._end_of(other) > start.at]
            displaced = [other for other in others if self._was_displaced(other, start.at)]
            entitled = [other for other in others if other not in displaced]
            if len(entitled) >= self.hooks[start.hook].get("concurrency", 1):
                yield f"{start} overlaps {entitled}"
            elif any(other.number == start.number for other in entitled):
                yield f"{start} overlaps a run of its own event"
            for other in displaced:
                yield from self._kept_out(other, start)
            others.append(start)

    def _alone_by_name(self):
        alive = defaultdict(list)
        for start in sorted(self.starts, key=lambda start: start.at):
            for name in self._names_of(start):
                others = alive[name] = [other for other in alive[name] if self._end_of(other) > start.at]
                for other in others:
                    if self._was_displaced(other, start.at):
                        yield from self._kept_out(other, start)
                    else:
                        yield f"{start} overlaps {other}, which has the {name}"
                others.append(start)

    def _names_of(self, start):
        event = self.scheduled.get((start.hook, start.number), {})
        if "lock_name" in event:
            yield f"lock name {event['lock_name']!r}"
        if "key" in event:
            yield f"key {event['key']!r} of {start.hook!r}"

    def _kept_out(self, displaced, successor):
        if displaced.run in self.ends and not self.ends[displaced.run].cancelled:
            yield f"{displaced} was displaced and not told"
        if displaced.run in self.writes and self.fenced[displaced.run] > successor.at:
            yield f"{displaced} made a fenced write after {successor} began"

    def _within_the_rate(self):
        """By the recorded starts, since a starved machine may call a callback any time after its claim."""
        for hook, policies in self.hooks.items():
            if "rate" not in policies:
                continue
            most = int(policies["rate"].removesuffix("/s"))
            runs = sorted((run for run in self.runs if run.hook == hook), key=lambda run: run.started_at)
            for earlier, run in zip(runs, runs[most:], strict=False):
                if (run.started_at - earlier.started_at).total_seconds() < 1:
                    yield f"{run} is one start too many in the second since {earlier}"
            for run in runs:
                recorded = run.started_at.timestamp() - self.clock_offset
                if run.id in self.started and self.started[run.id].at < recorded - CLOCK_SLACK:
                    yield f"{run} began before its recorded start"

    def _recovers(self):
        yield from (f"the lease of {lease.holder} on {lease.name!r} was never freed" for lease in self.leases)
        yield from (f"the name {name!r} was never freed" for name in self.held_names)
        healings = [entry.at for entry in self.journal.find("healed")]
        for run in self.runs:
            start = self.started.get(run.id)
            if run.finished_at is None:
                yield f"{run} never ended"
            elif run.status != "crashed":
                if run.id not in self.ends and not (self._is_isolated(run) and run.status == "failed"):
                    yield f"{run} did not come to its end"
            elif run.pid in self.kills:
                noticed = self._finish_of(run)
                # Nobody can recover while the store or the lock service is down.
                since = max([self.kills[run.pid], *(at for at in healings if at < noticed)])
                if noticed - since > RECOVERY_SECONDS:
                    yield f"{run} was noticed {noticed - since:.1f} s after its process was killed"
            elif start is not None and not self._may_be_displaced(start, self._finish_of(run)):
                yield f"{run} was taken from a holder who had a right to it"
        heard = Counter(entry.run for entry in self.journal.find("heard"))
        yield from (f"the crash of run {run} was announced {count} times" for run, count in heard.items() if count > 1)

    def _nothing_lost(self):
        known = {(each.hook, each.args[0]) for each in [*self.runs, *self.pending]}
        yield from (f"{event} is neither pending nor recorded" for event in sorted(self.scheduled.keys() - known))
        attempts = {(each.hook, each.args[0], each.attempt) for each in [*self.runs, *self.pending]}
        for run in self.runs:
            has_retry = run.status in ("crashed", "failed") and run.attempt <= self.hooks[run.hook].get("retries", 0)
            if has_retry and (run.hook, run.args[0], run.attempt + 1) not in attempts:
                yield f"{run} has lost its retry"

    def _free_for_visitors(self):
        yield from (f"a request paid for {entry.what}" for entry in self.journal.find("visitor_paid"))

    def _is_isolated(self, run):
        return self.hooks[run.hook].get("isolate")

    def _end_of(self, start):
        if start.run in self.ends:
            return self.ends[start.run].at
        if self._is_isolated(start):  # Its worker's death does not show that it has ended.
            return self.last_alive.get(start.run, start.at)
        return self.kills.get(start.pid, float("inf"))

    def _finish_of(self, run):
        return run.finished_at.timestamp() - self.clock_offset

    def _was_displaced(self, start, moment):
        """Rightly, and before this moment. That never excuses an isolated run, which must be dead by then."""
        run = self.recorded.get(start.run)
        lost = run is not None and run.status == "crashed" and self._finish_of(run) < moment + CLOCK_SLACK
        return lost and not self._is_isolated(start) and self._may_be_displaced(start, moment)

    def _may_be_displaced(self, start, moment):
        """The one stated exception: the holder has lost its lock, and has been silent for lease plus grace."""
        if not (beats := self.beats[start.token]):
            return False
        last = max((beat for beat in beats if beat.at < moment), key=lambda beat: beat.at)
        if moment - last.at < last.lease + self.grace - CLOCK_SLACK:
            return False
        return not self.lock_outlasts_silence or any(
            risk.pid in (None, start.pid) and beats[0].at - NOTE_SLACK < risk.at < moment for risk in self.risks
        )
