"""A fleet of the last release on a store of its own making, replaced one worker at a time while it works."""

import json
import os
from pathlib import Path

from tests.support.processes import ROOT, Spawner
from tests.upgrades.releases import LAST, Release, unpack

PROGRAM = str(Path(__file__).with_name("old_worker.py"))


class RollingUpgrade:
    def __init__(self, stage, hooks):
        """Today's code must not have opened the stage's store. `hooks` may have only policies of the last release."""
        self._stage, self._hooks = stage, hooks
        folder = unpack(LAST, stage.directory / "last-release")
        self._release = Release(stage.enter_context(Spawner(stage.directory)), f"{folder}{os.pathsep}{ROOT}")

    def run(self, workers, events, hire):
        """`hire(number)` starts a worker of today. Every fourth old worker is killed; the rest get to finish."""
        stage, share = self._stage, events // (workers + 1) // len(self._hooks)
        self._feed(share, self._schedule_as_before)
        fleet = [self._start(hooks=self._hooks) for _ in range(workers)]
        stage.wait(lambda: len(stage.journal.find("ready")) == workers, lambda: fleet[0].output())
        for number, old in enumerate(fleet):
            self._feed(share, stage.cron.schedule_many if number % 2 else self._schedule_as_before)
            hire(number)
            if number % 4 == 1:
                stage.kill(old.pid)
            else:
                old.terminate()
                assert old.wait(90) == 0, old.output()
            assert "Traceback" not in old.output(), old.output()
            stage.settle()
        pids = {old.pid for old in fleet}
        return sum(start.pid in pids for start in stage.journal.find("start"))

    def _feed(self, count, store):
        for hook in self._hooks:
            self._stage.schedule_many([{}] * count, hook=hook, store=store)

    def _schedule_as_before(self, hook, events):
        (path := self._stage.directory / "events.json").write_text(json.dumps(events))
        process = self._start(hook=hook, events=str(path))
        assert process.wait(90) == 0, process.output()

    def _start(self, **order):
        # Nothing records its heartbeats, so the checker could not excuse it for falling silent.
        settings = {**self._stage.settings, "lease": 10}
        order |= {"url": self._stage.url, "settings": settings, "journal": str(self._stage.journal.path)}
        return self._release.start(PROGRAM, json.dumps(order))
