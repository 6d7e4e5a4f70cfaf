"""Runs a program as a shell would, on our terminal and with our signals, for as long as a guard holds."""

import os
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from scheduler.domain.settings import Settings
from scheduler.execution.process.supervisor import PASSED_ON
from scheduler.execution.process.tree import ProcessTree, TreeEnd
from scheduler.guard.exclusion import Guarded

_BEAT_SECONDS = 0.1


def run_in_foreground(argv: Sequence[str], guarded: Guarded, settings: Settings, timeout: float | None) -> TreeEnd:
    with ProcessTree() as tree, _catching_signals() as caught:
        tree.start(
            argv,
            attached=True,
            keep_open=guarded._slots[0].liveness_descriptors,
            grace=settings.grace,
            guarded_until=time.monotonic() + settings.lease,
            deadline=None if timeout is None else time.monotonic() + timeout,
        )
        while (end := tree.wait(_BEAT_SECONDS)) is None:
            until = time.monotonic() + settings.lease  # Before the check, since we may be frozen just after it.
            if guarded.cancelled:
                tree.stop_for_lost_guard()
            else:
                tree.extend_guard(until)
            while caught:
                tree.send_signal(caught.pop(0))
    return end


@contextmanager
def _catching_signals() -> Iterator[list[int]]:
    caught: list[int] = []

    def catch(number: int, frame: object) -> None:
        # A terminal sends these two to the program as well, and twice often means "stop at once".
        if number not in (signal.SIGINT, signal.SIGQUIT) or not _in_foreground():
            caught.append(number)

    # What is ignored stays so, for the program too, as nohup expects.
    previous = {each: signal.signal(each, catch) for each in PASSED_ON if signal.getsignal(each) != signal.SIG_IGN}
    try:
        yield caught
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def _in_foreground() -> bool:
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
