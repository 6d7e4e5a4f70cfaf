"""An item in Memcached, added if absent. Compare-and-swap makes sure that only its owner renews or ends it."""

import math
import secrets
from contextlib import closing
from typing import Any

from pymemcache.client.base import Client

from scheduler.errors import ConfigurationError, LockUnavailable
from scheduler.locks.base import TIMEOUT_SECONDS
from scheduler.locks.expiring import ExpiringLock, hashed, split_url

_EXAMPLE = "memcached://host:11211"
# The server counts whole seconds on a clock that it sets about once a second, so it can be two behind.
_CLOCK_LAG_SECONDS = 2
# It reads a longer expiry as a date.
_LONGEST_SECONDS = 30 * 24 * 3600
_AT_ONCE = -1
_SWAP_TRIES = 3


class MemcachedLock(ExpiringLock):
    def __init__(self, text: str, namespace: str) -> None:
        url = split_url(text, _EXAMPLE)
        if "@" in url.netloc or "," in url.netloc or url.path.strip("/") or url.query:
            raise ConfigurationError(f"a Memcached URL names one server and nothing else, as in {_EXAMPLE}")
        super().__init__(url, namespace)
        self._address = (url.hostname, url.port or 11211)

    def take(self, key: str, ttl: float) -> str | None:
        owner = secrets.token_hex(16)
        with self._connect() as client:
            return owner if client.add(_item(key), owner, _expiry(ttl)) else None

    def extend(self, key: str, owner: str, ttl: float) -> bool:
        return self._swap(key, owner, _expiry(ttl))

    def free(self, key: str, owner: str) -> None:
        # A delete cannot compare, and so could end the next owner's lock.
        self._swap(key, owner, _AT_ONCE)

    def _swap(self, key: str, owner: str, expiry: int) -> bool:
        with self._connect() as client:
            for _ in range(_SWAP_TRIES):  # A renewal of our own that was held up may come between the two steps.
                value, version = client.gets(_item(key))
                if value != owner.encode():
                    return False
                if client.cas(_item(key), owner, version, expiry):
                    return True
        raise LockUnavailable("it refuses compare-and-swap: start memcached without -C")

    def _connect(self) -> "closing[Any]":
        """Anew for each call: the client has no way to notice that a kept connection has died."""
        timeouts = {"connect_timeout": TIMEOUT_SECONDS, "timeout": TIMEOUT_SECONDS}
        return closing(Client(self._address, no_delay=True, default_noreply=False, **timeouts))


def _item(key: str) -> str:
    """Memcached's keys hold no spaces or control characters."""
    return "hookcron:" + hashed(key)


def _expiry(ttl: float) -> int:
    seconds = math.ceil(ttl) + _CLOCK_LAG_SECONDS
    if seconds > _LONGEST_SECONDS:
        raise ConfigurationError("with a Memcached lock, lease and grace together must be under 30 days")
    return seconds
