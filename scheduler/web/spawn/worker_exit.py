"""Calls back when a web worker ends, also under servers that skip Python's exit handlers."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable

from scheduler.system.signals import set_handler

_callbacks: list[Callable[[], None]] = []


def at_exit(callback: Callable[[], None]) -> None:
    """``callback`` may be called more than once."""
    _callbacks.append(callback)
    atexit.register(callback)
    if "multiprocessing" in sys.modules:
        from multiprocessing import parent_process, util

        if parent_process() is not None:  # Granian's workers are such children, which end with os._exit().
            util.Finalize(None, callback, exitpriority=100)


def catch_sigterm() -> None:
    """Where nothing handles it, as under waitress. It works only in the main thread, so call it as the app loads."""
    handled_in_c = "uwsgi" in sys.modules or "mod_wsgi" in sys.modules  # Python cannot see their handlers.
    in_main = threading.current_thread() is threading.main_thread()
    if in_main and not handled_in_c and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        set_handler(signal.SIGTERM, _terminate)


def _terminate(number: int, frame: object) -> None:
    signal.signal(number, signal.SIG_DFL)
    try:
        for callback in _callbacks:
            callback()
    finally:
        signal.raise_signal(number)
        os._exit(128 + number)  # A container's first process ignores that signal.
