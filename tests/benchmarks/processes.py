"""What a run pays for being a process: a command, an isolated callback, and a flood of output."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.measuring import databases, heading, interleave, python, ratio, row, seconds, spread
from tests.support.processes import ROOT

_APP = """
from scheduler import Scheduler
cron = Scheduler({url!r})
cron.command("command", ["true"])
cron.command("flood", ["head", "-c", "1000000000", "/dev/zero"])

@cron.hook(isolate=True)
def isolated(): pass
"""

_FLOOD = """
from tests.benchmarks.memory import peak_megabytes
from timed_app import cron
for hook in ("command", "flood"):
    before = peak_megabytes()
    cron.schedule(hook)
    assert cron.run_due().succeeded == 1
print(peak_megabytes() - before, (cron.runs()[0].finished_at - cron.runs()[0].started_at).total_seconds())
"""


def processes(stores, rounds):
    """A run is timed from the start of its pass to the end, so with its guard, claim and finish."""
    heading("Store", "What", "Bare, ms", "As a run, ms", "Ratio")
    for store in stores:
        with databases(store) as new, tempfile.TemporaryDirectory() as folder:
            Path(folder, "timed_app.py").write_text(_APP.format(url=new()))
            figures = _time_runs(folder, rounds)
            for what, title in (("command", "No-op command"), ("isolated", "No-op isolated run")):
                bare, run = figures[f"bare {what}"], figures[what]
                row(store, title, spread(bare, 1000), spread(run, 1000), ratio(run, bare))


def _time_runs(folder, rounds):
    sys.path.insert(0, folder)
    from timed_app import cron

    def run(hook, times):
        def once():
            cron.schedule(hook)
            return seconds(cron.run_due)

        return sum(once() for _ in range(times)) / times

    try:
        run("command", 1)
        importing = f"import sys; sys.path[:0] = {[folder, str(ROOT)]!r}; import timed_app"
        measures = {
            "bare command": lambda: seconds(lambda: subprocess.run(["true"], check=True), 5),
            "command": lambda: run("command", 5),
            "bare isolated": lambda: seconds(lambda: python("-c", importing)),
            "isolated": lambda: run("isolated", 1),
        }
        figures = interleave(rounds, measures)
        assert {each.status for each in cron.runs(limit=None)} == {"succeeded"}
        return figures
    finally:
        cron.close()
        sys.path.remove(folder)
        del sys.modules["timed_app"]


def output(stores, rounds):
    heading("Store", "1 GB of output: the worker's peak memory grows by, MB", "Seconds")
    for store in stores:
        with databases(store) as new, tempfile.TemporaryDirectory() as folder:
            Path(folder, "timed_app.py").write_text(_APP.format(url=new()))
            source = f"import sys; sys.path[:0] = {[folder, str(ROOT)]!r}\n{_FLOOD}"
            figures = [map(float, python("-c", source).split()) for _ in range(rounds)]
            row(store, *(spread(column) for column in zip(*figures, strict=True)))
