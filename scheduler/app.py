"""``Scheduler``, the public class. It checks its arguments and passes them to the services."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from datetime import tzinfo
from itertools import islice
from typing import Any, Literal, ParamSpec, TypeVar, Unpack, overload

import sqlalchemy as sa

from scheduler.domain.arguments import Call, plain_args
from scheduler.domain.commands import Word, parse_command
from scheduler.domain.filtering import Hooks, Queues, parse_filter
from scheduler.domain.model import Event, Health, IfExists, Run, Status, Summary, event_id_of, parse_status
from scheduler.domain.names import check_name
from scheduler.domain.policies import (
    CommandPolicies,
    EventOptions,
    EventSpec,
    HookPolicies,
    Repetition,
    check_flag,
    check_options,
    parse_policies,
)
from scheduler.domain.registry import Function, Registry
from scheduler.domain.settings import check_count
from scheduler.domain.surroundings import Around
from scheduler.domain.times import SECOND, Duration, Instant, parse_duration, parse_instant
from scheduler.errors import InvalidInput
from scheduler.guard.exclusion import Guarded, guard_function
from scheduler.locks import Lock
from scheduler.scheduling.retries import Retries
from scheduler.services import Services
from scheduler.stopping.worker import this_worker
from scheduler.store.runs import RunFilter

F = TypeVar("F", bound=Function)
A = TypeVar("A", bound=Around)
P = ParamSpec("P")
T = TypeVar("T")

_ALL: Any = ...  # Only a call that names no key means every event.


class Scheduler:
    """Hooks, and the store that their events live in. It does no I/O until it is first used."""

    def __init__(
        self,
        url: str | sa.URL | sa.Engine | None = None,
        *,
        lock: str | sa.URL | sa.Engine | Lock | None = None,
        timezone: str | tzinfo = "UTC",
        threads: int = 4,
        clock: Callable[[], float] | None = None,
        table_prefix: str = "hookcron_",
        lease: Duration = 10,
        heartbeat: Duration = 2,
        grace: Duration = 5,
        wait_timeout: Duration = 300,
        keep_runs: Duration = "30 days",
        late_after: Duration = "5m",
        lock_namespace: str = "",
        lock_ca_file: str | None = None,
        lock_names: Literal["hashed", "plain"] = "hashed",
    ) -> None:
        self._services = Services(
            Registry(),
            url=url,
            lock=lock,
            timezone=timezone,
            threads=threads,
            clock=clock,
            table_prefix=table_prefix,
            lease=lease,
            heartbeat=heartbeat,
            grace=grace,
            wait_timeout=wait_timeout,
            keep_runs=keep_runs,
            late_after=late_after,
            lock_namespace=lock_namespace,
            lock_ca_file=lock_ca_file,
            lock_names=lock_names,
        )

    def __repr__(self) -> str:
        return f"<Scheduler {self._services.store.database.label}>"

    @overload
    def hook(self, name: F, /) -> F: ...

    @overload
    def hook(
        self, name: str | None = ..., *, priority: int = ..., **policies: Unpack[HookPolicies]
    ) -> Callable[[F], F]: ...

    def hook(self, name: Any = None, *, priority: int = 10, **policies: Unpack[HookPolicies]) -> Any:
        """Registers a callback, by default under its function's name, and returns the function unchanged."""
        parsed = self._parse_policies(policies, HookPolicies)

        def register(function: F) -> F:
            self._services.registry.add(None if name is function else name, function, priority, parsed)
            return function

        return register(name) if callable(name) else register

    def command(
        self,
        name: str,
        command: str | Sequence[Word],
        *,
        cwd: Word | None = None,
        env: Mapping[str, Word] | None = None,
        per_host: bool = False,
        detach: bool = False,
        **policies: Unpack[CommandPolicies],
    ) -> None:
        """Registers a hook that is a program. Text goes to the shell; a list does not. ``env`` adds to ours."""
        parsed = self._parse_policies(policies, CommandPolicies)
        self._services.registry.add_command(name, parse_command(command, cwd, env, detach), parsed, per_host=per_host)

    def on(self, status: Status, *more: Status) -> Callable[[F], F]:
        """Registers a listener, which gets the ``Run`` each time that one reaches one of these statuses."""
        statuses = dict.fromkeys(map(parse_status, (status, *more)))

        def register(listener: F) -> F:
            for each in statuses:
                self._services.registry.add_listener(each, listener)
            return listener

        return register

    def carry(self, variable: ContextVar[T]) -> ContextVar[T]:
        """Stores the variable's JSON value with each one-off event, and sets it in that event's runs."""
        self._services.registry.surroundings.carry(variable)
        return variable

    def around(self, generator: A) -> A:
        """Registers a generator, plain or async, that gets the run and yields while its callbacks are called."""
        self._services.registry.surroundings.add_around(generator)
        return generator

    def add_schedule(self, name: str, interval: Duration) -> None:
        """Names an interval for ``every=``."""
        self._services.registry.add_schedule(name, interval)

    def schedule(
        self,
        hook: str | Function | Call,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        if_exists: IfExists = "keep",
        connection: Any = None,
        **options: Unpack[EventOptions],
    ) -> Event:
        """Stores an event: in a transaction of its own, or as part of the one on ``connection``."""
        check_options(options, EventOptions, also=("args", "kwargs", "if_exists", "connection"))
        request = self._services.requests.one(hook, args, kwargs, if_exists=if_exists, **options)
        return self._services.scheduling.schedule(request, if_exists, connection)

    def schedule_many(
        self,
        hook: str | Function,
        events: Iterable[EventSpec],
        *,
        then: str | Function | Call | None = None,
        if_exists: IfExists = "keep",
        connection: Any = None,
    ) -> int:
        """Stores all of the events or none; each is a dict of ``schedule``'s arguments. Returns how many.

        ``then`` is scheduled once, when every one of them has ended.
        """
        services = self._services
        name, summary = services.registry.name_of(hook), None if then is None else services.requests.summary(then)
        requests = services.requests.many(name, events, if_exists, one_offs_only=then is not None)
        return services.scheduling.schedule_many(name, requests, if_exists, summary, connection)

    def cancel(
        self, hook: str | Function, *, key: str = _ALL, args: Sequence[Any] = _ALL, connection: Any = None
    ) -> int:
        """Removes the hook's pending events that match, or all of them, and returns how many."""
        matching = None if _chosen(args, "args") is None else plain_args(args)
        return self._services.scheduling.cancel(hook, key=_chosen(key, "key"), args=matching, connection=connection)

    async def aschedule(
        self,
        hook: str | Function | Call,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        if_exists: IfExists = "keep",
        connection: Any = None,
        **options: Unpack[EventOptions],
    ) -> Event:
        """``schedule`` without blocking the event loop; ``connection`` may be asynchronous."""
        return await _off_loop(
            lambda lent: self.schedule(hook, args, kwargs, if_exists=if_exists, connection=lent, **options), connection
        )

    async def aschedule_many(
        self,
        hook: str | Function,
        events: Iterable[EventSpec],
        *,
        then: str | Function | Call | None = None,
        if_exists: IfExists = "keep",
        connection: Any = None,
    ) -> int:
        """``schedule_many`` without blocking the event loop; ``connection`` may be asynchronous."""
        return await _off_loop(
            lambda lent: self.schedule_many(hook, events, then=then, if_exists=if_exists, connection=lent), connection
        )

    async def acancel(self, hook: str | Function, *, connection: Any = None, **options: Any) -> int:
        """``cancel`` without blocking the event loop; ``connection`` may be asynchronous."""
        return await _off_loop(lambda lent: self.cancel(hook, connection=lent, **options), connection)

    def events(
        self,
        hook: str | Function | None = None,
        *,
        key: str | None = None,
        args: Sequence[Any] | None = None,
        due_by: Instant | None = None,
        limit: int | None = None,
    ) -> list[Event]:
        """Pending events by due time."""
        if args is not None:
            args = plain_args(args)
            if hook is None:
                raise InvalidInput("args= needs a hook")
        found = self._services.store.events.find(
            None if hook is None else self._services.scheduling.adopted(hook),
            key=None if key is None else check_name(key, "key"),
            args=args,
            due_by=None if due_by is None else parse_instant(due_by, "due_by"),
        )
        return list(islice(found, None if limit is None else check_count(limit, "limit", 0)))

    def runs(
        self,
        hook: str | Function | None = None,
        *,
        status: Status | None = None,
        event: Event | int | str | None = None,
        key: str | None = None,
        limit: int | None = 100,
    ) -> list[Run]:
        """Runs, newest first."""
        limit = None if limit is None else check_count(limit, "limit", 0)
        wanted = RunFilter(
            None if hook is None else self._services.scheduling.adopted(hook),
            () if status is None else [parse_status(status)],
            key=None if key is None else check_name(key, "key"),
            event=None if event is None else self._services.following.first_id(event_id_of(event)),
        )
        return list(islice(self._services.store.runs.find(wanted, limit), limit))

    def outcome(self, event: Event | int | str, *, wait: Duration = 0) -> Run | None:
        """A one-off event's last run, once no attempt remains; None until then. It waits up to ``wait`` for that."""
        return self._services.following.outcome(event_id_of(event), _seconds(wait, "wait"))

    async def aoutcome(self, event: Event | int | str, *, wait: Duration = 0) -> Run | None:
        """``outcome`` without blocking the event loop."""
        return await self._services.following.aoutcome(event_id_of(event), _seconds(wait, "wait"))

    def cancel_run(self, run_id: int) -> bool:
        """Asks a run on any host to stop. It ends as ``cancelled`` and is not retried. False if it had ended."""
        return self._services.following.cancel_run(run_id)

    def get_run(self, run_id: int) -> Run | None:
        """None if there is no such run, or it has been pruned."""
        return self._services.store.runs.get(run_id)

    def retry(self, run_id: int, restart: bool = False) -> Event:
        """Makes the next attempt at a finished run's occurrence due now. ``restart`` drops its checkpoint."""
        return Retries(self._services.store).retry(run_id, restart=check_flag(restart, "restart"))

    def pause(self, hook: str | Function, *, key: str = _ALL) -> None:
        """On every host, no event of the hook, or none with this key, starts until ``resume``. They stay due."""
        self._services.scheduling.set_paused(hook, _chosen(key, "key"), True)

    def resume(self, hook: str | Function, *, key: str = _ALL) -> None:
        """Ends the hook's pause, or this key's."""
        self._services.scheduling.set_paused(hook, _chosen(key, "key"), False)

    def health(self) -> Health:
        """What is wrong, and what to do about it. It changes nothing and runs no job."""
        from scheduler.operations.health import check_health

        services = self._services
        return check_health(services.store, services.registry, services.settings)

    def run_due(
        self, *, hooks: Hooks | None = None, queues: Queues | None = None, budget: Duration | None = None
    ) -> Summary:
        """Runs what is due now and not busy elsewhere, and waits for it. A job's exception is recorded.

        With a ``budget`` it also runs what comes due meanwhile, and starts nothing once that time is spent.
        """
        only = parse_filter(self._services.registry, hooks, queues)
        seconds = None if budget is None else _seconds(budget, "budget")
        self._services.dispatcher.open()
        return self._services.dispatcher.run_due(only=only, budget=seconds)

    def start(self, interval: Duration = 1) -> None:
        """Makes a pass at this interval, in the background of this process, which finishes its runs before it ends."""
        this_worker().start(self._services, parse_duration(interval, "interval") / SECOND)

    def stop(self, timeout: Duration | None = None) -> bool:
        """Stops claiming, and waits for the runs in progress. False if they outlast ``timeout``."""
        return self._services.stop(None if timeout is None else _seconds(timeout, "timeout"))

    def close(self, timeout: Duration | None = 5) -> None:
        """``stop``, and close the idle connections."""
        self._services.close(None if timeout is None else _seconds(timeout, "timeout"))
        this_worker().forget(self._services)

    def lock(self, name: str | Function, *, wait: Duration = 0) -> AbstractContextManager[Guarded]:
        """The guard around a block; raises LockBusy. A hook's name keeps that hook out."""
        return self._services.exclusion.lock(self._services.registry.name_of(name), _seconds(wait, "wait"))

    def exclusive(
        self, name: str, *, once_per: Duration | None = None
    ) -> Callable[[Callable[P, Any]], Callable[P, Any]]:
        """The guard around a function that something else schedules. A skipped call returns None."""
        name = check_name(name, "lock name")
        period = None if once_per is None else parse_duration(once_per, "once_per")
        return lambda function: guard_function(
            function, lambda stack: self._services.exclusion.enter(stack, name, period)
        )

    def _parse_policies(self, given: Mapping[str, Any], known: type) -> dict[str, Any]:
        check_options(given, known, "policy")
        others = dict(given)
        if (alert := given.get("on_failure")) is not None:
            others["on_failure"] = self._services.registry.name_of(alert)
        repetition = {name: others.pop(name, None) for name in Repetition.__annotations__}
        return parse_policies(schedule=self._services.requests.recurrence(**repetition), **others)


async def _off_loop(call: Callable[[Any], T], connection: Any) -> T:
    from scheduler.execution.event_loops import off_loop  # Late, since it imports asyncio.

    return await off_loop(call, connection)


def _chosen(value: Any, name: str) -> Any:
    if value is None:
        raise InvalidInput(f"{name}=None would match every event of the hook: leave {name}= out if you mean that")
    return None if value is _ALL else value


def _seconds(duration: Duration, name: str) -> float:
    return parse_duration(duration, name, allow_zero=True) / SECOND


def services_of(cron: Scheduler) -> Services:
    """How the command line, the web app and the integrations reach the parts behind a Scheduler. Not public."""
    return cron._services


def set_services(cron: Scheduler, services: Services) -> None:
    """Puts other parts behind a Scheduler, as a framework or the test kit does. The old ones stay open. Not public."""
    cron._services = services


def reconfigured(services: Services, **changes: Any) -> Services:
    """New parts for the same hooks, with some of the Scheduler's arguments changed. Not public."""
    return Services(services.registry, **{**services.options, **changes})
