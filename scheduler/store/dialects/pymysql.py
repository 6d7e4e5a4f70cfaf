"""PyMySQL with MySQL's own TLS modes, and without the 35 ms that it spends on a TLS context for each connection.

PyMySQL has no public way to do either, or to tell its socket. All uses of its private names are in
this file, and tests/test_private_names.py checks them.
"""

import os
from typing import Any

from pymysql.connections import Connection as _Connection
from pymysql.constants import CLIENT

from scheduler.errors import ConfigurationError
from scheduler.store.connection.url_options import NO, NO_TLS

# PyMySQL requires TLS when given any options for it, and by default verifies if they name a CA.
_TLS_MODES = {
    "REQUIRED": {"required": True},
    "VERIFY_CA": {"check_hostname": False, "verify_mode": True},
    "VERIFY_IDENTITY": {"check_hostname": True, "verify_mode": True, "identity": True},
}
_contexts: dict[Any, Any] = {}


def socket_descriptor(raw: Any) -> int:
    """Of any open PyMySQL connection, also one from a user's Engine."""
    return int(raw._sock.fileno())


class Connection(_Connection):  # type: ignore[misc]
    def __init__(self, *, ssl_mode: str | None = None, **options: Any) -> None:
        files = options.get("ssl", {})
        if options.get("ssl_verify_identity", "").lower() in NO:  # PyMySQL would take the text for true.
            options = {"ssl_verify_cert": True} | options | {"ssl_verify_identity": False}
        if ssl_mode == "DISABLED":
            options["ssl_disabled"] = True
        elif ssl_mode in _TLS_MODES:
            options["ssl"] = files | _TLS_MODES[ssl_mode]
            if str(options.pop("ssl_verify_cert", False)).lower() not in NO:
                options["ssl"]["verify_mode"] = True
            if options.pop("ssl_verify_identity", None):
                options["ssl"] |= _TLS_MODES["VERIFY_IDENTITY"]
        elif options.get("ssl_verify_cert") or options.get("ssl_verify_identity"):
            # Given these, PyMySQL ignores the dictionary into which SQLAlchemy has moved the files.
            options |= {f"ssl_{name}": files[name] for name in ("ca", "cert", "key") if name in files}
        super().__init__(**options)

    def _get_server_information(self) -> None:
        super()._get_server_information()
        # PyMySQL 1.1 would log in unencrypted.
        if getattr(self, "_ssl_required", self.ssl) and not self.server_capabilities & CLIENT.SSL:
            raise ConfigurationError(NO_TLS)

    def _create_ssl_ctx(self, options: Any) -> Any:
        """Certificates that the user named are read each time, since they may have been renewed."""
        if options.keys() & {"ca", "capath", "cert"}:
            return self._new_context(options)
        key = os.getpid(), *options.items()  # gevent patches ssl after a fork.
        return _contexts.get(key) or _contexts.setdefault(key, self._new_context(options))

    def _new_context(self, options: Any) -> Any:
        try:
            context = super()._create_ssl_ctx(options)
        except OSError as error:
            files = ", ".join(f"ssl_{name}={options[name]}" for name in ("ca", "cert", "key") if options.get(name))
            raise ConfigurationError(f"a file in the database URL cannot be read as PEM ({files}): {error}") from None
        if options.get("identity"):
            context.check_hostname = True  # PyMySQL checks no name when the CA is one of the system's.
        return context
