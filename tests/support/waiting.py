"""Waiting on a condition instead of sleeping."""

import time

# Timings for a scheduler in a test. Its lease outlasts any stall of a busy machine: a test of leases sets its own.
TIMINGS = {"lease": 60, "heartbeat": 0.2, "grace": 0.5}


def wait_until(condition, timeout=30, message="the condition never held", *, interval=0.02):
    """Poll `condition` and return its first truthy value. A callable `message` is called on failure."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited {timeout} s: {message() if callable(message) else message}")
        time.sleep(interval)
    return value
