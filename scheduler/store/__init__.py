"""All SQL. ``Store`` gathers the queries, which are kept by the table that they are about."""

from contextlib import suppress

from scheduler.domain.settings import Settings
from scheduler.errors import SchedulerError
from scheduler.store.backfill import Backfill
from scheduler.store.base import StoreBase
from scheduler.store.cancellations import Cancellations
from scheduler.store.checkpoints import Checkpoints
from scheduler.store.claim_conditions import ClaimConditions
from scheduler.store.claims import Claims
from scheduler.store.connection.database import Database
from scheduler.store.due_events import DueEvents
from scheduler.store.events import Events
from scheduler.store.groups import Groups
from scheduler.store.held_names import HeldNames
from scheduler.store.hooks import Hooks
from scheduler.store.leases import Leases
from scheduler.store.rate_limits import RateLimits
from scheduler.store.raw_sql import RawSQL
from scheduler.store.run_details import RunDetails
from scheduler.store.runs import Runs
from scheduler.store.saves import Saves
from scheduler.store.shared_values import SharedValues
from scheduler.store.verdicts import Verdicts
from scheduler.store.waiting_attempts import WaitingAttempts

_BACKFILL_SECONDS = 1.0


class Store(StoreBase):
    def __init__(self, database: Database, settings: Settings) -> None:
        super().__init__(database, settings)
        sql = RawSQL(self)
        self.events = Events(self)
        self.waiting = WaitingAttempts(self)
        self.cancellations = Cancellations(self, self.events, self.waiting)
        self.saves = Saves(self, sql, self.events, self.waiting, self.cancellations)
        self.groups = Groups(self, self.saves)
        self.run_details = RunDetails(self)
        self.checkpoints = Checkpoints(self)
        verdicts = Verdicts(self, self.waiting, self.checkpoints)
        self.runs = Runs(self, sql, self.run_details, verdicts)
        self.due_events = DueEvents(self, sql)
        self.held_names = HeldNames(sql)
        self.rate_limits = RateLimits(self, sql)
        conditions = ClaimConditions(
            self, sql, self.runs, self.due_events, self.held_names, self.rate_limits, self.waiting
        )
        self.claims = Claims(
            self, sql, conditions, self.held_names, self.rate_limits, self.run_details, verdicts, self.checkpoints
        )
        self.leases = Leases(self, sql, self.runs, self.held_names)
        self.hooks = Hooks(self)
        self.shared_values = SharedValues(self)

    def _after_migration(self) -> None:
        with suppress(SchedulerError):  # Housekeeping does what is left.
            Backfill(self).run(seconds=_BACKFILL_SECONDS)
