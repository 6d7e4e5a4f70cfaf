"""Applies the missing changes, beside running workers and other processes that are doing the same."""

import random
import time
from collections.abc import Callable
from contextlib import closing

from scheduler.errors import StoreUnavailable
from scheduler.store.connection.database import Database
from scheduler.store.connection.session import Contended, OwnSession, Refused
from scheduler.store.migrations.ddl import Change, ddl_for
from scheduler.store.migrations.plan import Plan
from scheduler.store.schema import Tables

# How long an open transaction may keep a change out. It may be our own caller's, which will never end while we wait.
BLOCKED_SECONDS = 30.0
_STATEMENT_SECONDS = 24 * 3600
_POLL_SECONDS = 0.2
_LONG_STATEMENT_SECONDS = 0.25


class Migration:
    def __init__(
        self, database: Database, tables: Tables, announce: Callable[[str], object], *, background_too: bool = True
    ) -> None:
        self._database = database
        self._tables = tables
        self._announce = announce
        self._background_too = background_too
        self._attempted: str | None = None
        self._failure: StoreUnavailable | None = None
        self._blocked_since: float | None = None
        self._missing = 0  # changes, at the last look

    def run(self) -> bool:
        """Returns whether the schema is complete, which it is not if background changes were left out."""
        while True:
            try:
                with closing(self._database.dedicated(_STATEMENT_SECONDS)) as session, session:
                    for statement in ddl_for(session).settings():
                        session.run(statement)
                    while (plan := self._try(session)) is None:
                        time.sleep(_POLL_SECONDS)
                    return self._wanted(plan) == plan.changes
            except Contended as error:
                self._attempted = None
                self._note_blocked(str(error))
                time.sleep(random.uniform(0.5, 1.5))  # The workers that queued behind the statement catch up.
            except StoreUnavailable as error:
                if self._attempted is None or self._failure is not None:
                    raise
                self._failure = error  # The next look tells whether a rival has made the change.
                time.sleep(random.uniform(0, _POLL_SECONDS))

    def _wanted(self, plan: Plan) -> list[Change]:
        return [change for change in plan.changes if self._background_too or not change.background]

    def _try(self, session: OwnSession) -> Plan | None:
        """Returns the plan that it has carried out, or None if another process is at work."""
        plan = self._look(session)
        if not self._wanted(plan):
            return plan
        if plan.ddl.is_building_index(plan.indexed_tables):
            # It may be our own statement, after the driver's read timeout.
            self._attempted = self._failure = self._blocked_since = None
            return None
        with plan.ddl.turn(self._tables.schema.name) as ours:
            if not ours:
                if not plan.changes[0].background:
                    self._note_blocked("another process has begun it and does not go on")
                return None
            plan = self._look(session)
            self._raise_unless_made(plan)
            for change in self._wanted(plan):
                self._apply(session, plan, change)
        return plan

    def _look(self, session: OwnSession) -> Plan:
        plan = Plan(session, self._tables)
        if len(plan.changes) < self._missing:
            self._blocked_since = None
        self._missing = len(plan.changes)
        return plan

    def _apply(self, session: OwnSession, plan: Plan, change: Change) -> None:
        self._attempted, began = change.name, time.monotonic()
        plan.ddl.run(session, change)
        self._attempted = None
        self._announce(change.name)
        if time.monotonic() - began > _LONG_STATEMENT_SECONDS:
            time.sleep(_LONG_STATEMENT_SECONDS)  # SQLite's waiting writers poll, so their heartbeats need a gap.

    def _raise_unless_made(self, plan: Plan) -> None:
        attempted, failure = self._attempted, self._failure
        self._attempted = self._failure = None
        if failure is None or all(change.name != attempted for change in plan.changes):
            return
        if isinstance(failure, Refused):
            raise Refused(
                f"the store's schema is not up to date, and {failure}. Run `hookcron migrate` as a database user "
                "who may create and alter tables; `hookcron migrate --sql` prints the statements"
            ) from failure
        raise failure

    def _note_blocked(self, reason: str) -> None:
        self._blocked_since = self._blocked_since or time.monotonic()
        if time.monotonic() - self._blocked_since > BLOCKED_SECONDS:
            raise StoreUnavailable(
                f"the migration of {self._database.label} has waited for {BLOCKED_SECONDS:g} seconds: {reason}. "
                "End the open transactions on hookcron's tables, this program's too, and run `hookcron migrate`"
            )
