"""A file lock beside a SQLite database. The kernel frees it when its process ends."""

import os
from typing import TYPE_CHECKING

from scheduler.errors import LockUnavailable
from scheduler.locks.base import HeldLock, Lock
from scheduler.store.dialects.base import lock_key
from scheduler.system.platforms import create_like

if TYPE_CHECKING:
    import filelock


class FileLock(Lock):
    def __init__(self, database_path: str, scope: str, of_store: bool = False) -> None:
        self.of_store = of_store
        self.folder = f"{database_path}.locks"
        self._database_path = database_path
        self._scope = scope

    def unusable_files(self) -> list[str]:
        """Those that this account may not lock, as when another has made them."""
        paths = (
            (os.path.join(self.folder, name) for name in os.listdir(self.folder)) if os.path.isdir(self.folder) else ()
        )
        return [path for path in paths if os.path.isfile(path) and not os.access(path, os.R_OK | os.W_OK)]

    def acquire(self, name: str, ttl: float) -> HeldLock | None:
        import filelock

        path = os.path.join(self.folder, lock_key(self._scope, name).hex()[:32])
        create_like(self.folder, self._database_path, folder=True)
        create_like(path, self._database_path)
        # The file is kept, since deleting it would admit a second holder.
        lock = filelock.FileLock(path, thread_local=False, preserve_lock_file=True, fallback_to_soft=False)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            return None
        except OSError as error:
            raise LockUnavailable(f"cannot lock a file in {self.folder}: {error}") from error
        return _HeldFile(lock)


class _HeldFile(HeldLock):
    def __init__(self, lock: "filelock.BaseFileLock") -> None:
        self._lock = lock

    def renew(self) -> bool:
        return True

    def release(self) -> None:
        self._lock.release()
