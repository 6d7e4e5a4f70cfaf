"""How a callback says "not now", or "never"."""

from datetime import timedelta

from scheduler.domain.times import Duration, parse_duration, spell_duration


class Snooze(Exception):
    """Raise it in a callback: the run ends as ``snoozed``, and the same attempt is due after ``duration``."""

    def __init__(self, duration: Duration) -> None:
        self.duration = timedelta(microseconds=parse_duration(duration, "duration", allow_zero=True))
        super().__init__(self.duration)

    def __str__(self) -> str:
        return f"snoozed for {spell_duration(self.duration // timedelta(microseconds=1))}"


class GiveUp(Exception):
    """Raise it in a callback: the run fails, and is not retried. ``on_failure`` fires, and a schedule goes on."""

    def __init__(self, reason: str = "") -> None:
        super().__init__(reason)
