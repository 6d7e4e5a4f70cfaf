"""Which text a database can hold, and the column types that see to it.

Only PostgreSQL lets a store have another encoding than UTF-8.
"""

from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from scheduler.domain import limits
from scheduler.errors import InvalidInput

# PostgreSQL's names that Python spells otherwise. SQL_ASCII and MULE_INTERNAL take what the client sends.
_CODECS = {"KOI8R": "koi8-r", "KOI8U": "koi8-u", "UHC": "cp949", "SQL_ASCII": "utf-8", "MULE_INTERNAL": "utf-8"}


class _Refused(InvalidInput, sa.exc.DontWrapMixin):
    """Passes through SQLAlchemy as it is."""


class Encoding:
    """UTF-8, until a connection has told otherwise."""

    def __init__(self) -> None:
        self.learn("UTF8", "UTF8")

    def learn(self, server: str, client: str) -> None:
        self._server = server
        self._name = server if client == "UTF8" else client
        self._names = self._texts = _CODECS.get(self._name) or self._name.replace("WIN", "cp")
        if server != client and server.startswith("EUC_"):
            # The server converts by tables that differ from Python's, so only it can judge a name.
            self._names, self._texts = "utf-8", "ascii"

    def storable(self, text: str) -> str:
        """With a backslash escape for each character that the database cannot hold."""
        return text.replace("\0", "\\x00").encode(self._texts, "backslashreplace").decode(self._texts)

    def check_name(self, name: str) -> str:
        """A name cannot be escaped: it would then be the same as another."""
        try:
            size = len(name.encode(self._names))
        except UnicodeEncodeError as error:
            raise _Refused(
                f"the name {name!r} holds {name[error.start]!r}, which the database's encoding {self._name} "
                "cannot store: choose another name, or keep the store in a UTF8 database"
            ) from None
        if self._server == "SQL_ASCII" and size > limits.NAME_LENGTH:
            raise _Refused(f"the name {name!r} has {size} bytes; in SQL_ASCII the limit is {limits.NAME_LENGTH}")
        return name


class Utf8Bytes(sa.TypeDecorator[str]):
    """No MySQL collation compares exactly: even utf8mb4_bin ignores trailing spaces."""

    impl = sa.VARBINARY(4 * limits.NAME_LENGTH)
    cache_ok = True

    def bind_processor(self, dialect: sa.Dialect) -> Any:
        if dialect.driver == "aiomysql":
            return None  # It cannot send bytes beside PyMySQL 1.2, and its connections carry text as UTF-8.
        return lambda value: None if value is None else value.encode()

    def process_result_value(self, value: Any, dialect: sa.Dialect) -> str | None:
        return None if value is None else bytes(value).decode(errors="replace")


class Encodable(sa.TypeDecorator[str]):
    """PostgreSQL text that passes through ``fit`` before any statement carries it."""

    impl = sa.String
    cache_ok = True

    def __init__(self, kind: sa.String, fit: Callable[[str], str]) -> None:
        super().__init__()
        self.impl = self.kind = kind  # type: ignore[assignment]
        self.fit = fit

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return None if value is None else self.fit(value)
