"""State that belongs to one process, and must not be carried across a fork."""

import errno
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import Context
from typing import Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """A value that is made anew in each process.

    The pid is compared at each use, since uWSGI forks without calling Python's fork handlers. A parent's
    value stays referenced, so that no finaliser in the child closes what the parent still uses.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}
        self._mutexes: dict[int, threading.RLock] = {}  # A parent's may have been held at the fork.

    def get(self) -> T:
        pid = os.getpid()
        if pid not in self._values:
            with self._mutexes.setdefault(pid, threading.RLock()):
                if pid not in self._values:
                    self._values[pid] = self._make()
        return self._values[pid]

    def inherited(self) -> list[T]:
        pid = os.getpid()
        return [value for owner, value in list(self._values.items()) if owner != pid]


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """A daemon thread: any other kind keeps a retiring web worker out of service.

    Its context is empty, since Sentry would hand it the user and URL of the request that happened to start it.
    """
    thread = threading.Thread(target=Context().run, args=[target], name=f"hookcron-{name}", daemon=True)
    thread.start()
    return thread


def python_executable() -> str:
    """Where a server embeds Python, as uWSGI does, ``sys.executable`` may be the server."""
    if os.path.basename(sys.executable or "").lower().startswith(("python", "pypy")):
        return sys.executable
    return os.path.join(sys.exec_prefix, "bin", f"python{sys.version_info.major}.{sys.version_info.minor}")


def is_out_of_descriptors() -> bool:
    """Drivers report this as something else, such as a missing file. One connection can need several."""
    try:
        with ExitStack() as stack:
            for _ in range(4):
                stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return error.errno in (errno.EMFILE, errno.ENFILE)
    return False


def threads_are_greenlets() -> bool:
    """Whether gevent has patched this process, which it may do after a fork."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))
