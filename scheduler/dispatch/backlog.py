"""One hook's due events, read page by page and offered in the order in which they start.

An event that must wait for its lock name is passed over, and only the name is remembered. When that line moves,
``lines`` looks up its first event and offers it here.
"""

import bisect
import heapq
import time
from collections import Counter, deque
from collections.abc import Callable, Container, Iterable
from operator import attrgetter, itemgetter

from scheduler.domain.policies import Rate
from scheduler.domain.times import SECOND
from scheduler.guard.holder import Holder
from scheduler.store import Store
from scheduler.store.connection.session import OwnSession
from scheduler.store.due_events import BEGINNING, DueEvent, Place, Scope

_SMALLEST_PAGE = 32
_LARGEST_PAGE = 512
# Other hooks' runs are recorded and claimed between two such readings.
_PAGES_AT_ONCE = 3
_NAMES_IN_QUERY = 50
# Another process may free a name, so waiting events are read again: in this share of the time, but not more rarely.
_REREADING_SHARE = 0.02
_LONGEST_MEMORY_SECONDS = 60

_place = itemgetter(0, 1, 2)


class Backlog:
    def __init__(
        self, store: Store, holder: Holder, now: Callable[[], int], scope: Scope, chosen: Iterable[int] | None = None
    ) -> None:
        """``chosen`` are events to run now, due or not, in place of all that are due."""
        self.waiting: set[str] = set()  # The lock names that its events wait for.
        self.has_names = False  # Whether it has read any event with a lock name.
        self.handed_over: deque[DueEvent] = deque()  # They go first, while the hook is over its rate.
        self.rate_ends: dict[str, int] = {}  # When each name that is over its own rate can start. "" is no name.
        self.rate_of_names: Rate | None = None
        self._rate_ends_in_order: list[tuple[int, str]] = []  # a heap
        self._due_events = store.due_events
        self._rate_limits = store.rate_limits
        self._holder = holder
        self._now = now
        self._chosen = None if chosen is None else deque(chosen)
        self._offered: deque[DueEvent] = deque()  # in order
        self._promoted: deque[DueEvent] = deque()  # They go ahead of the others of their priority.
        self._waits_to: dict[int, Place] = {}  # For each priority, how far it has been read in vain.
        self._forget_at = 0.0
        self.restart(scope)

    def restart(self, scope: Scope) -> None:
        """Reads from the start again, to find what a later look has found."""
        self.scope = scope
        self._page: deque[DueEvent] = deque()
        self._page_size = _SMALLEST_PAGE
        self._read_to = self._taken_to = BEGINNING
        self._all_read = False
        self._in_vain = False  # No event of the last page could start.
        self._passed_over: Counter[str] = Counter()
        self._refused: dict[str, DueEvent] = {}  # The first event of a line, if it cannot start as it is.
        if not self.remembers:
            self._forget_at = time.monotonic()
            self._cost_is_known = False  # It has been read to the end since then.
            self.waiting.clear()
            self._waits_to.clear()
            self._offered.clear()
            self.rate_ends.clear()
            self._rate_ends_in_order.clear()

    @property
    def remembers(self) -> bool:
        """Whether it knows of a stretch of waiting events that it would be costly to read again."""
        return time.monotonic() < self._forget_at

    @property
    def has_events(self) -> bool:
        """Whether it may have something to offer without waiting for a name."""
        return bool(self._page or self._offered or self._promoted or self.handed_over or not self._all_read)

    @property
    def waits_for_a_holder(self) -> bool:
        """Whether one of its lines waits for more than its rate."""
        return len(self.waiting) > len(self.rate_ends) or any(name not in self.rate_ends for name in self.waiting)

    # Taking

    def first(self, held: Container[str]) -> DueEvent | None:
        """The next event whose lock name is not ``held``. None with ``has_events`` means that it is still reading."""
        pages = 0
        while True:
            if not (self._page or self._all_read):
                if (pages := pages + 1) > _PAGES_AT_ONCE:
                    return None
                with self._holder.connection() as session:
                    self._read_page(session)
                continue
            if not (queue := self._next_queue()):
                return None
            name = queue[0].lock_name
            if name is None or not (name in held or (queue is self._page and name in self._passed_over)):
                return queue[0]
            self._pass_over(queue.popleft())

    def take(self) -> DueEvent:
        """Removes the event that ``first`` returned."""
        queue = self._next_queue()
        event = queue.popleft()
        if queue is self._page:
            self._taken_to, self._in_vain = event[:3], False
        else:
            self._page = deque(each for each in self._page if each.id != event.id) if self._page else self._page
            self._offered = deque(each for each in self._offered if each.id != event.id)
        return event

    def _next_queue(self) -> deque[DueEvent]:
        if self.handed_over:
            return self.handed_over
        queue, offered, promoted = self._page, self._offered, self._promoted
        if offered and (not queue or _place(offered[0]) <= _place(queue[0])):
            queue = offered
        return promoted if promoted and (not queue or promoted[0].priority <= queue[0].priority) else queue

    # Giving back

    def offer(self, event: DueEvent) -> None:
        """An event that was taken and did not start, or that is now the first of its line."""
        if event not in self._offered and event != self._refused.get(event.lock_name or ""):
            self._offered.insert(bisect.bisect(self._offered, _place(event), key=_place), event)

    def promote(self, events: Iterable[DueEvent]) -> None:
        """These hold up other hooks. They take the place of those that were promoted before."""
        in_scope = (each for each in events if each.due_at <= self.scope.due_by and each.id <= self.scope.last_id)
        self._promoted = deque(sorted(in_scope, key=attrgetter("priority")))

    def skip(self, event: DueEvent) -> None:
        """The event cannot start as it is. It stays for a later pass, or until its line moves."""
        if event.lock_name is not None:
            self._pass_over(event)
            self._refused[event.lock_name] = event
        elif self._chosen is None:  # What else was read ahead is likely stale too.
            self._page.clear()
            self._read_to, self._page_size, self._all_read = self._taken_to, _SMALLEST_PAGE, False

    def line_moved(self, name: str) -> None:
        self._refused.pop(name, None)

    def line_ended(self, name: str) -> None:
        self.waiting.discard(name)
        self._passed_over.pop(name, None)

    def _pass_over(self, event: DueEvent) -> None:
        if event.lock_name is not None:
            self.waiting.add(event.lock_name)
            self._passed_over[event.lock_name] += 1

    # Names that are over their rate

    def wait_for_rate(self, name: str, until: int) -> None:
        if name not in self.rate_ends:
            self.rate_ends[name] = until
            heapq.heappush(self._rate_ends_in_order, (until, name))

    @property
    def next_rate_end(self) -> int | None:
        return self._rate_ends_in_order[0][0] if self._rate_ends_in_order else None

    def end_rate_waits(self, now: int) -> list[str]:
        """Returns the names whose lines can move again."""
        names = []
        while self._rate_ends_in_order and self._rate_ends_in_order[0][0] <= now:
            names.append(name := heapq.heappop(self._rate_ends_in_order)[1])
            del self.rate_ends[name]
            self.line_moved(name)
        if "" in names:  # Events with no name are in no line, so they have to be read again.
            self._waits_to.clear()
            self.restart(self.scope)
        return [name for name in names if name]

    # Reading

    def _read_page(self, session: OwnSession) -> None:
        if self._chosen is not None:
            self._page += self._due_events.by_id(session, [self._chosen.popleft()]) if self._chosen else []
            self._all_read = not self._chosen
            return
        began, size, after = time.monotonic(), self._page_size, self._read_to
        if self._in_vain:
            after = max(after, self._waits_to.get(after[0], after))
        longest = [name for name, n in self._passed_over.most_common(_NAMES_IN_QUERY) if n > _SMALLEST_PAGE / 2]
        longest += [""] if "" in self.rate_ends else []
        events = self._due_events.page(session, self.scope, after, size, longest)
        self._page += self._without_waiting(session, events)
        self.has_names = self.has_names or any(event.lock_name for event in events)
        if self._in_vain:
            self._remember(after[0], events, time.monotonic() - began)
        self._read_to = events[-1][:3] if events else after
        self._all_read, self._in_vain, self._page_size = len(events) < size, True, min(2 * size, _LARGEST_PAGE)
        self._cost_is_known = self._cost_is_known or self._all_read

    def _without_waiting(self, session: OwnSession, events: list[DueEvent]) -> list[DueEvent]:
        """Passes over those that are known to wait. Each would cost a commit, only to have its claim refused."""
        now = self._now()
        waiting = self._due_events.behind_others(session, self.scope, events, now)
        if self.rate_of_names is not None and (names := {event.lock_name or "" for event in events}):
            over = self._rate_limits.names_over_rate(session, self.scope.hook, self.rate_of_names, names, now)
            waiting.update(each for each in events if (each.lock_name or "") in over and each.waits != "hand-over")
            for name, until in over.items():
                self.wait_for_rate(name, until)
        if not waiting:
            return events
        ready = [event for event in events if event not in waiting]
        ahead = {event.lock_name for event in ready}
        for event in waiting:
            if event.lock_name not in ahead:
                self._pass_over(event)
            elif event.lock_name is not None:
                self.waiting.add(event.lock_name)
        return ready

    def _remember(self, priority: int, following: list[DueEvent], seconds: float) -> None:
        """Notes that nothing can start before the ``following`` events, so that the next reading skips to them."""
        if following and following[0].priority == priority:
            place = priority, following[0].due_at, following[0].id - 1
        else:
            place = priority, self.scope.due_by - SECOND, 0  # A newer event may not have been committed yet.
        if place > self._waits_to.get(priority, BEGINNING):
            self._waits_to[priority] = place
            if not self._cost_is_known:  # Or frequent passes would put off the next full reading for ever.
                cost = seconds / _REREADING_SHARE
                self._forget_at = min(self._forget_at + cost, time.monotonic() + _LONGEST_MEMORY_SECONDS)
