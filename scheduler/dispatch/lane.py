"""A lane is one hook's work in this process: its due events, its turn and its runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from scheduler.dispatch.backlog import Backlog
from scheduler.dispatch.passes import Pass
from scheduler.domain.model import Event
from scheduler.domain.registry import Hook
from scheduler.execution.run_state import SUCCEEDED, Ending
from scheduler.guard.held_slot import HeldSlot
from scheduler.store.claim_conditions import Claim
from scheduler.store.claims import Finish
from scheduler.store.due_events import DueEvent
from scheduler.store.hooks import HookLock


@dataclass(slots=True)
class Turn:
    """Where a lane stands when hooks take turns. The times are on the monotonic clock."""

    waiting_since: float
    began: float | None = None
    last_ended: float = 0  # So a hook that has had no turn yet comes first.
    most_slots: int = 0
    full_until: float = 0  # Until then it makes do with ``most_slots``, since others have the rest.


@dataclass(eq=False, slots=True)
class Lane:
    """A pass opens it, and it closes when it has nothing more to start. Its runs may outlast that."""

    current_pass: Pass
    hook: Hook
    lock_names: tuple[str, ...]  # Each run takes one slot of each.
    locks: Mapping[str, HookLock]  # The lock that an event's lock name stands for, if that is the name of a hook.
    backlog: Backlog
    manual: bool  # Its events were chosen by hand.
    turn: Turn
    is_open: bool = True
    runs: set["ActiveRun"] = field(default_factory=set)  # From their choice until their end is recorded.
    rate_ends: float = 0  # Its rate allows no start before then, on the monotonic clock.
    errors_in_a_row: int = 0  # of its claims
    busy_until: int | None = None  # When the hook's latest run ended, once known.

    def give_up(self, error: Exception) -> None:
        if self.is_open:
            self.is_open = False
            self.current_pass.note_failure(f"hook {self.hook.name!r} stays due", error)

    def is_due_again(self, run: "ActiveRun") -> bool:
        """Whether the run's event has a further occurrence for this pass."""
        if not self.hook.catch_up or self.manual or run.claim.origin is None:
            return False
        move = run.claim.move  # None for a later attempt, which has held its event back.
        return move is None or (move.next_due is not None and move.next_due <= self.backlog.scope.due_by)


@dataclass(eq=False, slots=True)
class ActiveRun:
    """A run on its way through this process."""

    # Chosen
    lane: Lane
    current_pass: Pass
    hook: Hook
    row: DueEvent
    event: Event
    slots: list[HeldSlot]  # One of each of its lane's locks, then any that its lock name stands for.
    claim: Claim = field(init=False)
    expiry: str | None = None  # Why it is only recorded, and not called.

    # Claimed
    id: int = 0

    # Called
    stuck: bool = False
    ending: Ending = SUCCEEDED
    seconds: float = 0
    ended_at: float = 0  # on the monotonic clock
    finish: Finish = field(init=False)
