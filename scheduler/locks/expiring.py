"""What the locks that live in a service share: a key, an owner and an expiry."""

import hashlib
import os
from abc import abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar
from urllib.parse import SplitResult, quote, urlsplit

from scheduler.domain import limits
from scheduler.errors import ConfigurationError, LockUnavailable
from scheduler.locks.base import HeldLock, Lock, answer_in_time

T = TypeVar("T")

_DETAIL_LENGTH = 300


class ExpiringLock(Lock):
    """A kind supplies three calls, each of which asks once and raises whatever its client raises."""

    def __init__(self, url: SplitResult, namespace: str, secrets: Iterable[str] = ()) -> None:
        # Without the password, and without the query, which may hold one.
        self.label = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
        self._prefix = namespace and quote(namespace, safe="") + ":"
        self._secrets = [secret for secret in secrets if secret]

    @abstractmethod
    def take(self, key: str, ttl: float) -> str | None:
        """The new owner, or None if the lock is held."""

    @abstractmethod
    def extend(self, key: str, owner: str, ttl: float) -> bool: ...

    @abstractmethod
    def free(self, key: str, owner: str) -> None: ...

    def acquire(self, name: str, ttl: float) -> HeldLock | None:
        key = self._prefix + name
        if len(key) > limits.NAME_LENGTH:
            key = hashed(key)

        def give_back(owner: str | None) -> None:
            if owner is not None:
                self.free(key, owner)

        owner = self.ask(lambda: self.take(key, ttl), if_late=give_back)
        return None if owner is None else _Held(self, key, owner, ttl)

    def ask(self, call: Callable[[], T], if_late: Callable[[T], None] | None = None) -> T:
        answer = answer_in_time(self.label, call, if_late)
        try:
            return answer.result()
        except ConfigurationError:
            raise
        except Exception as error:  # Clients raise all sorts at an answer in another protocol.
            failure = self._explain(error)
        raise failure  # Outside the handler, so that it does not carry the unedited error along.

    def _explain(self, error: Exception) -> LockUnavailable:
        detail = str(error) if isinstance(error, LockUnavailable) else f"{type(error).__name__}: {error}"
        for secret in self._secrets:  # A server may repeat what it was sent.
            detail = detail.replace(secret, "***")
        return LockUnavailable(f"the lock service at {self.label} failed: {' '.join(detail.split())[:_DETAIL_LENGTH]}")


class _Held(HeldLock):
    def __init__(self, lock: ExpiringLock, key: str, owner: str, ttl: float) -> None:
        self._lock = lock
        self._key = key
        self._owner = owner
        self._ttl = ttl

    def renew(self) -> bool:
        return self._lock.ask(lambda: self._lock.extend(self._key, self._owner, self._ttl))

    def release(self) -> None:
        self._lock.ask(lambda: self._lock.free(self._key, self._owner))


def hashed(key: str) -> str:
    return "sha256:" + hashlib.sha256(key.encode()).hexdigest()


def split_url(text: str, example: str) -> SplitResult:
    with suppress(ValueError):
        url = urlsplit(text)
        if url.hostname and url.port != 0 and not url.fragment and "@" not in url.path + url.query:
            return url
    # The text may hold a password, so it is not repeated.
    raise ConfigurationError(
        f"the lock's URL cannot be read: write it like {example}, and percent-encode any / ? # or @ in a password"
    )


def check_ca_file(path: str | None) -> None:
    if path is not None and not os.path.isfile(path):
        raise ConfigurationError(f"lock_ca_file names {path}, which is not a file")
