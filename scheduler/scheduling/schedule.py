"""Scheduling, cancelling and pausing, each in the right transaction: a caller's, a framework's or one of our own."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from scheduler.domain.arguments import dump_arguments
from scheduler.domain.model import Event, IfExists
from scheduler.domain.names import check_name
from scheduler.domain.registry import Function, Registry
from scheduler.scheduling.renames import Renames
from scheduler.scheduling.requests import Request
from scheduler.scheduling.writes import Deferred, Writes
from scheduler.store import Store
from scheduler.store.connection.session import Session
from scheduler.store.events import NewEvent

T = TypeVar("T")


class Scheduling:
    def __init__(self, store: Store, registry: Registry, writes: Writes) -> None:
        self._store = store
        self._registry = registry
        self._writes = writes

    def schedule(self, request: Request, if_exists: IfExists, connection: Any) -> Event:
        keyed, known = request.new.event_key is not None, self._registry.hooks.get(request.new.hook)

        def add(session: Session) -> Event:
            now = self._store.now(session) if keyed or request.at is None else 0
            return self._writes.add(session, request.resolve(now), if_exists)

        def add_new() -> Event | None:
            self._store.ready()
            insert = partial(self._store.saves.add_new, new=request.new, resolve=request.resolve)
            return self._store.database.write(insert, one_statement=True)

        shortcut = None if keyed and known is not None and known.formerly else add_new
        defer = partial(self._writes.defer_add, request, if_exists)
        return self._write(add, connection, defer, order_matters=keyed, shortcut=shortcut)

    def schedule_many(
        self, name: str, requests: list[Request], if_exists: IfExists, summary: NewEvent | None, connection: Any
    ) -> int:
        def add(session: Session) -> int:
            return self._writes.add_many(session, name, self._writes.resolve(session, requests), if_exists, summary)

        defer = partial(self._writes.defer_add_many, name, requests, if_exists, summary)
        return self._write(add, connection, defer, order_matters=any(each.new.event_key for each in requests))

    def cancel(self, hook: str | Function, *, key: str | None, args: Sequence[Any] | None, connection: Any) -> int:
        name = self._registry.name_of(hook)
        key = None if key is None else check_name(key, "key")
        if args is not None:
            dump_arguments(args)
            args = copy.deepcopy(args)  # The write may come after the caller has changed them.
        defer = partial(self._writes.defer_cancel, name, key, args)
        return self._write(lambda session: self._writes.cancel(session, name, key, args), connection, defer)

    def set_paused(self, hook: str | Function, key: str | None, paused: bool) -> None:
        name, key = self.adopted(hook), None if key is None else check_name(key, "key")
        self._store.write(lambda session: self._store.hooks.set_paused(session, name, key, paused))

    def adopted(self, hook: str | Function) -> str:
        """The hook's name, once what is stored under its old names is its own."""
        name = self._registry.name_of(hook)
        if name in self._registry.hooks:
            Renames(self._store).adopt([self._registry.hooks[name]])
        return name

    def _write(
        self,
        work: Callable[[Session], T],
        connection: Any,
        defer: Callable[[], tuple[Deferred, T]],
        *,
        order_matters: bool = True,
        shortcut: Callable[[], T | None] | None = None,
    ) -> T:
        """Given no connection, it joins the framework's transaction if that is on the store's database.

        If it is elsewhere, ``defer`` gives the write to make once it commits, and what to return meanwhile.
        ``shortcut`` is tried before a transaction of our own, and returns None if it takes one.
        """
        transaction = self._registry.framework_transaction() if connection is None else None
        if transaction is None:
            if order_matters and connection is None:  # It must not overtake a deferred write that has committed.
                self._registry.move_outboxes()
            done = shortcut() if shortcut is not None and connection is None else None
            return self._store.write(work, connection) if done is None else done
        with transaction.lend() as lent:
            if lent is not None and (session := self._store.borrow(lent)) is not None:
                return self._store.write_in(session, work)
        write, answer = defer()
        transaction.defer(write)
        return answer
