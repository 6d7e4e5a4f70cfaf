"""The parts behind a Scheduler, wired together. The ways in (command line, web, integrations) use them."""

from typing import Any

from scheduler.dispatch.dispatcher import Dispatcher
from scheduler.dispatch.ticker import Ticker
from scheduler.execution.listeners import Listeners
from scheduler.guard.exclusion import Exclusion
from scheduler.guard.guard import Guard
from scheduler.locks import choose_lock
from scheduler.process import PerProcess
from scheduler.registry import Registry
from scheduler.scheduling import Scheduling
from scheduler.settings import Settings
from scheduler.store import Store
from scheduler.store.connection.database import Database
from scheduler.store.connection.urls import default_url


class Services:
    def __init__(self, registry: Registry, *, url: Any, lock: Any, **options: Any) -> None:
        self.options = {"url": url, "lock": lock, **options}
        self.registry = registry
        self.settings = settings = Settings.parse(**options)
        self.store = store = Store(Database(default_url() if url is None else url, settings.wait_timeout), settings)
        self.lock = choose_lock(lock, store.database, settings)
        self.listeners = Listeners(store, registry)
        self.guard = Guard(store, self.lock, settings, self.listeners)
        self.dispatcher = Dispatcher(store, settings, registry, self.guard, self.listeners)
        self.exclusion = Exclusion(store, registry, self.guard, settings.timezone)
        self.scheduling = Scheduling(store, settings, registry)
        self._tickers = PerProcess(lambda: Ticker(self.dispatcher.trigger))

    def but(self, **changes: Any) -> "Services":
        """The same hooks with other settings, for what is configured after the Scheduler was made."""
        return Services(self.registry, **{**self.options, **changes})

    def start(self, seconds: float) -> None:
        self.dispatcher.open()
        self._tickers.get().start(seconds)

    def stop(self, seconds: float | None) -> bool:
        self.dispatcher.stop()
        self._tickers.get().stop()
        return self.dispatcher.wait(seconds)

    def close(self, seconds: float | None) -> None:
        self.stop(seconds)
        self.store.database.close()
