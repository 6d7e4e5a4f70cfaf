"""All that is used of Django and asgiref beyond their documented API. The tests try each on Django 5.2 and 6."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from asgiref.sync import SyncToAsync, ThreadSensitiveContext
from django.db.backends.signals import connection_created


def has_test_environment() -> bool:
    """Whether ``setup_test_environment()`` is in force. ``mail.outbox`` is no sign: a live site can have one too."""
    return hasattr(getattr(sys.modules.get("django.test.utils"), "_TestState", None), "saved_data")


def has_own_atomic_block(database: Any) -> bool:
    """Whether an ``atomic()`` block is open, other than those that a TestCase puts around its tests."""
    return any(not block._from_testcase for block in database.atomic_blocks)


def can_be_paged(queryset: Any) -> bool:
    """Whether its rows are models, and it can be filtered and put in another order."""
    query = queryset.query
    return queryset._fields is None and not (query.is_sliced or query.combinator or query.distinct_fields)


def in_order_of_primary_key(queryset: Any) -> Any:
    """``reverse()`` outlasts ``order_by``."""
    return (queryset if queryset.query.standard_ordering else queryset.reverse()).order_by("pk")


def reset_postgresql_session(database: Any) -> bool:
    """Makes the session as it is just after connecting. False if that failed, as it does inside a transaction."""
    database.execute_wrappers.clear()
    try:
        with database.connection.cursor() as cursor:
            cursor.execute("DISCARD ALL")
        database.init_connection_state()
        connection_created.send(sender=type(database), connection=database)
    except Exception:  # A receiver's too: the next run meets it when it connects.
        return False
    return True


@contextmanager
def own_sync_thread(clean_up: Callable[[], object]) -> Iterator[None]:
    """Gives ``sync_to_async`` a thread for this block, as Django does for a request. ``clean_up`` is its last call.

    asgiref's own way, ``async with ThreadSensitiveContext()``, needs a coroutine and has no place for that call.
    """
    scope = ThreadSensitiveContext()
    token = SyncToAsync.thread_sensitive_context.set(scope)
    try:
        yield
    finally:
        SyncToAsync.thread_sensitive_context.reset(token)
        if (thread := SyncToAsync.context_to_thread_executor.pop(scope, None)) is not None:
            with suppress(RuntimeError):  # The interpreter is shutting down.
                thread.submit(clean_up)
            # A cancelled callback may have left a call running there, which the guard must outlast.
            thread.shutdown()
