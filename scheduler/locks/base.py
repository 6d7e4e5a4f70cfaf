"""The interface that every kind of lock implements."""

from abc import ABC, abstractmethod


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
