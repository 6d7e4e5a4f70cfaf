"""The parts behind a Scheduler, wired together. The ways in (command line, web, integrations) use them."""

from typing import Any, ClassVar

from scheduler.dispatch.dispatcher import Dispatcher
from scheduler.domain.registry import ALL_HOOKS, HookFilter, Registry
from scheduler.domain.settings import Settings
from scheduler.execution.execute import Executor
from scheduler.execution.notifications import Listeners
from scheduler.guard.exclusion import Exclusion
from scheduler.guard.guard import Guard
from scheduler.locks import choose_lock, kind_of
from scheduler.operations.housekeeping import Housekeeping
from scheduler.scheduling.following import Following
from scheduler.scheduling.requests import Requests
from scheduler.scheduling.schedule import Scheduling
from scheduler.scheduling.writes import Writes
from scheduler.store import Store
from scheduler.store.connection.database import Database
from scheduler.store.connection.default_store import default_store


class Services:
    # In the child process of an isolated run, all that the import of the app has made. None in any other process.
    made_for_isolated_run: ClassVar["list[Services] | None"] = None
    is_sandbox = False  # The test kit's, which no framework may replace with the real store.

    def __init__(self, registry: Registry, *, url: Any, lock: Any, **options: Any) -> None:
        self.options = {"url": url, "lock": lock, **options}
        self.registry = registry
        self.settings = settings = Settings.parse(**options)
        url, objection = default_store() if url is None else (url, None)
        self.store = store = Store(Database(url, settings.wait_timeout, objection), settings)
        self.lock = choose_lock(lock, store.database, settings)
        registry.require_plain_lock_names(settings.plain_lock_names)
        self.listeners = Listeners(store, registry)
        self.guard = Guard(store, self.lock, settings, self.listeners.notify)
        self.maintenance = Housekeeping(store, settings, kind_of(self.lock, settings))
        executor = Executor(store, settings, registry, self.listeners)
        self.dispatcher = Dispatcher(store, settings, registry, self.guard, executor, self.listeners, self.maintenance)
        self.exclusion = Exclusion(store, registry, self.guard, settings.timezone)
        self.following = Following(store, executor)
        self.requests = Requests(settings, registry)
        self.writes = Writes(store, registry)
        self.scheduling = Scheduling(store, registry, self.writes)
        if self.made_for_isolated_run is not None:
            self.made_for_isolated_run.append(self)

    def start(self, seconds: float, only: HookFilter = ALL_HOOKS) -> None:
        if self.made_for_isolated_run is not None:
            return  # An app may call cron.start() on import, and that process is there for one run.
        self.dispatcher.open()
        self.dispatcher.poll(seconds, only)

    def stop(self, seconds: float | None) -> bool:
        self.dispatcher.stop()
        self.dispatcher.stop_polling()
        return self.dispatcher.wait(seconds)

    def close(self, seconds: float | None) -> None:
        self.stop(seconds)
        self.guard.close()
        self.store.database.close()
