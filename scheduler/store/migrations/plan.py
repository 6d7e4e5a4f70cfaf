"""Compares the schema with a database, and lists the changes that it still needs."""

import secrets
import time
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from scheduler.store.connection.session import Session
from scheduler.store.migrations.ddl import Change, ddl_for
from scheduler.store.migrations.state import PLACED_MARK, STEPS_MARK, VERSION, is_current, read_schema
from scheduler.store.schema import STEPS, Tables


class Plan:
    """The database itself says what is left to do, so a migration that was cut short anywhere can go on."""

    def __init__(self, session: Session, tables: Tables) -> None:
        self.ddl = ddl_for(session)
        self._session = session
        # The statements are sent as text, which no schema_translate_map reaches, so these copies name their schema.
        placed = sa.MetaData()
        schema: Any = session.database.schema  # ``to_metadata`` documents None, which its annotation lacks.
        copies = {name: table.to_metadata(placed, schema) for name, table in tables.metadata.tables.items()}
        self._schema, self._marks = copies[tables.schema.name], copies[tables.marks.name]
        state = read_schema(session, tables)
        recorded = is_current(state, session.database.label)
        changes = [change for table in copies.values() for change in self._missing(table)]
        self.indexed_tables = [table for table in copies.values() if table.indexes]
        if state is None:
            changes.append(self._create_identity())
        if not recorded:
            changes.append(self._count_steps(background=any(change.background for change in changes)))
        self.changes = sorted(changes, key=lambda change: change.background)

    def _missing(self, table: sa.Table) -> Iterator[Change]:
        ddl = self.ddl
        if ddl.has_table(table):
            yield from (ddl.add_column(table, column) for column in table.c if not ddl.has_column(table, column.name))
        else:
            yield ddl.add_table(table)
        # Unique ones first. MySQL's upsert of a taken key locks gaps in the indexes before that one, and can deadlock.
        for index in sorted(table.indexes, key=lambda index: (not index.unique, str(index.name))):
            if not ddl.has_index(table, str(index.name)):
                yield ddl.add_index(table, index)

    def _create_identity(self) -> Change:
        """Rivals queue on the mark's row, so only the first gives the store an id."""
        schema = self._schema
        values = (secrets.token_hex(16), VERSION, time.time_ns() // 1000)
        row = sa.select(*map(sa.literal, values)).where(~sa.exists().select_from(schema))
        insert = schema.insert().from_select(["store_id", "version", "created_at"], row)
        return Change("the store's id", [self._set_mark(**PLACED_MARK), self.ddl.sql(insert)], atomic=True)

    def _count_steps(self, *, background: bool) -> Change:
        return Change("the count of steps", [self._set_mark(**STEPS_MARK, value=STEPS)], background=background)

    def _set_mark(self, **mark: object) -> str:
        upsert = self._session.database.dialect.upsert(self._marks, ("kind", "name"), ["value"])
        values: dict[str, Any] = {name: sa.literal_column(repr(value)) for name, value in mark.items()}
        return self.ddl.sql(upsert.values(values).inline())  # Otherwise it would have a RETURNING clause.
