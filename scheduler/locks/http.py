"""A lock at the endpoint that ``hookcron serve`` or ``create_app`` offers."""

import json
import os
import ssl
from contextlib import suppress
from typing import Any

import urllib3

from scheduler.domain.settings import check_token
from scheduler.errors import ConfigurationError, LockUnavailable
from scheduler.locks.base import TIMEOUT_SECONDS
from scheduler.locks.expiring import ExpiringLock, check_ca_file, split_url
from scheduler.system.forks import PerProcess

_EXAMPLE = "https://host/path/to/the/app"
_ANSWER_BYTES = 16 * 1024
_ADVICE = {
    401: "HOOKCRON_TOKEN is not the server's token",
    404: "the URL must be where the hookcron app is mounted, without /lock",
    503: "the server or its store is down",
}


class HttpLock(ExpiringLock):
    def __init__(self, text: str, namespace: str, ca_file: str | None) -> None:
        url = split_url(text, _EXAMPLE)
        if "@" in url.netloc or url.query:
            raise ConfigurationError("an HTTP lock's URL takes no user, password or query: set HOOKCRON_TOKEN")
        token = os.environ.get("HOOKCRON_TOKEN", "").strip()
        if not token:
            raise ConfigurationError("an HTTP lock needs the endpoint's token: set HOOKCRON_TOKEN")
        if not token.isprintable():
            raise ConfigurationError("HOOKCRON_TOKEN holds a line break or another character that cannot be sent")
        super().__init__(url, namespace, [check_token(token)])
        # A header's bytes are written as Latin-1. No connection is kept: idle ones would fill the server's slots.
        self._headers = {"Authorization": f"Bearer {token.encode().decode('latin-1')}", "Connection": "close"}
        self._ca_file = ca_file
        self._contexts = PerProcess(self._make_context) if url.scheme == "https" else None

    def take(self, key: str, ttl: float) -> str | None:
        status, answer = self._post("acquire", (200, 409), lock_key=key, timeout=str(ttl))
        if status == 409:
            return None
        owner = answer.get("owner")
        if not owner or not isinstance(owner, str):
            raise LockUnavailable("its answer to /lock/acquire names no owner")
        return owner

    def extend(self, key: str, owner: str, ttl: float) -> bool:
        status, answer = self._post("renew", (200, 404, 409), lock_key=key, owner=owner, timeout=str(ttl))
        if status == 200 and answer.get("owner") != owner:
            raise LockUnavailable("its answer to /lock/renew does not name the owner")
        return status == 200

    def free(self, key: str, owner: str) -> None:
        self._post("release", (200, 404, 409), lock_key=key, owner=owner)

    def _post(self, verb: str, expected: tuple[int, ...], **fields: str) -> tuple[int, dict[str, Any]]:
        context = None if self._contexts is None else self._contexts.get()
        # No retries, which could ask for a lock twice; no redirects, which could take the token elsewhere.
        with urllib3.PoolManager(timeout=TIMEOUT_SECONDS, retries=False, ssl_context=context) as client:
            response = client.request(
                "POST",
                f"{self.label.rstrip('/')}/lock/{verb}",
                fields=fields,
                headers=self._headers,
                encode_multipart=False,
                redirect=False,
                preload_content=False,
            )
            with response:
                status = response.status
                if status not in expected:
                    advice = "redirects are not followed" if 300 <= status < 400 else _ADVICE.get(status)
                    raise LockUnavailable(f"it answered /lock/{verb} with {status}" + (f": {advice}" if advice else ""))
                body = response.read(_ANSWER_BYTES)
        with suppress(ValueError):
            if isinstance(answer := json.loads(body), dict):
                return status, answer
        raise LockUnavailable(f"it answered /lock/{verb} with {status}, but not with a JSON object")

    def _make_context(self) -> ssl.SSLContext:
        check_ca_file(self._ca_file)
        try:
            return ssl.create_default_context(cafile=self._ca_file)
        except OSError as error:
            raise ConfigurationError(f"lock_ca_file {self._ca_file} cannot be read as PEM: {error}") from None
