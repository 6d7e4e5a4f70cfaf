"""The exit statuses, which docs/command-line.md lists."""

from enum import IntEnum

import click

from scheduler.domain.model import Summary
from scheduler.errors import LockBusy, LockUnavailable, SchedulerError, StoreUnavailable


class Exit(IntEnum):
    OK = 0
    FAILED = 1  # a run did not succeed, or check found a problem
    USAGE = 2  # bad input or set-up; click's own status for it
    UNAVAILABLE = 3  # the store or the lock service
    STUCK = 4
    BUSY = 75  # EX_TEMPFAIL
    TIMED_OUT = 124  # as timeout(1)

    @classmethod
    def of(cls, error: SchedulerError) -> "Exit":
        if isinstance(error, StoreUnavailable | LockUnavailable):
            return cls.UNAVAILABLE
        return cls.BUSY if isinstance(error, LockBusy) else cls.USAGE

    @classmethod
    def after(cls, summary: Summary) -> "Exit":
        if summary.stuck:
            return cls.STUCK
        if summary.errors:
            return cls.UNAVAILABLE
        return cls.FAILED if summary.failed or summary.timed_out else cls.OK


def fail(message: str, status: Exit = Exit.USAGE) -> click.ClickException:
    error = click.ClickException(message)
    vars(error)["exit_code"] = int(status)
    return error
