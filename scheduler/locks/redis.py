"""A key in Redis, set if absent. Scripts make sure that only its owner renews or deletes it."""

import math
import re
import secrets
from typing import Any
from urllib.parse import parse_qs, unquote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from scheduler.errors import ConfigurationError, LockUnavailable
from scheduler.locks.base import TIMEOUT_SECONDS
from scheduler.locks.expiring import ExpiringLock, check_ca_file, split_url
from scheduler.system.forks import PerProcess

_PREFIX = "hookcron:"
_IF_OWNER = "if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call({}) else return 0 end"
_EXTEND = _IF_OWNER.format("'PEXPIRE', KEYS[1], ARGV[2]")
_FREE = _IF_OWNER.format("'DEL', KEYS[1]")


class RedisLock(ExpiringLock):
    def __init__(self, text: str, namespace: str, ca_file: str | None) -> None:
        self._url = url = split_url(text, "redis://:password@host:6379/0")
        super().__init__(url, namespace, [unquote(url.password or ""), *parse_qs(url.query).get("password", ())])
        if not re.fullmatch(r"/?[0-9]*/?", url.path):  # The client would silently use database 0.
            raise ConfigurationError("a Redis URL ends with the number of a database, as in redis://host:6379/0")
        self._ca_file = ca_file
        self._clients = PerProcess(self._make_client)

    def take(self, key: str, ttl: float) -> str | None:
        owner = secrets.token_hex(16)
        answer = self._clients.get().set(_PREFIX + key, owner, nx=True, px=math.ceil(ttl * 1000))
        if answer is not True and answer is not None:
            raise LockUnavailable("it gave an unexpected answer to SET")
        return owner if answer else None

    def extend(self, key: str, owner: str, ttl: float) -> bool:
        return self._run(_EXTEND, key, owner, math.ceil(ttl * 1000))

    def free(self, key: str, owner: str) -> None:
        self._run(_FREE, key, owner)

    def _run(self, script: str, key: str, *arguments: str | int) -> bool:
        answer = self._clients.get().eval(script, 1, _PREFIX + key, *arguments)
        if answer not in (0, 1):
            raise LockUnavailable("it gave an unexpected answer to EVAL")
        return bool(answer)

    def _make_client(self) -> Any:
        tls: dict[str, Any] = {}
        if self._url.scheme == "rediss":
            check_ca_file(self._ca_file)
            tls = {"ssl_cert_reqs": "required", "ssl_check_hostname": True, "ssl_ca_certs": self._ca_file}
        # No retries: a SET that is repeated after a lost answer finds its own key, and reports the lock as held.
        return redis.Redis.from_url(
            self._url.geturl(),
            socket_timeout=TIMEOUT_SECONDS,
            socket_connect_timeout=TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 0),
            protocol=2,
            **tls,
        )
