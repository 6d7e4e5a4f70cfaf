"""How each database adds to a table that is in use, without holding up the workers that use it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import sqlalchemy as sa

from scheduler.store.connection.session import OwnSession, Session
from scheduler.store.dialects.base import lock_key


class Change(NamedTuple):
    """One addition, as SQL."""

    name: str
    statements: Sequence[str]
    atomic: bool = False  # The statements need a transaction around them.
    background: bool = False  # The store works without it, only more slowly.


# Each user's rights on every one of some PostgreSQL tables. An owner who migrates needs no grant.
_COMMON_RIGHTS = sa.text("""
    SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END, string_agg(privilege_type, ', ')
    FROM (
        SELECT grantee, privilege_type FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE oid IN (SELECT to_regclass(unnest(CAST(:tables AS text[]))))
            AND (grantee <> relowner OR pg_get_userbyid(relowner) <> current_user)
        GROUP BY 1, 2 HAVING count(DISTINCT oid) = cardinality(CAST(:tables AS text[])) ORDER BY 1, 2
    ) common
    GROUP BY grantee ORDER BY 1""")


class Ddl:
    """For SQLite, where each statement is a transaction of its own. The servers' classes refine it."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._dialect = session.connection.dialect
        self._inspector = sa.inspect(session.connection)

    def sql(self, element: Any) -> str:
        compiled = element.compile(dialect=self._dialect, compile_kwargs={"literal_binds": True})
        return self._unescape("\n".join(line.rstrip() for line in str(compiled).strip().splitlines()))

    def table_sql(self, table: sa.TableClause) -> str:
        return self._unescape(self._dialect.identifier_preparer.format_table(table))

    def has_table(self, table: sa.Table) -> bool:
        return self._inspector.has_table(table.name, table.schema)

    def has_column(self, table: sa.Table, name: str) -> bool:
        return any(column["name"] == name for column in self._inspector.get_columns(table.name, table.schema))

    def has_index(self, table: sa.Table, name: str) -> bool:
        return self.has_table(table) and self._inspector.has_index(table.name, name, table.schema)

    def add_table(self, table: sa.Table) -> Change:
        return Change(table.name, [self.sql(sa.schema.CreateTable(table))])

    def add_column(self, table: sa.Table, column: sa.Column[Any]) -> Change:
        # Every supported database does this without rewriting the rows.
        statement = f"ALTER TABLE {self.table_sql(table)} ADD COLUMN {self.sql(sa.schema.CreateColumn(column))}"
        return Change(f"{table.name}.{column.name}", [statement])

    def add_index(self, table: sa.Table, index: sa.Index) -> Change:
        return Change(str(index.name), [self.sql(sa.schema.CreateIndex(index))])

    def settings(self) -> list[str]:
        """Statements that set the migration's connection up."""
        return []

    def is_building_index(self, tables: Sequence[sa.Table]) -> bool:
        """Whether the server is at work on an index for another connection, even one whose process has died."""
        return False

    def turn(self, scope: str) -> AbstractContextManager[bool]:
        """Whether this process may go ahead. Where a rival's statement just fails, every process may."""
        return nullcontext(True)

    def run(self, session: OwnSession, change: Change) -> None:
        with session.transaction() if change.atomic else nullcontext():
            for statement in change.statements:
                session.run(statement)

    def _unescape(self, sql: str) -> str:
        """These statements are sent without parameters, so the driver would keep a doubled percent sign."""
        return sql.replace("%%", "%") if "format" in self._dialect.paramstyle else sql


class MySQLDdl(Ddl):
    """It takes no named lock, which a Galera cluster would refuse or grant once on each node."""

    def add_index(self, table: sa.Table, index: sa.Index) -> Change:
        return Change(str(index.name), [f"{self.sql(sa.schema.CreateIndex(index))} ALGORITHM=INPLACE LOCK=NONE"])

    def settings(self) -> list[str]:
        # While a statement waits for a table's metadata lock, all other use of that table queues behind it.
        unlimited = ["SET SESSION max_statement_time = 0"] if getattr(self._dialect, "is_mariadb", False) else []
        return ["SET SESSION lock_wait_timeout = 1", *unlimited]

    def is_building_index(self, tables: Sequence[sa.Table]) -> bool:
        query = sa.text(
            "SELECT info FROM information_schema.processlist "
            "WHERE db = DATABASE() AND info LIKE 'CREATE %INDEX %' AND state NOT LIKE 'Waiting %'"
        )
        running = self._session.execute(query).scalars().all()
        return any(f" ON {self.table_sql(table)} (" in statement for statement in running for table in tables)


class PostgreSQLDdl(Ddl):
    # Up to this size an index is built in milliseconds. A concurrent build waits for every older transaction.
    _FEW_ROWS = 10_000

    def has_index(self, table: sa.Table, name: str) -> bool:
        return self._is_valid(table, name) is True

    def add_table(self, table: sa.Table) -> Change:
        """PostgreSQL grants rights table by table. What a user may do to all of the others, they may do to this one."""
        others = [self.table_sql(other) for other in table.metadata.tables.values() if self.has_table(other)]
        grants = []
        for user, rights in self._session.execute(_COMMON_RIGHTS, {"tables": others}) if others else ():
            grants.append(f"GRANT {rights} ON {self.table_sql(table)} TO {user}")
            if "INSERT" in rights and (serial := table.autoincrement_column) is not None:
                sequence = sa.table(f"{table.name}_{serial.name}_seq", schema=table.schema)
                grants.append(f"GRANT USAGE ON SEQUENCE {self.table_sql(sequence)} TO {user}")
        return Change(table.name, [*super().add_table(table).statements, *grants], atomic=bool(grants))

    def add_column(self, table: sa.Table, column: sa.Column[Any]) -> Change:
        return self._with_short_lock(table, super().add_column(table, column))

    def add_index(self, table: sa.Table, index: sa.Index) -> Change:
        beyond_few = sa.select(sa.literal(1)).select_from(table).offset(self._FEW_ROWS).limit(1)
        large = self.has_table(table) and self._session.execute(beyond_few).first() is not None
        index.dialect_options["postgresql"]["concurrently"] = concurrently = large and not index.unique
        # A concurrent build that was cut short leaves an invalid index behind.
        leftover = [self.sql(sa.schema.DropIndex(index))] if self._is_valid(table, str(index.name)) is False else []
        change = Change(str(index.name), [*leftover, self.sql(sa.schema.CreateIndex(index))], background=concurrently)
        return change if concurrently else self._with_short_lock(table, change)

    def settings(self) -> list[str]:
        # Through a pooler, settings would leak to its other clients.
        return [] if self._session.database.dialect.pooled else ["SET statement_timeout = 0", "SET lock_timeout = 0"]

    def is_building_index(self, tables: Sequence[sa.Table]) -> bool:
        query = sa.text(
            "SELECT 1 FROM pg_locks JOIN pg_stat_progress_create_index USING (pid) "
            "WHERE datname = current_database() AND relation = to_regclass(:name) AND granted"
        )
        return any(self._session.execute(query, {"name": self.table_sql(table)}).first() for table in tables)

    @contextmanager
    def turn(self, scope: str) -> Iterator[bool]:
        """Two concurrent builds would deadlock, and so would one with a statement that waited for this lock.

        A transaction holds the lock, as a pooler requires. It needs its own connection: a concurrent build refuses
        to run inside a transaction.
        """
        number = int.from_bytes(lock_key("migration", scope)[:8], signed=True)
        with self._session.database.session() as session, session.transaction():
            granted = session.run(f"SELECT pg_try_advisory_xact_lock({number})").fetchone()[0]
            # A further statement also ends the query's snapshot, which the build would wait for.
            session.run("SET LOCAL idle_in_transaction_session_timeout = 0")
            yield granted

    def run(self, session: OwnSession, change: Change) -> None:
        if change.atomic:  # One request is one transaction, and a client that freezes leaves no table locked.
            session.run("; ".join(change.statements))
        else:
            super().run(session, change)

    def _with_short_lock(self, table: sa.Table, change: Change) -> Change:
        statements = [
            # Nobody's reads or writes queue behind this first lock, and after a second autovacuum gives way to it.
            "SET LOCAL lock_timeout = '3s'",
            f"LOCK TABLE {self.table_sql(table)} IN SHARE UPDATE EXCLUSIVE MODE",
            "SET LOCAL lock_timeout = '250ms'",
            *change.statements,
        ]
        return Change(change.name, statements, atomic=True)

    def _is_valid(self, table: sa.Table, index: str) -> bool | None:
        query = sa.text(
            "SELECT indisvalid FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid "
            "WHERE indrelid = to_regclass(:table) AND relname = :index"
        )
        return self._session.execute(query, {"table": self.table_sql(table), "index": index}).scalar()


def ddl_for(session: Session) -> Ddl:
    """It remembers what it has seen of the schema, so take a new one for each look."""
    kinds = {"sqlite": Ddl, "postgresql": PostgreSQLDdl}
    return kinds.get(session.connection.dialect.name, MySQLDdl)(session)
