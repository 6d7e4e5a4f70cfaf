"""The interface that every kind of lock implements, and the time limit that the remote ones share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import TypeVar

from scheduler.errors import LockUnavailable
from scheduler.system.forks import start_thread

T = TypeVar("T")

TIMEOUT_SECONDS = 5  # For each call to a lock service, in total.


class HeldLock(ABC):
    @abstractmethod
    def renew(self) -> bool:
        """Extends the lock if it is still ours; False if it is not. Raises LockUnavailable if unsure."""

    @abstractmethod
    def release(self) -> None:
        """Frees the lock if it is still ours, and never another's. Raises LockUnavailable if unsure."""


class Lock(ABC):
    """Used from many threads, and after forks."""

    @abstractmethod
    def acquire(self, name: str, ttl: float) -> HeldLock | None:
        """Takes the lock without waiting; None if it is held, even by this process.

        A lock that expires lasts ``ttl`` seconds from each acquire or renew. A service that is down, slow or
        gives an unexpected answer raises LockUnavailable.
        """


class LeaseOnly(Lock, HeldLock):
    """No lock at all: the lease alone guards a run. For poolers and Galera."""

    def acquire(self, name: str, ttl: float) -> HeldLock:
        return self

    def renew(self) -> bool:
        return True

    def release(self) -> None:
        pass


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
