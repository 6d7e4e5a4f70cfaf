"""One hook's due events, read ahead and offered in the order in which they start.

The events of one lock name form a *line*. Once an event has to wait for its name, the reading passes over that
whole line, however long, and asks the store for its first event each time that the name is freed.
"""

import bisect
import time
from collections import Counter, deque
from collections.abc import Container, Mapping
from dataclasses import dataclass
from operator import itemgetter

from scheduler.dispatch.passes import Pass
from scheduler.dispatch.store_clock import StoreClock
from scheduler.domain.registry import Hook
from scheduler.guard.holder import Holder
from scheduler.store import Store
from scheduler.store.connection.session import OwnSession
from scheduler.store.dialects.base import chunks
from scheduler.store.due_events import BEGINNING, DueEvent, Place, Scope
from scheduler.store.events import readable
from scheduler.store.hooks import HookLock

_SMALLEST_PAGE = 32
_LARGEST_PAGE = 512
_NAMES_IN_QUERY = 50
# Reading again from the start finds events that arrived ahead of us. It may take this share of the time.
_REREADING_SHARE = 0.1

_place = itemgetter(0, 1, 2)


@dataclass(slots=True)
class Turn:
    """Where a backlog stands when hooks take turns. The times are on the monotonic clock."""

    waiting_since: float
    began: float | None = None
    last_ended: float = 0  # So a hook that has had no turn yet comes first.
    most_slots: int = 0
    full_until: float = 0  # Until then it makes do with ``most_slots``, since others have the rest.


class Backlog:
    def __init__(
        self,
        store: Store,
        current_pass: Pass,
        hook: Hook,
        scope: Scope,
        locks: Mapping[str, HookLock],
        looked_at: float,
        chosen: list[int] | None = None,
    ) -> None:
        """``chosen`` are events to run now, due or not, in place of all that are due."""
        self.current_pass = current_pass
        self.hook = hook
        self.scope = scope
        self.locks = locks  # The lock that an event's lock name stands for, if that is the name of a hook.
        self.manual = chosen is not None
        self.runs = 0  # chosen or alive, and not yet recorded
        self.closed = False  # It offers nothing more.
        self.failure: Exception | None = None  # Why it cannot go on.
        self.errors_in_a_row = 0  # of its claims
        self.busy_until: int | None = None  # When the hook's latest run ended, once known.
        self.turn = Turn(looked_at)
        self._store = store
        self._chosen = deque(chosen or ())
        self._restart()

    def _restart(self) -> None:
        self._page: deque[DueEvent] = deque()
        self._page_size = _SMALLEST_PAGE
        self._read_to: Place = BEGINNING
        self._taken_to: Place = BEGINNING
        self._all_read = False
        self._ready: list[DueEvent] = []  # First events of lines, and events that were put back; in order.
        self._lines: Counter[str] = Counter()  # How many events of each name were passed over.
        self._freed: set[str] = set()  # Lines whose first event is to be looked up.
        self._skipped: dict[str, DueEvent] = {}  # The first event of each line, if its claim has failed.
        self._restart_after = 0.0

    def extend(self, newer: "Backlog") -> None:
        """Takes on what a later look found."""
        self.hook, self.locks = newer.hook, newer.locks
        self.scope = newer.scope._replace(corrupt=self.scope.corrupt)
        self._all_read = False
        if time.monotonic() >= self._restart_after:
            self._restart()

    @property
    def has_events(self) -> bool:
        """Whether it may have something to offer without waiting for a name."""
        return bool(self._page or self._ready or self._freed or not self._all_read)

    @property
    def waits_for(self) -> str | None:
        """One of the lock names that it waits for."""
        return next(iter(self._lines), None)

    def first(self, holder: Holder, held: Container[str], clock: StoreClock) -> DueEvent | None:
        """The event that starts next, unless its lock name is among those ``held`` here."""
        while True:
            if self._freed or not (self._page or self._all_read):
                with holder.connection() as session:
                    self._read_lines(session, clock.checked_now(holder)) if self._freed else self._read_page(session)
                continue
            from_page = not (self._ready and self._next_is_ready())
            if from_page and not self._page:
                return None
            event = self._page[0] if from_page else self._ready[0]
            name = event.lock_name
            if name is None or not (name in held or (from_page and name in self._lines)):
                return event
            self.pass_over(self.take())

    def take(self) -> DueEvent:
        """Removes the event that ``first`` returned."""
        if self._ready and self._next_is_ready():
            return self._ready.pop(0)
        event = self._page.popleft()
        self._taken_to = event[:3]
        return event

    def put_back(self, event: DueEvent) -> None:
        bisect.insort(self._ready, event, key=_place)

    def pass_over(self, event: DueEvent) -> None:
        """The event waits for its lock name."""
        if event.lock_name is not None:
            self._lines[event.lock_name] += 1

    def name_freed(self, name: str | None) -> None:
        """A run has ended here. Whichever its name, it has freed a slot, which a hook's name stands for."""
        if self._lines:
            hooks_names = [each for each in min(self._lines, self.locks, key=len) if each in self.locks]
            for each in (name, *hooks_names):
                if each is not None and each in self._lines and not self.manual:
                    self._freed.add(each)
                    self._skipped.pop(each, None)

    def look_at_line(self, name: str) -> None:
        """Another hook's event had been chosen for the name, and did not start. The first may be ours."""
        if name in self._lines and not self.manual:
            self._freed.add(name)

    def skip(self, event: DueEvent) -> None:
        """Its claim failed: it has changed, somebody else has it, or it must wait. It stays for a later pass."""
        if self.manual:
            return
        if event.lock_name is None:
            # What else was read ahead is likely stale too.
            self._page.clear()
            self._read_to, self._page_size, self._all_read = self._taken_to, _SMALLEST_PAGE, False
        else:
            self.pass_over(event)
            self._skipped[event.lock_name] = event
            self._freed.add(event.lock_name)

    def corrupt(self, event: DueEvent) -> None:
        """It can never start, and must not hold up its line."""
        if event.lock_name is not None:
            self.scope = self.scope._replace(corrupt=self.scope.corrupt | {event.id})
            self.skip(event)

    def _next_is_ready(self) -> bool:
        return not self._page or _place(self._ready[0]) <= _place(self._page[0])

    def _read_page(self, session: OwnSession) -> None:
        if self.manual:
            self._page += self._store.due_events.by_id(session, [self._chosen.popleft()]) if self._chosen else []
            self._all_read = not self._chosen
            return
        began, size = time.monotonic(), self._page_size
        longest = [name for name, passed in self._lines.most_common(_NAMES_IN_QUERY) if passed > _SMALLEST_PAGE / 2]
        self._page += self._store.due_events.page(session, self.scope, self._read_to, size, longest)
        self._all_read, self._page_size = len(self._page) < size, min(2 * size, _LARGEST_PAGE)
        if self._page:
            self._read_to = self._page[-1][:3]
        if longest or not self._restart_after:
            self._restart_after = max(self._restart_after, began + (time.monotonic() - began) / _REREADING_SHARE)

    def _read_lines(self, session: OwnSession, now: int) -> None:
        names, due_events = list(self._freed), self._store.due_events
        self._freed.clear()
        firsts = due_events.first_in_lines(session, [(name, self.scope) for name in names], now)
        for name, event_id in zip(names, firsts, strict=True):
            if event_id is None:
                self._lines.pop(name, None)
        offered = {event.id for event in self._ready}
        for ids in chunks([each for each in firsts if each is not None and each not in offered], _LARGEST_PAGE):
            for event in due_events.by_id(session, ids):
                if event.hook != self.hook.name:
                    if event.args is not None and readable(event) is None:
                        self.corrupt(event)
                elif event != self._skipped.get(event.lock_name or ""):
                    self.put_back(event)
