"""Proof that a holder on this host is dead: a file that it had locked can be locked.

A process keeps one file locked for as long as it holds any slot. Each of its tokens begins with that file's name and
fingerprint, so the store needs no column for them. Whatever goes wrong here means "no proof", and never "dead".
"""

import hashlib
import itertools
import logging
import os
import re
import secrets
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from scheduler.system.logs import QuietLog
from scheduler.system.platforms import kernel_id, user_id

_NAME = re.compile("[0-9a-f]{16}")
# A killed process leaves its file, which is removed when it has been untouched for this long.
_KEEP_SECONDS = 3600


class LivenessFile:
    """A forked child inherits the lock, so its parent counts as dead only when both are."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._tokens: set[str] = set()
        self._numbers = itertools.count()
        self._file: tuple[Path, int] | None = None
        self._prefix = ""
        self._prune_at = 0.0
        self._quiet = QuietLog()

    def new_token(self) -> str:
        """The file stays locked until ``forget`` has been given every token."""
        with self._mutex:
            try:
                if self._file is None:
                    self._create()
            except OSError as error:
                self._quiet.log("create", logging.INFO, "a crash of this process would be noticed late: %s", error)
                return secrets.token_hex(16)
            self._tokens.add(token := f"{self._prefix}{next(self._numbers) % 16**8:08x}")
            return token

    def forget(self, token: str) -> None:
        with self._mutex:
            self._tokens.discard(token)
            if self._file is not None and not self._tokens:
                (path, descriptor), self._file = self._file, None
                _remove(path, descriptor)

    def descriptors(self) -> list[int]:
        """Another process that keeps these open puts off the proof until it has ended too."""
        return [] if (file := self._file) is None else [file[1]]

    def touch(self) -> None:
        if (file := self._file) is not None:
            with suppress(OSError):
                os.utime(file[0])

    def _create(self) -> None:
        import filelock

        folder = _folder()
        folder.mkdir(mode=0o700, exist_ok=True)
        _check_owner(folder)
        if time.monotonic() >= self._prune_at:
            self._prune_at = time.monotonic() + _KEEP_SECONDS
            _prune(folder)
        path = folder / secrets.token_hex(8)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            if not filelock.lock_descriptor(descriptor, blocking=False):
                raise BlockingIOError(f"another process has locked {path}")
            self._prefix, self._file = path.name + _fingerprint(descriptor), (path, descriptor)
        except OSError:
            _remove(path, descriptor)
            raise


def is_proved_dead(token: str) -> bool:
    """Whether the process that made this token has ended, with all that shared its file."""
    name, fingerprint = token[:16], token[16:24]
    with suppress(OSError):
        _check_owner(folder := _folder())
        return _NAME.fullmatch(name) is not None and _fingerprint_if_unlocked(folder / name) == fingerprint
    return False


def _fingerprint_if_unlocked(path: Path) -> str | None:
    descriptor = os.open(path, os.O_RDWR)
    try:
        import filelock

        if not filelock.lock_descriptor(descriptor, blocking=False):
            return None
        filelock.unlock_descriptor(descriptor)  # Closing would leave it to a child that was forked meanwhile.
        return _fingerprint(descriptor)
    finally:
        os.close(descriptor)


def _fingerprint(descriptor: int) -> str:
    """A copy of the file is not locked, and nor need the file be on another host that mounts or has cloned the disk.

    No other file can get this inode while the holder has it open.
    """
    status = os.fstat(descriptor)
    return hashlib.sha256(repr((kernel_id(), status.st_dev, status.st_ino)).encode()).hexdigest()[:8]


def _folder() -> Path:
    # On Windows each user has a temporary folder of their own.
    return Path(tempfile.gettempdir(), "hookcron-holders" + ("" if user_id() is None else f"-{user_id()}"))


def _check_owner(folder: Path) -> None:
    if user_id() not in (None, folder.lstat().st_uid):
        raise PermissionError(f"{folder} belongs to another user")


def _prune(folder: Path) -> None:
    for path in folder.iterdir():
        with suppress(OSError):
            old = _NAME.fullmatch(path.name) and path.stat().st_mtime < time.time() - _KEEP_SECONDS
            if old and _fingerprint_if_unlocked(path):
                path.unlink()


def _remove(path: Path, descriptor: int) -> None:
    with suppress(OSError):
        os.close(descriptor)  # First, since Windows removes no open file.
        path.unlink()
