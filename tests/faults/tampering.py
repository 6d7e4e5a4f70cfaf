"""What a worker does to the scheduler's own methods: watch them, halt in them, or take a safeguard out."""

import functools
import os
import signal
import threading
import time

from scheduler.dispatch.dispatcher import Dispatcher
from scheduler.guard import liveness
from scheduler.guard.guard import Guard
from scheduler.guard.holder import Holder
from scheduler.locks.base import LeaseOnly
from scheduler.locks.server import ServerLock
from scheduler.store import claim_statements
from scheduler.store.claim_conditions import ClaimConditions
from scheduler.store.claims import Claims
from scheduler.store.connection import forks
from scheduler.store.connection.watchdog import Watchdog
from scheduler.store.held_names import HeldNames
from scheduler.store.leases import Leases
from scheduler.store.runs import Runs


def around(owner, name):
    """The decorated function takes the method's place, and gets the real one as its first argument."""

    def install(wrapper):
        real = getattr(owner, name)
        setattr(owner, name, functools.wraps(real)(lambda *args, **kwargs: wrapper(real, *args, **kwargs)))

    return install


def watch(journal):
    """A holder on a starved machine may really fall silent, so silence is measured and never assumed."""

    def beat(real, leases, session, keys, *rest, **terms):
        asked = time.monotonic()
        granted = real(leases, session, keys, *rest, **terms)
        for token in granted:
            journal.note("beat", at=asked, token=token, lease=rest[-1] / 1e6)
        return granted

    around(Leases, "take")(beat)
    around(Leases, "renew")(beat)

    @around(Watchdog, "_shut_down_socket")
    def _(real, *args):
        journal.note("lock_at_risk")
        real(*args)

    looked = threading.local()

    @around(Dispatcher, "_find_due")
    def _(real, *args):
        looked.at = time.monotonic()
        return real(*args)

    @around(Dispatcher, "_make_pass")
    def _(real, *args, **kwargs):
        real(*args, **kwargs)
        journal.note("pass", at=looked.at)

    @around(Leases, "await_claims")
    def _(real, *args):
        journal.note("asking")
        real(*args)

    @around(Guard, "challenge")
    def _(real, guard, lease):
        crashed = real(guard, lease)
        journal.note("challenge", ripe=not lease.grace_left(guard._grace))
        return crashed


# For each step: the method, whether to halt before it, and which calls count (given their arguments and result).
STEPS = {
    "after the lock": (Leases, "take", True, lambda args, result: True),
    "after the lease": (Holder, "take", False, lambda args, result: result),
    "before the claim": (Claims, "finish_and_claim", True, lambda args, result: args[3]),
    "inside the claim": (Claims, "_move_recurring", False, lambda args, result: args[2]),
    "after the claim": (Claims, "finish_and_claim", False, lambda args, result: result.started),
    "before the finish": (Claims, "finish_and_claim", True, lambda args, result: args[2]),
    "before the release": (Leases, "release", True, lambda args, result: True),
    "inside a takeover": (Runs, "abandon", False, lambda args, result: result),
}


def halt_at(step, halt):
    """Calls `halt` the first time that this process comes to the step."""
    owner, name, before, counts = STEPS[step]
    first = threading.Lock()

    @around(owner, name)
    def _(real, *args, **kwargs):
        if before and counts(args, None) and first.acquire(blocking=False):
            halt()
        result = real(*args, **kwargs)
        if not before and counts(args, result) and first.acquire(blocking=False):
            halt()
        return result


def die(journal):
    journal.note("killed")
    os.kill(os.getpid(), signal.SIGKILL)


def shift_clock(seconds):
    """The monotonic clock stays, as it does on a host whose time is wrong."""
    real = time.time_ns
    time.time_ns = lambda: real() + seconds * 10**9
    time.time = lambda: time.time_ns() / 1e9


def _remove_condition():
    assert "AND e.revision = :revision" in claim_statements._START
    claim_statements._START = claim_statements._START.replace("AND e.revision = :revision", "")
    ClaimConditions._with_idle_origins = lambda self, session, claims, ending: claims  # It compares the revision too.


def _remove_lock():
    around(Holder, "__init__")(lambda real, holder, store, lock, *rest: real(holder, store, LeaseOnly(), *rest))


def _remove_lease():
    # Each process has a lease of its own, which keeps nobody out. The lock keeps the name that all share.
    around(Holder, "take")(lambda real, holder, name, *rest: real(holder, f"{name}@{os.getpid()}", *rest))
    around(ServerLock, "acquire")(lambda real, lock, name, ttl: real(lock, name.split("@")[0], ttl))


def _remove_grace():
    Guard._grace_of = lambda guard, lease: 0


def _remove_same_kernel():
    liveness.kernel_id = lambda: "another boot"


def _remove_names():
    HeldNames.add = lambda *args: None


def _remove_rate():
    ClaimConditions._within_rates = lambda self, session, claims: (claims, [])


def _remove_background():
    Dispatcher.trigger = lambda dispatcher, *args, **kwargs: bool(dispatcher.run_due())


REMOVALS = {
    "condition": _remove_condition,
    "lock": _remove_lock,
    "lease": _remove_lease,
    "grace": _remove_grace,
    "same kernel": _remove_same_kernel,
    "names": _remove_names,
    "rate": _remove_rate,
    "background": _remove_background,
}


def skip_fork_handlers():
    """As uWSGI does."""
    forks._pools.clear()
