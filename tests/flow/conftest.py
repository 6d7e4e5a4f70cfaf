import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest


class Holder:
    """A callback that stays in its run until the test leaves `running`."""

    def __init__(self):
        self._entered, self._released = threading.Semaphore(0), threading.Event()

    def __call__(self, *args):
        self._entered.release()
        assert self._released.wait(120)

    @contextmanager
    def running(self, cron, runs=1, **only):
        with ThreadPoolExecutor(1) as pool:
            trigger = pool.submit(cron.run_due, **only)
            try:
                assert all(self._entered.acquire(timeout=30) for _ in range(runs))
                yield
            finally:
                self._released.set()
            trigger.result(60)


@pytest.fixture
def holder():
    return Holder()
