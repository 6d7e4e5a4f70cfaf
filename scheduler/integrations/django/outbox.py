"""The outbox: writes for a store in another database, kept in the site's own so that they commit with its rows.

They are moved to the store just after the commit. If the process dies first, the next pass on any host moves them. The
store remembers which it has taken, so a write that is moved twice is still made once.
"""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from django.apps import apps
from django.core.exceptions import SynchronousOnlyOperation
from django.db import Error, connections

from scheduler.errors import ConfigurationError, SchedulerError, StoreUnavailable
from scheduler.services import Services
from scheduler.store.connection.session import Refused
from scheduler.system.logs import QuietLog

# The store notes each alias that has had a write for it, so that passes leave replicas and other databases alone.
_ALIASES = "django_outbox"
_BATCH = 100

_noted: set[tuple[str, str]] = set()
_quiet = QuietLog()


def add(services: Services, database: Any, write: Mapping[str, Any]) -> None:
    """As part of the transaction that is open on ``database``."""
    store, alias, entries = services.store, database.alias, _entries(database.alias)
    if ((store_id := store.ready()), alias) not in _noted:
        if entries.model._meta.db_table not in database.introspection.table_names():
            raise ConfigurationError(
                f"nothing was scheduled or cancelled, since the database {alias!r} has no table hookcron_outbox: "
                f"run manage.py migrate hookcron --database {alias}"
            )
        store.write(lambda session: store.shared_values.lock(session, _ALIASES, alias))
        _noted.add((store_id, alias))
    entries.bulk_create([entries.model(store_id=store_id, write=json.dumps(write))])  # It sends no signals.


def move(services: Services, alias: str) -> None:
    """All that is committed, oldest first. What cannot be moved now stays, so it never fails the caller."""
    with _left_for_later(alias):
        entries, after = _entries(alias).filter(store_id=services.store.ready()), 0
        while batch := list(entries.filter(id__gt=after).order_by("id")[:_BATCH]):
            entries.filter(id__in=[entry.id for entry in _make(services, batch)]).delete()
            if len(batch) < _BATCH:
                return
            after = batch[-1].id


def move_leftovers(services: Services) -> None:
    """What a process that died, or could not reach the store, has left in any outbox."""
    store, aliases = services.store, []
    with suppress(SchedulerError):  # The caller needs the store next, and reports it.
        aliases = list(store.read(lambda session: store.shared_values.read(session, _ALIASES)))
    for alias in aliases:
        if alias not in connections:
            continue  # It is another site's, or has been removed.
        try:
            _move_if_free(services, alias)
        except SynchronousOnlyOperation:  # The caller is on an event loop.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(_move_if_free, services, alias)


def _move_if_free(services: Services, alias: str) -> None:
    database: Any = connections[alias]
    was_open = database.connection is not None
    if was_open and not database.autocommit:
        return  # Its transaction would see entries that are not committed.
    with _left_for_later(alias):
        try:
            database.set_autocommit(True)
            move(services, alias)
        finally:
            if not was_open or database.errors_occurred:  # Only requests close a thread's connections.
                database.close()


def _make(services: Services, entries: Sequence[Any]) -> Sequence[Any]:
    """Returns those that the store has now. One that it will never take must not hold up the rest."""
    try:
        services.writes.make_deferred([json.loads(entry.write) for entry in entries])
    except Exception as error:
        if isinstance(error, StoreUnavailable) and not isinstance(error, Refused):
            raise
        if len(entries) > 1:
            return [made for entry in entries for made in _make(services, [entry])]
        message = "row %d of hookcron_outbox cannot be moved to the store, and stays until you delete it: %r"
        _quiet.log(entries[0].id, logging.ERROR, message, entries[0].id, error)
        return []
    return entries


@contextmanager
def _left_for_later(alias: str) -> Iterator[None]:
    try:
        yield
    except (Error, SchedulerError) as error:
        _quiet.log(alias, logging.WARNING, "the outbox of the database %r waits for a later pass: %s", alias, error)


def _entries(alias: str) -> Any:
    return apps.get_model("hookcron", "OutboxEntry").objects.using(alias)
