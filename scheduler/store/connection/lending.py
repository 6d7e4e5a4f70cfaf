"""Makes a driver's connection, which a framework owns, into one that ``StoreBase.borrow`` takes."""

from functools import cache
from typing import Any

import sqlalchemy as sa


class _Lent:
    """Only its owner may end the transaction or the connection."""

    __slots__ = ("_raw",)

    def __init__(self, raw: Any) -> None:
        self._raw = raw

    def __getattr__(self, name: str) -> Any:
        return getattr(self._raw, name)

    def _leave_to_owner(self) -> None:
        pass

    commit = rollback = close = _leave_to_owner


def lend(drivername: str, raw: Any, server: str) -> sa.Connection:
    """``server`` is any name that tells this database apart from the caller's others."""
    engine, lent = _engine(drivername, server), _Lent(raw)
    connection = sa.Connection(engine, sa.NullPool(lambda: lent).connect())
    if engine.dialect.default_schema_name is None:
        engine.dialect.initialize(connection)  # It only reads: the server's version, and the like.
    return connection


@cache
def _engine(drivername: str, server: str) -> sa.Engine:
    """Not from create_engine, which would change each connection's settings."""
    url = sa.URL.create(drivername)
    kind: Any = url.get_dialect()
    options = {"use_native_hstore": False} if url.get_backend_name() == "postgresql" else {}
    never_used: Any = None
    return sa.Engine(
        sa.NullPool(lambda: never_used), kind(dbapi=kind.import_dbapi(), **options), url, hide_parameters=True
    )
