"""A run on its way through this process, from the choice of its event to the record of its end."""

from dataclasses import dataclass, field

from scheduler.dispatch.backlog import Backlog
from scheduler.domain.model import Event
from scheduler.domain.registry import Hook
from scheduler.execution.run_state import SUCCEEDED, Ending
from scheduler.guard.held_slot import HeldSlot
from scheduler.store.claims import Claim, Finish
from scheduler.store.due_events import DueEvent


@dataclass(eq=False, slots=True)
class ActiveRun:
    # Chosen
    backlog: Backlog
    hook: Hook
    row: DueEvent
    event: Event
    slots: list[HeldSlot]  # One of its hook's, then any that its lock name stands for.
    claim: Claim = field(init=False)
    expiry: str | None = None  # Why it is only recorded, and not called.

    # Claimed, or not
    id: int = 0
    refused: bool = False  # A condition of the claim did not hold.
    failure: Exception | None = None  # What went wrong with its claim or its finish.

    # Called
    stuck: bool = False
    ending: Ending = SUCCEEDED
    seconds: float = 0
    ended_at: float = 0  # on the monotonic clock
    finish: Finish = field(init=False)

    # Finished
    recorded: bool | None = None  # False if it counts as crashed; None while the finish is to be tried again.
