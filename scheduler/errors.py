"""Every error that hookcron raises on purpose."""


class SchedulerError(Exception):
    """The base of hookcron's errors."""


class InvalidInput(SchedulerError, ValueError):
    """A value was refused, and nothing was stored."""


class ConfigurationError(SchedulerError):
    """The scheduler cannot work as it is set up; the message names the fix."""


class StoreUnavailable(SchedulerError):
    """The store could not be reached, or refused a statement."""


class LockUnavailable(SchedulerError):
    """The lock service is down, slow or gave an unexpected answer."""


class LockBusy(SchedulerError):
    """Someone else holds the guard."""


class EventExists(SchedulerError):
    """A pending event has this key, and ``if_exists`` was ``"error"``."""


class RunDisplaced(SchedulerError):
    """The guard has passed to another holder, so this one must not write."""


class NotInRun(SchedulerError, LookupError):
    """``current_run()`` was called outside a callback."""
