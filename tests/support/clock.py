"""A clock that moves only when told to."""


class Clock:
    def __init__(self, now=1_750_000_000):
        self._now = now

    def __call__(self):
        return self._now

    def set(self, now):
        self._now = now

    def advance(self, seconds):
        self._now += seconds
