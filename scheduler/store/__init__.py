"""All SQL. ``Store`` gathers the queries, which are kept by the table that they are about."""

from scheduler.domain.settings import Settings
from scheduler.store.base import StoreBase
from scheduler.store.cancellations import Cancellations
from scheduler.store.checkpoints import Checkpoints
from scheduler.store.claims import Claims
from scheduler.store.connection.database import Database
from scheduler.store.due_events import DueEvents
from scheduler.store.events import Events
from scheduler.store.held_names import HeldNames
from scheduler.store.hooks import Hooks
from scheduler.store.leases import Leases
from scheduler.store.raw_sql import RawSQL
from scheduler.store.reserved_ids import ReservedIds
from scheduler.store.run_details import RunDetails
from scheduler.store.run_sequels import RunSequels
from scheduler.store.runs import Runs
from scheduler.store.shared_values import SharedValues


class Store(StoreBase):
    def __init__(self, database: Database, settings: Settings) -> None:
        super().__init__(database, settings)
        self.events = Events(self)
        self.reserved_ids = ReservedIds(self, self.events)
        self.cancellations = Cancellations(self)
        sql = RawSQL(self)
        self.run_details = RunDetails(self)
        self.checkpoints = Checkpoints(self)
        self.runs = Runs(self, sql, RunSequels(self, self.run_details, self.checkpoints))
        self.due_events = DueEvents(self, sql)
        self.held_names = HeldNames(sql)
        self.claims = Claims(self, sql, self.runs, self.due_events, self.held_names)
        self.leases = Leases(self, sql, self.runs, self.held_names)
        self.hooks = Hooks(self)
        self.shared_values = SharedValues(self)
