"""What a store records about its own schema."""

from typing import Any

import sqlalchemy as sa

from scheduler.errors import ConfigurationError
from scheduler.store.connection.database import Database
from scheduler.store.connection.session import Session
from scheduler.store.schema import STEPS, Tables
from scheduler.system.logs import logger

# The column ``version`` names the oldest release that may use the store: release 1 refuses anything above 1.
VERSION = 1
# The mark that counts the steps applied. Release 1 applied the first, and wrote no such mark.
STEPS_MARK = {"kind": "store", "name": "steps"}
# Marks a store that was made where its Engine's schema_translate_map, if any, asked for it.
PLACED_MARK = {"kind": "store", "name": "placed", "value": 1}


def select_state(tables: Tables) -> sa.Executable:
    steps = sa.select(tables.marks.c.value).filter_by(**STEPS_MARK).scalar_subquery()
    return sa.select(tables.schema.c.store_id, tables.schema.c.version, sa.func.coalesce(steps, 1).label("steps"))


def read_schema(session: Session, tables: Tables) -> Any:
    """The store's id, version and steps, or None. Fails no statement, which in PostgreSQL would end a transaction."""
    inspector = sa.inspect(session.connection)
    if not all(inspector.has_table(table.name, session.schema) for table in (tables.schema, tables.marks)):
        return None
    return session.execute(select_state(tables)).first()


def is_current(state: Any, label: str) -> bool:
    """A store with more steps than this release knows is current too, since steps only add."""
    if state is None:
        return False
    if state.version > VERSION:
        raise ConfigurationError(
            f"the store at {label} has schema version {state.version}, newer than version {VERSION} "
            "of this hookcron: upgrade hookcron"
        )
    return bool(state.steps >= STEPS)


def settle_schema(database: Database, tables: Tables) -> None:
    """Release 1 ignores schema_translate_map, so its store in the default schema may hold this Engine's events."""
    if database.schema is None:
        return
    with database.session() as session:
        if read_schema(session, tables) is not None or not sa.inspect(session.connection).has_table(tables.schema.name):
            return
        session.connection.execution_options(schema_translate_map=None)
        if session.execute(sa.select(tables.marks).filter_by(**PLACED_MARK)).first() is None:
            message = "the store at %s stays in the default schema, though schema_translate_map names %r"
            logger.warning(message, database.label, database.schema)
            database.schema = None
