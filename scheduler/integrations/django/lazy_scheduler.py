"""A Scheduler that can be imported before Django's settings are known, and follows them when they change."""

from collections.abc import Callable

from scheduler.app import Scheduler
from scheduler.services import Services


class LazyScheduler(Scheduler):
    """At each use, ``choose`` is given the current parts (None at first) and returns those to use. Not public."""

    def __init__(self, choose: Callable[[Services | None], Services]) -> None:
        self._choose = choose
        self._current: Services | None = None

    @property
    def _services(self) -> Services:
        current = self._current
        if (chosen := self._choose(current)) is not current:
            self._current = chosen
        return chosen

    @_services.setter
    def _services(self, services: Services) -> None:
        self._current = services
