"""Which text a database can hold. Only PostgreSQL lets a store have another encoding than UTF-8."""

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
