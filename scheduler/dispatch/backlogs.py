"""The backlogs that this process is working on, at most one for each hook, and when each is done."""

import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Collection

from scheduler.dispatch.active_run import ActiveRun
from scheduler.dispatch.backlog import Backlog
from scheduler.dispatch.passes import Pass
from scheduler.dispatch.selection import Selection
from scheduler.dispatch.slot_pool import SlotPool
from scheduler.system.signals import wait_for


class Backlogs:
    """Any thread may ``add`` and ``wait``. The rest is for the thread that is in a step."""

    def __init__(
        self,
        open_by_hook: dict[str, Backlog],
        selection: Selection,
        slots: SlotPool,
        describe_holders: Callable[[str], str],
    ) -> None:
        self.open = open_by_hook
        self.closing: list[Backlog] = []  # They offer nothing more, but have runs or slots.
        self._selection = selection
        self._slots = slots
        self._describe_holders = describe_holders
        self._arrived: deque[Backlog] = deque()
        self._changed = threading.Condition()
        self._unfinished: Counter[Pass] = Counter()

    def add(self, backlogs: Collection[Backlog]) -> None:
        with self._changed:
            self._unfinished.update(backlog.current_pass for backlog in backlogs)
            self._arrived.extend(backlogs)

    def withdraw(self, backlog: Backlog) -> bool:
        """Undoes ``add``, unless it is too late."""
        try:
            self._arrived.remove(backlog)
        except ValueError:
            return False
        self._done(backlog)
        return True

    def wait(self, current_pass: Pass | None, seconds: float | None) -> bool:
        """Until those of one pass, or all, are done. False if time ran out."""
        with self._changed:
            return wait_for(self._changed, lambda: not self.has_any(current_pass), seconds)

    def has_any(self, current_pass: Pass | None) -> bool:
        return bool(self._unfinished) if current_pass is None else current_pass in self._unfinished

    def admit(self) -> list[Backlog]:
        """Opens those that have arrived, and returns them. It closes those whose pass has stopped."""
        for backlog in [backlog for backlog in self.open.values() if backlog.current_pass.stopped]:
            self.close(backlog)
        arrived = []
        while self._arrived:
            try:
                new = self._arrived.popleft()
            except IndexError:  # It was withdrawn.
                break
            arrived.append(new)
            old, current_pass = self.open.get(new.hook.name), new.current_pass
            if old and current_pass.awaited and not (old.current_pass.awaited or old.has_events):
                self.close(old)  # It only waits for lock names, and does not make the hook busy.
                old = None
            if old is None and not current_pass.stopped:
                self.open[new.hook.name] = new
                continue
            if old and (old.current_pass is current_pass or not (old.current_pass.awaited or current_pass.awaited)):
                old.extend(new)
            elif old:
                current_pass.note_busy(new.hook.name, self._describe_holders(new.hook.lock_name))
            self._done(new)
        return arrived

    def close(self, backlog: Backlog) -> None:
        if not backlog.closed:
            backlog.closed = True
            self.closing.append(self.open.pop(backlog.hook.name))

    def close_exhausted(self, runs: Collection[ActiveRun], now: float) -> float:
        """Closes those that have nothing to offer, now or when one of these runs ends. Returns when to look again.

        ``now`` is from before the last choice, so that a wait which has ended since is not overlooked.
        """
        look_at = math.inf
        for backlog in list(self.open.values()):
            hook, current_pass, has_events = backlog.hook, backlog.current_pass, backlog.has_events
            if not has_events and backlog.waits_for is None:
                current_pass.busy.discard(hook.name)
                self.close(backlog)
            elif has_events and self._slots.giving_way and self._slots.is_giving_way(hook.lock_name, now):
                look_at = min(look_at, self._slots.giving_way[hook.lock_name])
            elif backlog.runs or (has_events and self._selection.has_room(backlog, now)):
                continue  # It waits for a thread, or for its own runs.
            elif not any(_may_free(run, backlog) for run in runs):
                if has_events:
                    current_pass.note_busy(hook.name, self._describe_holders(hook.lock_name))
                else:
                    current_pass.note_busy(hook.name, f"whatever has the lock name {backlog.waits_for!r}")
                self.close(backlog)
        return look_at

    def finish_closed(self, ending: Collection[ActiveRun]) -> None:
        """Call it after idle slots were released, so that a pass which is done holds nothing."""
        unrecorded = {run.backlog for run in ending}
        for backlog in [backlog for backlog in self.closing if not (backlog.runs or backlog in unrecorded)]:
            self.closing.remove(backlog)
            self._done(backlog)

    def _done(self, backlog: Backlog) -> None:
        with self._changed:
            self._unfinished[backlog.current_pass] -= 1
            if not self._unfinished[backlog.current_pass]:
                del self._unfinished[backlog.current_pass]
                self._changed.notify_all()


def _may_free(run: ActiveRun, backlog: Backlog) -> bool:
    """Whether the run's end may let the backlog go on. A pass that is waited for waits only for its own runs."""
    if run.stuck or (backlog.current_pass.awaited and run.backlog.current_pass is not backlog.current_pass):
        return False
    return not backlog.has_events or any(slot.key.name == backlog.hook.lock_name for slot in run.slots)
