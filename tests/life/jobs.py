"""A callback that a test steers, and ways to move through time."""

from datetime import UTC, datetime

from scheduler import current_run


class Job:
    """Raises ``error`` while that is set, after storing ``checkpoint`` if that is."""

    def __init__(self, error=None, checkpoint=None):
        self.error, self.checkpoint = error, checkpoint
        self.done, self.resumed_from, self.periods = [], [], []

    def __call__(self, *args):
        run = current_run()
        self.resumed_from.append(run.last_checkpoint)
        if self.checkpoint is not None:
            run.checkpoint(self.checkpoint)
        if self.error is not None:
            raise self.error
        self.done.append(args)
        self.periods.append(run.scheduled_for)


def july(day, hour=0, minute=0, second=0):
    return datetime(2031, 7, day, hour, minute, second, tzinfo=UTC)


def passes(cron, clock, count, seconds):
    for _ in range(count):
        clock.advance(seconds)
        cron.run_due()


def alerts(cron):
    """The runs that the hook "alert" has been scheduled for. No process has that hook."""
    return [event.args[0] for event in cron.events("alert")]


def kinds(cron):
    return {finding.kind for finding in cron.health().findings} - {"unknown_hook"}
