"""The finding that the store has lost commits."""

from collections.abc import Iterator

from scheduler.domain.model import Finding
from scheduler.domain.times import DAY, describe_duration


def rewind_findings(seen_at: int | None, now: int) -> Iterator[Finding]:
    if seen_at is not None and now - seen_at < DAY:
        message = (
            f"The store went back in time: {describe_duration(max(0, now - seen_at))} ago, "
            "a worker found that a run which it had started was no longer recorded."
        )
        advice = (
            "After a failover or a restore, events may have run twice or overlapped, and new ones may be missing. "
            "Check the work of that time. Synchronous replication prevents this in a failover."
        )
        yield Finding("went_back", None, "warning", message, advice)
