"""The lock: the witness that is tied to its holder's life. One file for each kind."""

from typing import Any

from scheduler.errors import ConfigurationError
from scheduler.locks.base import HeldLock, Lock
from scheduler.locks.file import FileLock
from scheduler.locks.lease import LeaseOnly
from scheduler.locks.server import ServerLock
from scheduler.settings import Settings
from scheduler.store.database import Database

__all__ = ["HeldLock", "Lock"]


def choose_lock(given: Any, store: Database, settings: Settings) -> Lock:
    """The lock that ``lock=`` asks for. It does no I/O."""
    if given is None:
        return _database_lock(store, settings.table_prefix)
    if isinstance(given, Lock):
        return given
    if isinstance(given, str):
        if given.strip().lower() == "lease":
            return LeaseOnly()
        if "://" not in given:
            raise ConfigurationError(
                'lock= takes "lease", a redis://, memcached://, http(s):// or database URL, or a Lock object'
            )
    return _database_lock(Database(given, settings.wait_timeout), f"namespace {settings.lock_namespace}")


def _database_lock(database: Database, scope: str) -> Lock:
    return ServerLock(database, scope) if database.dialect.is_server else FileLock(database.label, scope)
