"""PyMySQL 1.2 spends 35 ms on a new TLS context for each connection, and every running hook opens one."""

import os
from typing import Any

from pymysql.connections import Connection as _Connection

_default_contexts: dict[int, Any] = {}


class Connection(_Connection):  # type: ignore[misc]
    def _create_ssl_ctx(self, options: Any) -> Any:
        """Certificates that the user named are read each time, since they may have been renewed."""
        if options:
            return super()._create_ssl_ctx(options)
        pid = os.getpid()  # gevent patches ssl after a fork.
        return _default_contexts.get(pid) or _default_contexts.setdefault(pid, super()._create_ssl_ctx(options))
