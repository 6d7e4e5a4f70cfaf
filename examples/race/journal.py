"""A record that the jobs keep themselves, so that the verdict does not rest on the store's word."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from scheduler import current_run


class Entry(NamedTuple):
    step: str  # "start" or "end"
    run_id: int
    hook: str
    occurrence: str
    trigger: str
    pid: int


def note_start(*args):
    _note("start")


def note_end(*args):
    _note("end")


def _note(step):
    run = current_run()
    entry = Entry(step, run.id, run.hook, _occurrence(run), os.environ["RACE_TRIGGER"], os.getpid())
    path = os.environ["RACE_JOURNAL"]
    # The order of the lines is the order of events, with no clock involved. On Windows, appends need a lock for that.
    with FileLock(f"{path}.lock", poll_interval=0.001), open(path, "a") as journal:
        journal.write(json.dumps(entry) + "\n")


def _occurrence(run):
    return f"{run.hook} {run.args} {run.due_at.isoformat()}"


def read(path: Path):
    return [Entry(*json.loads(line)) for line in path.read_text().splitlines()]


def from_store(runs):
    """The store's account of the same runs, in the same form."""
    steps = [(run.started_at, run.id, 0, run) for run in runs]
    steps += [(run.finished_at, run.id, 1, run) for run in runs if run.finished_at]
    return [
        Entry("end" if ended else "start", run.id, run.hook, _occurrence(run), "", run.pid)
        for _, _, ended, run in sorted(steps)
    ]


def count_repeats(entries):
    """Starts of an occurrence beyond its first."""
    starts = [entry.occurrence for entry in entries if entry.step == "start"]
    return len(starts) - len(set(starts))


def count_overlaps(entries):
    """Starts of a hook while it was running."""
    running, overlaps = Counter(), 0
    for entry in entries:
        overlaps += entry.step == "start" and running[entry.hook] > 0
        running[entry.hook] += 1 if entry.step == "start" else -1
    return overlaps
