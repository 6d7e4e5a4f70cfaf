"""Everything in which the databases differ."""

import sqlalchemy as sa

from scheduler.store.dialects.base import Dialect

__all__ = ["Dialect", "dialect_for"]


def dialect_for(url: sa.URL, wait_timeout: float) -> Dialect:
    # Imported late: each brings its SQLAlchemy dialect, which a tick on another store should not pay for.
    match url.get_backend_name():
        case "sqlite":
            from scheduler.store.dialects.sqlite import SQLite

            return SQLite(wait_timeout)
        case "postgresql":
            from scheduler.store.dialects.postgresql import PostgreSQL

            return PostgreSQL(wait_timeout)
        case _:
            from scheduler.store.dialects.mysql import MySQL

            return MySQL(wait_timeout)
