"""All SQL. ``Store`` gathers the queries, which are kept by the table that they are about."""

from scheduler.settings import Settings
from scheduler.store.base import StoreBase
from scheduler.store.cancellations import Cancellations
from scheduler.store.claims import Claims
from scheduler.store.connection.database import Database
from scheduler.store.events import Events
from scheduler.store.hooks import Hooks
from scheduler.store.leases import Leases
from scheduler.store.runs import Runs
from scheduler.store.shared_values import SharedValues


class Store(StoreBase):
    def __init__(self, database: Database, settings: Settings) -> None:
        super().__init__(database, settings)
        self.events = Events(self)
        self.cancellations = Cancellations(self)
        self.runs = Runs(self)
        self.claims = Claims(self, self.runs)
        self.leases = Leases(self, self.runs)
        self.hooks = Hooks(self)
        self.shared_values = SharedValues(self)
