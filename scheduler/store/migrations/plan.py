"""Compares the steps with a database, and lists the changes that it still needs."""

import secrets
import time
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from scheduler.store.connection.session import Session
from scheduler.store.migrations.additions import AddColumn, AddIndex, AddTable
from scheduler.store.migrations.ddl import Change, ddl_for
from scheduler.store.migrations.state import PLACED_MARK, STEPS_MARK, VERSION, is_current, read_schema
from scheduler.store.migrations.steps import STEPS, TABLE_OPTIONS
from scheduler.store.schema import Tables


class Plan:
    """The database itself says what is left to do, so a migration that was cut short anywhere can go on."""

    def __init__(self, session: Session, tables: Tables) -> None:
        self.ddl = ddl_for(session)
        self._session = session
        self._prefix = tables.schema.name.removesuffix("schema")
        self._tables: dict[str, sa.Table] = {}
        state = read_schema(session, tables)
        recorded = is_current(state, session.database.label)
        changes = list(self._missing())
        self.indexed_tables = [table for table in self._tables.values() if table.indexes]
        if state is None:
            changes.append(self._create_identity())
        if not recorded:
            changes.append(self._count_steps(background=any(change.background for change in changes)))
        self.changes = sorted(changes, key=lambda change: change.background)

    def _missing(self) -> Iterator[Change]:
        ddl, metadata = self.ddl, sa.MetaData(schema=self._session.database.schema)
        for addition in (addition for step in STEPS for addition in step):
            match addition:
                case AddTable():
                    table = self._tables[addition.table] = sa.Table(
                        self._prefix + addition.table,
                        metadata,
                        *(field.column() for field in addition.fields),
                        sqlite_autoincrement=addition.sqlite_autoincrement,
                        **TABLE_OPTIONS,
                    )
                    if not ddl.has_table(table):
                        yield ddl.add_table(table)
                case AddColumn():
                    table = self._tables[addition.table]
                    table.append_column(column := addition.field.column())
                    if not ddl.has_column(table, column.name):
                        yield ddl.add_column(table, column)
                case AddIndex():
                    table = self._tables[addition.table]
                    index = sa.Index(
                        self._prefix + addition.name,
                        *(table.c[name] for name in addition.columns),
                        unique=addition.unique,
                        postgresql_where=_condition(addition.where),
                        sqlite_where=_condition(addition.sqlite_where or addition.where),
                    )
                    if not ddl.has_index(table, str(index.name)):
                        yield ddl.add_index(table, index)

    def _create_identity(self) -> Change:
        """Rivals queue on the mark's row, so only the first gives the store an id."""
        schema = self._tables["schema"]
        values = (secrets.token_hex(16), VERSION, time.time_ns() // 1000)
        row = sa.select(*map(sa.literal, values)).where(~sa.exists().select_from(schema))
        insert = schema.insert().from_select(["store_id", "version", "created_at"], row)
        return Change("the store's id", [self._set_mark(**PLACED_MARK), self.ddl.sql(insert)], atomic=True)

    def _count_steps(self, *, background: bool) -> Change:
        return Change("the count of steps", [self._set_mark(**STEPS_MARK, value=len(STEPS))], background=background)

    def _set_mark(self, **mark: object) -> str:
        upsert = self._session.database.dialect.upsert(self._tables["marks"], ("kind", "name"), ["value"])
        values: dict[str, Any] = {name: sa.literal_column(repr(value)) for name, value in mark.items()}
        return self.ddl.sql(upsert.values(values).inline())  # Otherwise it would have a RETURNING clause.


def _condition(sql: str | None) -> sa.TextClause | None:
    return None if sql is None else sa.text(sql)
