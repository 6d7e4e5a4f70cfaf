"""Workers of either release on one store, and what their journal shows."""

import json
from typing import NamedTuple

from tests.support.waiting import wait_until


class Line(NamedTuple):
    what: str
    job: str | None
    worker: str
    at: float


class Workers:
    """`folder` is the working directory of the releases' processes."""

    def __init__(self, folder, url, **settings):
        self._folder = folder
        self._url = url
        self._settings = json.dumps(settings)
        self._processes = {}

    def start(self, release, label, *flags, program="worker.py"):
        self._processes[label] = release.start(program, label, self._settings, *flags, HOOKCRON_URL=self._url)

    def lines(self, *kinds):
        journal = self._folder / "journal"
        whole = journal.read_text().split("\n")[:-1] if journal.exists() else []
        return [line for line in (Line(*json.loads(text)) for text in whole) if line.what in kinds]

    def wait_for(self, condition):
        wait_until(lambda: condition() or any(process.poll() is not None for process in self._processes.values()), 90)
        assert condition(), self.output()

    def stop(self, *labels):
        """These, or all."""
        for label in (labels := labels or list(self._processes)):
            (self._folder / f"stop-{label}").touch()
        assert [self._processes[label].wait(90) for label in labels] == [0] * len(labels), self.output()
        for label in labels:
            del self._processes[label]

    def output(self):
        return "".join(process.output() for process in self._processes.values())
