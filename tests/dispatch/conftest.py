import threading
from concurrent.futures import ThreadPoolExecutor

import pytest


class Latch:
    """A callback that stays in its run until the test lets it go."""

    def __init__(self):
        self.entered = threading.Semaphore(0)
        self.opened = threading.Event()

    def __call__(self, *args):
        self.entered.release()
        assert self.opened.wait(120)

    def wait(self, runs=1):
        assert all(self.entered.acquire(timeout=60) for _ in range(runs))


@pytest.fixture
def background(make_cron):
    with ThreadPoolExecutor(8) as pool:
        yield pool.submit


@pytest.fixture
def latch(background):
    latch = Latch()
    yield latch
    latch.opened.set()
