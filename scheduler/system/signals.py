"""Signal handlers that a forked child does not inherit, a wait during which handlers run, and a container's init.

A child that kept ours would outlive the SIGTERM with which, for one, ``multiprocessing.Pool`` ends its workers.
"""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from scheduler.system.platforms import at_fork

_FROM_TERMINAL = 0x80  # SI_KERNEL

# For each signal, our handlers and those that they replaced.
_replaced: dict[int, dict[Any, Any]] = {}
_masks: dict[int, set[int | signal.Signals]] = {}  # By thread, since several may fork at once.


def set_handler(number: int, handler: Callable[[int, Any], None]) -> Any:
    """As ``signal.signal``."""
    _replaced.setdefault(number, {})[handler] = signal.getsignal(number)
    return signal.signal(number, handler)


def die_of(number: int) -> NoReturn:
    """Ends this process as the signal would have. Its handler must be the default one again."""
    try:
        signal.raise_signal(number)
    finally:
        os._exit(128 + number)  # A container's first process ignores the signal.


def wait_for(condition: threading.Condition, predicate: Callable[[], bool], seconds: float | None) -> bool:
    """As ``condition.wait_for``, in short waits.

    A wait for a lock is not interrupted by a signal that came just before it, or to another thread, or on Windows.
    """
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    while not condition.wait_for(predicate, min(deadline - time.monotonic(), 0.1)):
        if time.monotonic() >= deadline:
            return False
    return True


def run_under_init() -> None:
    """Process 1 of a container inherits every orphan, and must reap them. There this forks, and returns in the child.

    Reaping in one process would take callbacks' exit statuses.
    """
    if os.getpid() != 1:
        return
    passed_on = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*passed_on, signal.SIGCHLD})
    sys.stdout.flush()
    if not (child := os.fork()):
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return
    for number in passed_on:  # For one that goes to a thread which the app has started.
        signal.signal(number, lambda number, frame: os.kill(child, number))
    while True:
        got = signal.sigtimedwait({*passed_on, signal.SIGCHLD}, 1)
        if got is not None and got.si_signo in passed_on and got.si_code != _FROM_TERMINAL:  # The child got that too.
            os.kill(child, got.si_signo)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                status = os.waitstatus_to_exitcode(ended[1])
                os._exit(status if status >= 0 else 128 - status)


def _block() -> None:
    """Or a signal that came before the child had reset its handlers would be lost."""
    if _replaced:
        _masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, list(_replaced))


def _unblock() -> None:
    if (mask := _masks.pop(threading.get_ident(), None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _reset() -> None:
    try:
        while _replaced:
            number, replaced = _replaced.popitem()
            while (handler := signal.getsignal(number)) in replaced:
                signal.signal(number, replaced.pop(handler) or signal.SIG_DFL)
    finally:
        _unblock()


at_fork(before=_block, after_in_parent=_unblock, after_in_child=_reset)
