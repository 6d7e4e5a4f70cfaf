"""A pytest fixture for users' hooks. Enable it with ``pytest_plugins = ["scheduler.testing"]``.

It has no entry point on purpose: that would import SQLAlchemy into every pytest run of the environment.
"""

import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from datetime import UTC, datetime
from itertools import takewhile

import pytest
import sqlalchemy as sa

from scheduler.app import Scheduler, reconfigured, services_of, set_services
from scheduler.domain.filtering import Hooks, Queues
from scheduler.domain.model import Run
from scheduler.domain.registry import HookFilter
from scheduler.domain.settings import check_count
from scheduler.domain.times import Duration, Instant, parse_duration, parse_instant, to_datetime
from scheduler.errors import InvalidInput, StoreUnavailable
from scheduler.store.runs import RunFilter

__all__ = ["Sandbox", "hookcron"]

_START = datetime(2030, 1, 7, tzinfo=UTC)  # A Monday.


class Sandbox:
    """A scheduler's hooks on an empty store, under a clock that moves only when told to."""

    def __init__(self, cron: Scheduler, url: str | sa.URL | sa.Engine, now: Instant) -> None:
        self._cron = cron
        self.set(now)
        # Tables of its own, so that a given database may hold real events or serve other tests meanwhile.
        prefix = f"hookcron_test_{secrets.token_hex(4)}_"
        self._services = reconfigured(
            services_of(cron), url=url, lock=None, lock_names="hashed", clock=lambda: self.now, table_prefix=prefix
        )
        self.url = self._services.store.database.url.render_as_string(hide_password=False)

    @property
    def now(self) -> datetime:
        return self._now

    def set(self, now: Instant) -> None:
        """Puts the clock at this time. Nothing runs."""
        self._now = to_datetime(parse_instant(now, "now"))

    def advance(self, duration: Duration) -> None:
        """Moves the clock on. Nothing runs."""
        self.set(to_datetime(parse_instant(self.now, "now") + parse_duration(duration, "duration", allow_zero=True)))

    def run_due(
        self,
        *,
        hooks: Hooks | None = None,
        queues: Queues | None = None,
        budget: Duration | None = None,
        interrupt_after: int | None = None,
    ) -> list[Run]:
        """Makes one pass, waits for it and its listeners, and returns its runs in the order they started.

        With ``interrupt_after``, a run hands over as at a deploy once its ``each()`` has finished so many items.
        """
        if interrupt_after is not None:
            check_count(interrupt_after, "interrupt_after", 1, sys.maxsize)
        last_id = max((run.id for run in self._cron.runs(limit=1)), default=0)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self._services.registry, "interrupt_after", interrupt_after)
            summary = self._cron.run_due(hooks=hooks, queues=queues, budget=budget)
        self._services.listeners.wait()
        if summary.errors:
            raise StoreUnavailable("; ".join(summary.errors))
        return list(takewhile(lambda run: run.id > last_id, self._services.store.runs.find(RunFilter())))[::-1]

    def _enter(self, stack: ExitStack, *, drop_tables: bool) -> None:
        services = self._services
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        stack.callback(set_services, self._cron, services_of(self._cron))
        set_services(self._cron, services)
        services.is_sandbox = True
        # Middleware made at import has already read HOOKCRON_DISABLE, and cron.start() never does.
        patch.setattr(services.dispatcher, "trigger", lambda *args, **kwargs: False)
        services.listeners.sends_pings = False  # The monitor is the real one.
        patch.setattr(services.registry, "under_test", lambda: True)
        stack.callback(services.close, 0)
        services.store.ready()
        if drop_tables:
            stack.callback(self._drop_tables)
        stack.callback(services.stop, 5)
        # As at a boot: a calendar counts from now, not from wherever the clock stands at the first pass.
        services.dispatcher.run_due(HookFilter(frozenset()))

    def _drop_tables(self) -> None:
        store = self._services.store
        with store.session() as session:
            store.tables.metadata.drop_all(session.connection)


@pytest.fixture
def hookcron(
    tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch
) -> Iterator[Callable[..., Sandbox]]:
    """``hookcron(cron, url=None, now=...)`` puts that scheduler in a ``Sandbox`` until the test ends."""
    monkeypatch.setenv("HOOKCRON_DISABLE", "1")
    with ExitStack() as stack:

        def enter(cron: Scheduler, *, url: str | sa.URL | sa.Engine | None = None, now: Instant = _START) -> Sandbox:
            if not isinstance(cron, Scheduler):
                raise InvalidInput(f"hookcron() takes your Scheduler, not {type(cron).__name__}")
            temporary = sa.URL.create("sqlite", database=str(tmp_path_factory.mktemp("hookcron") / "store.db"))
            sandbox = Sandbox(cron, temporary if url is None else url, now)
            sandbox._enter(stack, drop_tables=url is not None)
            return sandbox

        yield enter
