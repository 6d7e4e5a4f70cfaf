"""Locks that back up SQLite's own, for one connection to a database in WAL mode.

SQLite uses POSIX locks, and a process loses all of those on a file when it closes *any* descriptor of it, as a
hook that copies the store does. The locks here belong to a descriptor instead:

- A lock on a whole file, on POSIX the log, is the writers' mutex. It lasts through the checkpoint that may
  follow a commit: before SQLite 3.51.3, a write that races a checkpoint can corrupt the database.
- On Linux, open file description (OFD) locks repeat SQLite's, so that every other SQLite connection respects them.
"""

import os
import struct
import threading
from collections import deque
from contextlib import suppress

from scheduler.system import platforms
from scheduler.system.forks import PerProcess

try:
    import fcntl
except ImportError:
    _HAS_OFD = False
else:
    _HAS_OFD = hasattr(fcntl, "F_OFD_SETLK")

# Byte ranges, as a start and a length. SQLite's are part of its file format.
_Range = tuple[int, int]
_DATABASE_IN_USE = (0x40000002, 510)  # Without it, the next process to close deletes the log.
_INDEX_IN_USE = (128, 1)  # Without it, the next process to open empties the log's index, the -shm file.
_WRITING = (120, 1)  # Of the index
_WAITING = (0, 1)  # Of the log, and our own
_WHOLE_FILE = (0, 0)
_FLOCK = struct.Struct("hhqqi4x")

_descriptors: set[int] = set()
_opening = threading.RLock()  # Keeps a fork from coming between a descriptor's opening and its entry above.
# Descriptors that cannot be closed yet, since that would drop the POSIX locks of this process's other connections.
_spares: PerProcess[deque[int]] = PerProcess(deque)


class SQLiteLocks:
    """Each method does as much as the platform allows."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._log: int | None = None
        self._index: int | None = None
        self._in_use: list[tuple[int, _Range]] = []
        self._writing = False

    def __del__(self) -> None:
        """For a connection that nobody closed, as at the interpreter's exit."""
        if self._log is not None:
            self.before_close()
            self.after_close()

    def open(self, path: str) -> None:
        """Once the connection has read the database, which makes the log and its index."""
        # There is nothing to protect in a store that has no log.
        with suppress(FileNotFoundError):
            self._log = _open(platforms.writers_mutex_file(path))
            if _HAS_OFD:
                self._mark_in_use(path, _DATABASE_IN_USE)
                self._index = self._mark_in_use(f"{path}-shm", _INDEX_IN_USE)

    def _mark_in_use(self, path: str, span: _Range) -> int:
        if (descriptor := _take_spare(path)) is None:
            descriptor = _open(path)
        self._in_use.append((descriptor, span))
        _set(descriptor, fcntl.F_RDLCK, span)
        return descriptor

    def try_mutex(self) -> bool:
        if self._log is not None and self._pid == os.getpid():
            self._writing = True  # First, since a signal's exception may come just after the call.
            if not platforms.try_lock(self._log):
                self._writing = False
                return False
        return True

    def try_keeping_write_lock(self) -> bool:
        """After BEGIN IMMEDIATE. False if SQLite's write lock has been lost already, and somebody else has it."""
        if self._writing and self._index is not None:
            try:
                # Our two locks can overlap only as read locks, which keep other writers out just as well.
                _set_posix_read_lock(self._index, _WRITING)
                _set(self._index, fcntl.F_RDLCK, _WRITING)
            except BlockingIOError:
                return False
        return True

    def end_write(self) -> None:
        if self._writing and self._log is not None and self._pid == os.getpid():
            if self._index is not None:
                _set(self._index, fcntl.F_UNLCK, _WRITING)
            platforms.unlock(self._log)
            self._writing = False

    def set_waiting(self, waiting: bool) -> None:
        if _HAS_OFD and self._log is not None:
            _set(self._log, fcntl.F_RDLCK if waiting else fcntl.F_UNLCK, _WAITING)

    def others_wait(self) -> bool:
        return _HAS_OFD and self._log is not None and _is_locked(self._log, _WAITING)

    def before_close(self) -> None:
        """Leaves it to SQLite's locks again: the last connection must lock the file to move the log into it."""
        if self._pid == os.getpid():  # A child's inherited descriptors hold its parent's locks.
            for descriptor, span in self._in_use:
                with suppress(BlockingIOError):
                    _set_posix_read_lock(descriptor, span)
                _set(descriptor, fcntl.F_UNLCK, span)

    def after_close(self) -> None:
        self.end_write()
        log, in_use = self._log, self._in_use
        self._log, self._index, self._in_use = None, None, []
        if log is None or self._pid != os.getpid():
            return
        _close(log)
        spares = _spares.get()
        spares.extend(descriptor for descriptor, _ in in_use)
        for descriptor in list(spares):
            with suppress(ValueError):  # Another thread has taken it.
                spares.remove(descriptor)
                if _is_locked(descriptor, _WHOLE_FILE):
                    spares.append(descriptor)
                else:
                    _close(descriptor)


def _take_spare(path: str) -> int | None:
    spares, wanted = _spares.get(), os.stat(path)
    for descriptor in list(spares):
        with suppress(ValueError):  # Another thread has taken it.
            spares.remove(descriptor)
            if os.path.samestat(os.fstat(descriptor), wanted):
                return descriptor
            spares.append(descriptor)
    return None


def _open(path: str) -> int:
    with _opening:
        descriptor = os.open(path, os.O_RDONLY)
        _descriptors.add(descriptor)
    return descriptor


def _close(descriptor: int) -> None:
    _descriptors.discard(descriptor)
    os.close(descriptor)


def _set(descriptor: int, kind: int, span: _Range) -> None:
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, *span, 0))


def _set_posix_read_lock(descriptor: int, span: _Range) -> None:
    """Restores, or downgrades, a lock that SQLite believes it holds, and will release."""
    fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, span[1], span[0])


def _is_locked(descriptor: int, span: _Range) -> bool:
    found = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, *span, 0))
    return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)


def _drop_in_child() -> None:
    """A descriptor left open in a child would keep its locks after the parent is killed."""
    _opening.release()
    with open(os.devnull, "rb") as nothing:
        while _descriptors:
            os.dup2(nothing.fileno(), _descriptors.pop(), inheritable=False)


platforms.at_fork(before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_drop_in_child)
