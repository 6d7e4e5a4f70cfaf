"""What every stage of a run works on, and the ending that comes of it."""

import json
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

from scheduler.domain import limits
from scheduler.domain.lifecycle import Stop
from scheduler.domain.model import Event, GiveUp, Snooze, Status
from scheduler.domain.registry import Hook, Registry
from scheduler.domain.times import SECOND, describe_duration
from scheduler.execution.offspring import Offspring
from scheduler.guard.held_slot import HeldSlot
from scheduler.store import Store
from scheduler.store.claim_statements import RunStart
from scheduler.store.run_details import Details
from scheduler.system.logs import logger


class Ending(NamedTuple):
    """How a run ended."""

    status: Status
    message: str | None = None  # What is stored as the run's error.
    exception: BaseException | None = None  # For the log.
    may_retry: bool = False  # A callback that returns has done its work, however late.
    gave_up: bool = False  # The callback raised GiveUp, perhaps after its timeout.
    snooze: int | None = None
    handed_over: bool = False  # It snoozed for no time because it was stopping.
    announced: bool = False  # The listeners have been told of this status already.
    fenced: bool = False  # A transaction of the callback's may still hold the run's row.
    details: Details | None = None  # For run_details. Not None, even if empty, if the run may have a checkpoint.

    @property
    def exit_code(self) -> int | None:
        return (self.details or {}).get("exit_code")

    @property
    def stop(self) -> Stop:
        """What it means for the occurrence. A timeout changes the status, and not what the callback did."""
        if self.status == "cancelled" or self.status == "expired":
            return self.status
        if self.snooze is not None:
            return "handed_over" if self.handed_over else "snoozed"
        if self.gave_up or (self.status == "failed" and not self.may_retry):
            return "gave_up"
        return "failed" if self.may_retry else "returned"

    def cut_short(self, status: Status, why: str) -> "Ending":
        """A hand-over was then the callback's way of obeying, and must not make the attempt a free one."""
        ending = self._replace(status=status, message="\n".join(filter(None, [why, self.message])))
        return ending._replace(snooze=None, handed_over=False, may_retry=True) if self.handed_over else ending

    def released(self) -> "Ending":
        """Without its exception, once that is logged."""
        if self.exception is None:
            return self
        release_frames(self.exception)
        return self._replace(exception=None)


SUCCEEDED = Ending("succeeded")


@dataclass(eq=False)
class RunState:
    store: Store
    registry: Registry
    id: int
    hook: Hook
    event: Event
    start: RunStart
    slots: Sequence[HeldSlot]
    origin_id: int | None  # For a retry or snooze, the event that was scheduled.
    stopping: Callable[[], bool]  # Whether the process is going, or the pass's budget is spent.
    on_stuck: Callable[[], None]  # Told that the run should have ended and cannot be ended.
    # Saves a checkpoint in the commit that the process's runs share, and tells whether it could.
    save_checkpoint: Callable[[str], bool] | None = None
    began: float = field(default_factory=time.monotonic)

    # Set by the callback, through CurrentRun
    progress: tuple[float, float | None, str | None] | None = None
    fenced: bool = False
    checkpointed: bool = False
    told_to_stop: bool = False
    has_each: bool = False
    interruption: Exception | None = None  # What each() raised with items left.

    # Set by the stages
    offspring: Offspring | None = None  # Of a run in a thread. A process has a supervisor instead.
    read_output: Callable[[], str] | None = None  # Gives the whole output so far, in any thread.
    details: dict[str, Any] = field(default_factory=dict)

    # Set by the watcher, which holds ``writing`` while it writes to the run's rows
    cancel_requested: bool = False
    overdue: bool = False
    timeout_recorded: bool = False
    stuck: bool = False
    reported: Details | None = None
    writing: threading.Lock = field(default_factory=threading.Lock)

    @property
    def is_first(self) -> bool:
        """Whether the event is as it was scheduled."""
        return not self.origin_id

    @property
    def deadline(self) -> float | None:
        """On the monotonic clock."""
        start = self.start
        return None if start.deadline_at is None else self.began + (start.deadline_at - start.started_at) / SECOND

    @property
    def timeout_message(self) -> str:
        return f"The run passed its timeout of {describe_duration(self.hook.timeout or 0)}."

    def timed_out(self) -> bool:
        return (deadline := self.deadline) is not None and time.monotonic() >= deadline

    def must_end(self) -> bool:
        """Certain reasons only, since a coroutine is cancelled for them."""
        return self.cancel_requested or any(slot.displaced for slot in self.slots) or self.timed_out()

    def should_end(self) -> bool:
        """Also if the guard is only in doubt. Once true, it stays so."""
        self.told_to_stop = self.told_to_stop or self.must_end() or any(slot.in_doubt() for slot in self.slots)
        return self.told_to_stop

    def meant(self, error: BaseException) -> BaseException:
        """The Snooze or GiveUp that this error only wraps, or else the error."""
        cause = error.__cause__
        if isinstance(self.interruption, Snooze) and cause is not None and _ungrouped(cause) is self.interruption:
            return self.interruption  # The callback took the hand-over for a failure.
        return _ungrouped(error)

    def set_progress(self, done: float, total: float | None, message: str | None) -> None:
        self.progress = (done, total, message)

    def report(self) -> dict[str, Any]:
        """Its progress, output and other details so far, as they are stored."""
        values: dict[str, Any] = {}
        if (progress := self.progress) is not None:
            done, total, message = progress
            cut = message and message[: limits.PROGRESS_MESSAGE_LENGTH].encode(errors="backslashreplace").decode()
            values["progress"] = json.dumps([_plain(done), None if total is None else _plain(total), cut])
        if self.read_output is not None and (output := self.read_output()):
            values["output"] = self.store.storable(output)
        return values | self.details

    def log(self, level: int, news: str) -> None:
        name = self.hook.name
        logger.log(level, "run %d of %r %s", self.id, name, news, extra={"run_id": self.id, "hook": name})


def release_frames(error: BaseException) -> None:
    """A traceback and its frames refer to each other, so a callback's data would wait for the garbage collector."""
    errors: list[BaseException | None] = [error]
    seen = set()
    while errors:
        if (each := errors.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            each.with_traceback(None)
            errors += [each.__cause__, each.__context__]
            if isinstance(each, BaseExceptionGroup):
                errors += each.exceptions


def _ungrouped(error: BaseException) -> BaseException:
    """A task group wraps all that is raised in it. If several tasks speak, giving up wins, then the longest snooze."""
    if isinstance(error, BaseExceptionGroup):
        answers = [each for each in map(_ungrouped, error.exceptions) if isinstance(each, Snooze | GiveUp)]
        if len(answers) == len(error.exceptions):
            return max(answers, key=lambda each: each.duration if isinstance(each, Snooze) else timedelta.max)
    return error


def _plain(number: float) -> float:
    """JSON takes neither a Decimal nor NumPy's numbers."""
    return int(number) if number == int(number) else float(number)
