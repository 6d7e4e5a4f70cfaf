"""A line is the due events of one lock name, whichever their hooks. The store knows its order.

This follows the lines for the lanes of a process: when one moves, its first event is offered to its lane, and an
event that holds up another hook is promoted in its own.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import zip_longest

from scheduler.dispatch.lane import ActiveRun, Lane
from scheduler.guard.holder import Holder
from scheduler.store import Store
from scheduler.store.connection.session import OwnSession
from scheduler.store.due_events import BEGINNING, DueEvent, Scope
from scheduler.store.events import readable

# The hooks that a backlog holds up are looked for this often, or in this share of the time if that takes longer.
_PROMOTE_SECONDS = 0.5
_PROMOTE_SHARE = 0.01
_EVENTS_PER_HOOK = 64


class Lines:
    def __init__(self, store: Store, holder: Holder, now: Callable[[], int]) -> None:
        self.moved: defaultdict[Lane, set[str]] = defaultdict(set)  # The lines that each lane is to look at.
        self._store = store
        self._holder = holder
        self._now = now
        self._promote_at = 0.0

    def let_go(self, run: ActiveRun, lanes: Collection[Lane]) -> None:
        """The run has ended or did not start, so another event may be next for its name."""
        name = run.row.lock_name
        for lane in lanes:
            if not (waiting := lane.backlog.waiting):
                continue
            names = [name] if name is not None and name in waiting else []
            if run.id:  # It has also freed slots, which the name of a hook stands for.
                names += waiting & lane.locks.keys()
            for each in names:
                if run.id:
                    lane.backlog.line_moved(each)
                self._look_at(lane, each)

    def skip(self, lane: Lane, event: DueEvent) -> None:
        """The event has changed, somebody else has it, or it must wait. Another may be first in its line."""
        if not lane.manual:
            lane.backlog.skip(event)
            self._look_at(lane, event.lock_name)

    def _look_at(self, lane: Lane, name: str | None) -> None:
        if name is not None and not lane.manual:
            self.moved[lane].add(name)

    def follow(self, lanes: Collection[Lane]) -> None:
        """Brings these lanes' backlogs up to date with the lines."""
        for lane in lanes:
            for name in lane.backlog.end_rate_waits(self._now()) if lane.backlog.rate_ends else ():
                self._look_at(lane, name)
        while self.moved:
            lane, names = self.moved.popitem()
            if lane.is_open:
                with self._holder.connection() as session:
                    self._offer_firsts(session, lane, list(names))
        began = time.monotonic()
        if began >= self._promote_at and (backlogs := [lane for lane in lanes if _may_hold_up(lane)]):
            with self._holder.connection() as session:
                self._promote(session, backlogs)
            self._promote_at = began + max(_PROMOTE_SECONDS, (time.monotonic() - began) / _PROMOTE_SHARE)

    def _offer_firsts(self, session: OwnSession, lane: Lane, names: Sequence[str]) -> None:
        backlog, due_events = lane.backlog, self._store.due_events
        firsts = due_events.first_in_lines(session, [(name, backlog.scope) for name in names], self._now())
        for name, first in zip(names, firsts, strict=True):
            if first is None:
                backlog.line_ended(name)
        for event in due_events.by_id(session, [first for first in firsts if first is not None]):
            if event.hook == lane.hook.name:
                backlog.offer(event)
            elif event.args is not None and readable(event) is None:
                self.drop_corrupt(lane, event)

    def drop_corrupt(self, lane: Lane, event: DueEvent) -> None:
        """It can never start, and must not hold up its line."""
        if event.lock_name is not None:
            backlog = lane.backlog
            backlog.scope = backlog.scope._replace(corrupt=backlog.scope.corrupt | {event.id})
            backlog.skip(event)
            self._look_at(lane, event.lock_name)

    def _promote(self, session: OwnSession, lanes: Sequence[Lane]) -> None:
        """It asks the store, since the hook that waits may be served by another process."""
        due_events, now, holding = self._store.due_events, self._now(), []
        for hook in self._store.hooks.earliest_due(session, self._store.hooks.locks(session), now):
            if any(lane.hook.name != hook for lane in lanes):
                scope = Scope(hook, now)
                events = due_events.page(session, scope, BEGINNING, _EVENTS_PER_HOOK, [])
                holding.append(due_events.holding_up(session, scope, events, now))
        # The hooks that wait take turns, so that a long backlog does not keep a single event waiting.
        holding.sort(key=len)
        events = list(dict.fromkeys(event for turn in zip_longest(*holding) for event in turn if event is not None))
        for lane in lanes:
            lane.backlog.promote(event for event in events if event.hook == lane.hook.name)


def _may_hold_up(lane: Lane) -> bool:
    return lane.backlog.has_names and lane.backlog.has_events and not lane.manual
