"""Shorthand for writing instants and walking a recurrence."""

from datetime import datetime

from hypothesis import settings

from scheduler.domain.times import to_micros

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
ZONES = ["UTC", "Europe/Paris", "America/New_York", "America/Santiago", "Australia/Lord_Howe"]


def at(text):
    return to_micros(datetime.fromisoformat(text))


def upcoming(recurrence, after, count):
    found = []
    while len(found) < count and (after := recurrence.following(after, after)) is not None:
        found.append(after)
    return found
