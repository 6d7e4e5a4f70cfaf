"""A total timeout for each call to a lock service."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import TypeVar

from scheduler.errors import LockUnavailable
from scheduler.system.forks import start_thread

T = TypeVar("T")

TIMEOUT_SECONDS = 5


def answer_in_time(label: str, call: Callable[[], T], if_late: Callable[[T], None] | None = None) -> Future[T]:
    """The finished call. ``if_late`` gets a result that comes after we gave up.

    It runs in a thread, since a socket's timeout covers neither a name's lookup nor an answer that trickles in.
    """
    answer: Future[T] = Future()

    def work() -> None:
        try:
            answer.set_result(call())
        except Exception as error:
            answer.set_exception(error)

    def tidy(late: Future[T]) -> None:
        with suppress(Exception):  # A lock that is not released expires.
            if if_late is not None:
                if_late(late.result())

    try:
        start_thread("lock", work)
    except RuntimeError:  # The interpreter is shutting down.
        work()
    if not wait([answer], TIMEOUT_SECONDS).done:
        answer.add_done_callback(tidy)
        raise LockUnavailable(f"the lock service at {label} gave no answer within {TIMEOUT_SECONDS} s")
    return answer
