"""No lock at all: the lease alone guards a run. For poolers and Galera."""

from scheduler.locks.base import HeldLock, Lock


class LeaseOnly(Lock, HeldLock):
    def acquire(self, name: str, ttl: float) -> HeldLock:
        return self

    def renew(self) -> bool:
        return True

    def release(self) -> None:
        pass
