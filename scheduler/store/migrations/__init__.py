"""Creates the schema, and brings an older one up to date while workers use it."""

import threading
from collections.abc import Callable

import sqlalchemy as sa

from scheduler.errors import SchedulerError
from scheduler.store.connection.database import Database
from scheduler.store.connection.session import Session
from scheduler.store.migrations.migration import Migration
from scheduler.store.migrations.plan import Plan
from scheduler.store.migrations.state import is_current, read_schema, select_state, settle_schema
from scheduler.store.schema import Tables
from scheduler.system.forks import start_thread
from scheduler.system.logs import logger

__all__ = ["ensure_schema", "migrate", "migrate_inside", "pending_sql", "read_schema"]

_BACKGROUND_WAIT_SECONDS = 3


def ensure_schema(database: Database, tables: Tables) -> tuple[str, bool]:
    """Returns the store's id, and whether anything had to be added.

    A current schema costs one read, and needs no right to create anything.
    """
    settle_schema(database, tables)
    with database.session() as session:
        try:
            state = session.execute(select_state(tables)).first()
        except sa.exc.DBAPIError as error:
            if error.connection_invalidated:
                raise
            state = None
    if state is not None and is_current(state, database.label):
        return str(state.store_id), False
    if not Migration(database, tables, _log, background_too=False).run():
        _finish_in_background(database, tables)
    with database.session() as session:
        # A store that release 1 made on MySQL may have a second row.
        return str(session.execute(select_state(tables)).all()[0].store_id), True


def migrate_inside(session: Session, tables: Tables) -> None:
    """Inside a caller's SQLite transaction, which keeps every other writer out."""
    if not is_current(read_schema(session, tables), session.database.label):
        for change in Plan(session, tables).changes:
            for statement in change.statements:
                session.connection.exec_driver_sql(statement)


def migrate(database: Database, tables: Tables, announce: Callable[[str], object]) -> None:
    """Returns once nothing is missing. ``announce`` gets the name of each thing that was added."""
    settle_schema(database, tables)
    Migration(database, tables, announce).run()


def pending_sql(database: Database, tables: Tables) -> list[str]:
    """The statements that ``migrate`` would run."""
    settle_schema(database, tables)
    with database.session() as session:
        plan = Plan(session, tables)
    statements = plan.ddl.settings() if plan.changes else []
    for change in plan.changes:
        statements += ["BEGIN", *change.statements, "COMMIT"] if change.atomic else change.statements
    return statements


def _finish_in_background(database: Database, tables: Tables) -> None:
    """PostgreSQL's concurrent index build waits for older transactions, and our caller may be inside one."""
    ended = threading.Event()

    def finish() -> None:
        try:
            Migration(database, tables, _log).run()
        except SchedulerError as error:
            logger.warning("the store is slower until `hookcron migrate` or the next start adds an index: %s", error)
        finally:
            ended.set()

    start_thread("migration", finish)
    ended.wait(_BACKGROUND_WAIT_SECONDS)  # A short-lived process gets the build going, and the server finishes it.


def _log(name: str) -> None:
    logger.debug("the migration added %s", name)
