"""Creates the schema at first use, and brings an older one up to date."""

import secrets
import time
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from scheduler.errors import ConfigurationError
from scheduler.logs import logger
from scheduler.store.connection.database import Database
from scheduler.store.connection.session import OwnSession, Session
from scheduler.store.schema import Tables

# SharedValues a store that was made where its Engine's schema_translate_map, if any, asked for it.
_PLACED = {"kind": "store", "name": "placed", "value": 1}


def _create_tables(connection: sa.Connection, tables: Tables) -> None:
    tables.metadata.create_all(connection)
    # MySQL commits each statement, so a crash may have left a table without its indexes.
    for table in tables.metadata.sorted_tables:
        for index in table.indexes:
            index.create(connection, checkfirst=True)


# Step N leads to version N. Each only adds, and is safe to repeat.
_STEPS: tuple[Callable[[sa.Connection, Tables], None], ...] = (_create_tables,)
VERSION = len(_STEPS)


def settle_schema(database: Database, tables: Tables) -> None:
    """Release 1 ignores schema_translate_map, so its store in the default schema may hold this Engine's events."""
    if database.schema is None:
        return
    with database.session() as session:
        if read_schema(session, tables) is not None or not sa.inspect(session.connection).has_table(tables.schema.name):
            return
        session.connection.execution_options(schema_translate_map=None)
        if session.execute(sa.select(tables.marks).filter_by(**_PLACED)).first() is None:
            message = "the store at %s stays in the default schema, though schema_translate_map names %r"
            logger.warning(message, database.label, database.schema)
            database.schema = None


def ensure_schema(session: OwnSession, tables: Tables) -> str:
    """Returns the store's id. A current schema costs one read, and needs no right to create anything."""
    try:
        row = session.execute(sa.select(tables.schema)).first()
    except sa.exc.DBAPIError as error:
        if error.connection_invalidated:
            raise
        row = None
    if row is not None and _version(row, session.database.label) == VERSION:
        return str(row.store_id)
    with session.database.dialect.migrating(session, tables.schema.name):
        return migrate(session, tables, session.database.label)


def migrate(session: Session, tables: Tables, label: str) -> str:
    """The caller keeps other migrations out."""
    row = read_schema(session, tables)
    version = 0 if row is None else _version(row, label)
    for step in _STEPS[version:]:
        step(session.connection, tables)
    if row is None:
        session.execute(session.database.dialect.upsert(tables.marks, ("kind", "name")), _PLACED)
        store_id = secrets.token_hex(16)
        created_at = time.time_ns() // 1000
        session.execute(tables.schema.insert().values(store_id=store_id, version=VERSION, created_at=created_at))
        return store_id
    if version < VERSION:
        session.execute(tables.schema.update().values(version=VERSION))
    return str(row.store_id)


def read_schema(session: Session, tables: Tables) -> Any:
    """Fails no statement, which in PostgreSQL would end the transaction."""
    if not sa.inspect(session.connection).has_table(tables.schema.name, session.database.schema):
        return None
    return session.execute(sa.select(tables.schema)).first()


def _version(row: Any, label: str) -> int:
    if row.version > VERSION:
        raise ConfigurationError(
            f"the store at {label} has schema version {row.version}, newer than version {VERSION} "
            "of this hookcron: upgrade hookcron"
        )
    return int(row.version)
