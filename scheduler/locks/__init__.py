"""Locks that are released when the process that holds them dies. One file for each kind."""

import os
from typing import Any

import sqlalchemy as sa

from scheduler.domain import limits
from scheduler.domain.names import ends_like_a_slot
from scheduler.domain.settings import Settings
from scheduler.errors import ConfigurationError
from scheduler.locks.base import TIMEOUT_SECONDS, HeldLock, LeaseOnly, Lock
from scheduler.locks.file import FileLock
from scheduler.locks.server import PlainServerLock, ServerLock
from scheduler.store.connection.database import Database

__all__ = ["HeldLock", "Lock"]

NO_LOCK = 'lock="lease"'

# The extra that each service's scheme needs.
_EXTRAS = {"redis": "redis", "rediss": "redis", "memcached": "memcached", "http": "web", "https": "web"}
_CHOICES = 'lock= takes "lease", a redis://, memcached://, http(s):// or database URL, or a Lock object'


def slot_lock_name(name: str, slot: int) -> str:
    """Slot 0 has the bare name, unless that could be the lock name of another name's slot."""
    return f"{name}#{slot}" if slot or ends_like_a_slot(name) else name


def choose_lock(given: Any, store: Database, settings: Settings) -> Lock:
    """The lock that ``lock=`` asks for. It does no I/O."""
    lock = _choose(given, store, settings)
    if settings.plain_lock_names and not isinstance(lock, PlainServerLock):
        raise ConfigurationError(
            'lock_names="plain" needs GET_LOCK: keep the store on MySQL or MariaDB, or set lock= to the URL of one'
        )
    if settings.plain_lock_names and settings.lock_namespace:
        raise ConfigurationError('lock_names="plain" adds nothing to a name: leave lock_namespace out')
    return lock


def kind_of(lock: Lock, settings: Settings) -> str:
    """What two processes must have in common to exclude each other. Not the address, which has many spellings."""
    if isinstance(lock, LeaseOnly):
        return NO_LOCK
    if settings.plain_lock_names:
        return 'lock_names="plain"'
    if isinstance(lock, ServerLock | FileLock) and lock.of_store:
        return "the store's own lock"
    namespace = settings.lock_namespace and f" in the namespace {settings.lock_namespace!r}"
    return f"a {type(lock).__name__}{namespace}".encode("ascii", "backslashreplace").decode()[: limits.NAME_LENGTH]


def _choose(given: Any, store: Database, settings: Settings) -> Lock:
    if given is None:
        return _database_lock(store, settings, settings.table_prefix, settings.lease, of_store=True)
    if isinstance(given, Lock):
        return given
    if isinstance(given, str):
        if given.strip().lower() == "lease":
            return LeaseOnly()
        scheme = given.strip().partition("://")[0].lower()
        if "://" in given and scheme in _EXTRAS:
            return _service_lock(scheme, given.strip(), settings)
        if "://" not in given or not scheme.startswith(("sqlite", "mysql", "mariadb", "postgres")):
            raise ConfigurationError(_CHOICES)
    elif not (isinstance(given, sa.URL) or hasattr(given, "dialect")):
        raise ConfigurationError(f"{_CHOICES} (an instance of a subclass of scheduler.locks.Lock)")
    return _database_lock(
        Database(given, settings.wait_timeout), settings, f"namespace {settings.lock_namespace}", TIMEOUT_SECONDS
    )


def _database_lock(
    database: Database, settings: Settings, scope: str, timeout: float, *, of_store: bool = False
) -> Lock:
    if settings.plain_lock_names and "mysql" in database.dialect.names:
        return PlainServerLock(database, scope, of_store, timeout)
    return (
        ServerLock(database, scope, of_store, timeout)
        if database.dialect.is_server
        else FileLock(database.label, scope, of_store)
    )


def _service_lock(scheme: str, url: str, settings: Settings) -> Lock:
    # Imported late: each brings a client that is optional, and slow to load.
    namespace, ca_file = settings.lock_namespace, settings.lock_ca_file
    ca_file = os.path.abspath(os.path.expanduser(ca_file)) if ca_file else None
    try:
        if scheme == "memcached":
            from scheduler.locks.memcached import MemcachedLock

            return MemcachedLock(url, namespace)
        if scheme in ("redis", "rediss"):
            from scheduler.locks.redis import RedisLock

            return RedisLock(url, namespace, ca_file)
        from scheduler.locks.http import HttpLock

        return HttpLock(url, namespace, ca_file)
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            f"the {scheme}:// lock needs {error.name}: install hookcron[{_EXTRAS[scheme]}]"
        ) from None
