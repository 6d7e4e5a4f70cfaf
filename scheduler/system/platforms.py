"""All that differs between POSIX and Windows. No other module asks which of them it runs on."""

import io
import os
import re
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from scheduler.errors import ConfigurationError
from scheduler.system.logs import logger

FILE_NAMES_IGNORE_CASE = sys.platform in ("win32", "darwin")
# What psycopg raises after interrupt_socket, in place of an error of its own.
INTERRUPTED_SOCKET_ERRORS: tuple[type[Exception], ...] = (OSError,) if sys.platform == "win32" else ()


def require_posix(feature: str, instead: str) -> None:
    if sys.platform == "win32":
        raise ConfigurationError(f"{feature} is not available on Windows: {instead}")


def at_fork(before: Callable[[], Any], after_in_parent: Callable[[], Any], after_in_child: Callable[[], Any]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(before=before, after_in_parent=after_in_parent, after_in_child=after_in_child)


@cache
def kernel_id() -> str:
    """Alike for all processes that share file locks. Only on Linux does it tell two hosts of one name apart."""
    if sys.platform == "linux":
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return socket.gethostname()


if sys.platform != "win32":
    import fcntl

    STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

    def user_id() -> int | None:
        """None where files have no owner that Python can read."""
        return os.geteuid()

    def path_in_url(path: str) -> str:
        """The file that this path of a URL names."""
        return path

    def writers_mutex_file(database: str) -> str:
        """The file that the writers of a SQLite database lock. SQLite itself never locks the log."""
        return f"{database}-wal"

    def own_like(path: str, model: str) -> None:
        """Gives a file the model's group and, as only root may, its owner."""
        with suppress(OSError):  # Not ours to give away, or a file system without owners.
            wanted = os.stat(model)
            os.lchown(path, wanted.st_uid if os.geteuid() == 0 else -1, wanted.st_gid)

    def create_like(path: str, model: str, *, folder: bool = False) -> None:
        """Makes a file or folder that whoever can use the model can use, unless it exists or cannot be made."""
        with suppress(OSError):
            mode = os.stat(model).st_mode & 0o666
            if folder:
                os.mkdir(path)
                mode |= (mode & 0o444) >> 2  # Whoever may read may enter.
            descriptor = os.open(path, os.O_NOFOLLOW | (os.O_DIRECTORY if folder else os.O_CREAT | os.O_EXCL))
            try:
                own_like(path, model)
                os.fchmod(descriptor, mode)
            finally:
                os.close(descriptor)

    def try_lock(descriptor: int) -> bool:
        """The lock belongs to the descriptor, and ends with its process."""
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def unlock(descriptor: int) -> None:
        """Does nothing if it is not locked."""
        fcntl.flock(descriptor, fcntl.LOCK_UN)

    def interrupt_socket(descriptor: int) -> None:
        """Ends the connection, and the wait of a thread that is reading from it. The socket stays open."""
        with socket.socket(fileno=os.dup(descriptor)) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)

    def use_utf8_output() -> None:
        """For the command line. Here the locale decides."""

    def track_descendants() -> None:
        """Call it before this process starts any that ``exit_with_descendants`` is to end."""

    def exit_with_descendants(status: int) -> None:
        """Returns if the system cannot do that in one step."""

else:
    import ctypes
    from ctypes import wintypes

    import filelock

    # No other process can send SIGTERM here. A parent or a service wrapper sends Ctrl-Break.
    STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGBREAK)

    _kernel32 = ctypes.WinDLL("kernel32")
    _kernel32.CreateJobObjectW.restype = _kernel32.GetCurrentProcess.restype = wintypes.HANDLE

    def user_id() -> int | None:
        return None

    def path_in_url(path: str) -> str:
        return re.sub(r"^/+(?=[A-Za-z]:)", "", path)  # As in sqlite:////C:/site.db and file:///C:/site.db

    def writers_mutex_file(database: str) -> str:
        # Not the log: a lock on it would bar SQLite from reading it, and an open descriptor from deleting it.
        os.makedirs(folder := f"{database}.locks", exist_ok=True)
        os.close(os.open(path := os.path.join(folder, "writers"), os.O_RDONLY | os.O_CREAT))
        return path

    def own_like(path: str, model: str) -> None:
        """Here a new file inherits its folder's rights."""

    def create_like(path: str, model: str, *, folder: bool = False) -> None:
        """Likewise, so it is left to whoever opens the file."""

    def try_lock(descriptor: int) -> bool:
        return filelock.lock_descriptor(descriptor, blocking=False)

    def unlock(descriptor: int) -> None:
        with suppress(OSError):
            filelock.unlock_descriptor(descriptor)

    def interrupt_socket(descriptor: int) -> None:
        try:
            with socket.socket(fileno=socket.dup(descriptor)) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)
        finally:  # That fails only the reads to come.
            _kernel32.CancelIoEx(wintypes.HANDLE(descriptor), None)

    def use_utf8_output() -> None:
        # A console takes any text, but a file or a pipe gets a code page, which lacks most characters.
        for stream in () if os.environ.get("PYTHONIOENCODING") else (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors="backslashreplace")

    @cache
    def _job() -> wintypes.HANDLE:
        """A job object that holds this process, and so all that it starts, even once their parents have gone."""
        job = wintypes.HANDLE(_kernel32.CreateJobObjectW(None, None))
        if not _kernel32.AssignProcessToJobObject(job, wintypes.HANDLE(_kernel32.GetCurrentProcess())):
            logger.warning("processes that a stuck run has started would outlive this one: Windows refused it a job")
        return job

    def track_descendants() -> None:
        _job()

    def exit_with_descendants(status: int) -> None:
        _kernel32.TerminateJobObject(_job(), status)
        os._exit(status)
