"""Findings about the lock: whether it works, tried under a name that no hook has, and whether all triggers share it."""

import os
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from scheduler.domain.model import Finding
from scheduler.errors import ConfigurationError, LockUnavailable, StoreUnavailable
from scheduler.locks import Lock
from scheduler.locks.base import LeaseOnly
from scheduler.locks.file import FileLock
from scheduler.locks.server import ServerLock


def probe_lock(lock: Lock, ttl: float) -> list[Finding]:
    if isinstance(lock, LeaseOnly):
        return []
    try:
        if isinstance(lock, FileLock) and (unusable := lock.unusable_files()):
            message = f"This account may not use the lock file {unusable[0]}, so the hook that has it cannot start."
            advice = f"Give {lock.folder} and its files the owner and permissions of the store, as with chown -R."
            return [Finding("lock_unreachable", None, "error", message, advice)]
        with _leaving_no_files(lock) as tried:
            fault = _fault_of(tried, f"hookcron-check-{secrets.token_hex(8)}", ttl)
    except (LockUnavailable, StoreUnavailable, OSError) as error:
        advice = "No hook can start without it. Check that the lock's service is up, or that its folder is writable."
        return [Finding("lock_unreachable", None, "error", f"The lock failed: {error}", advice)]
    except ConfigurationError as error:
        return [misconfigured(error)]
    advice = 'Point lock= at a single server, with no pooler or balancer in between, or set lock="lease".'
    return [Finding("misconfigured", None, "error", f"The lock {fault}.", advice)] if fault else []


def lock_findings(last_used: Mapping[str, int], since: int) -> Iterator[Finding]:
    """``last_used`` gives the last pass of a trigger with each kind of lock."""
    if len(kinds := sorted(kind for kind, at in last_used.items() if at >= since)) > 1:
        message = f"Triggers use different locks: {'; '.join(kinds)}. Only the lease keeps their runs apart."
        advice = "Give every process the same lock=, lock_namespace= and lock_names=. After a deploy, this clears."
        yield Finding("locks_differ", None, "warning", message, advice)


def misconfigured(error: ConfigurationError) -> Finding:
    return Finding("misconfigured", None, "error", str(error), "No hook can run until this is put right.")


def _fault_of(lock: Lock, name: str, ttl: float) -> str | None:
    rival = lock
    if isinstance(lock, ServerLock):  # On one connection the refusal would be our own, not the server's.
        lock, rival = lock.on_another_connection(), lock.on_another_connection()
    held = lock.acquire(name, ttl)
    if held is None:
        return "refused a name that nobody holds"
    try:
        if (second := rival.acquire(name, ttl)) is not None:
            second.release()
            return "admitted two holders at once"
        return None if held.renew() else "was lost at once"
    finally:
        held.release()


@contextmanager
def _leaving_no_files(lock: Lock) -> Iterator[Lock]:
    """A file lock keeps its files, so it is tried in a temporary folder beside the real ones."""
    if not isinstance(lock, FileLock):
        yield lock
        return
    parent = lock.folder if os.path.exists(lock.folder) else os.path.dirname(lock.folder)
    with tempfile.TemporaryDirectory(prefix="hookcron-check-", dir=parent) as folder:
        yield FileLock(os.path.join(folder, "probe"), "")
