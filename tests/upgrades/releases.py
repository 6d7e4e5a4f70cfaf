"""The releases, taken from this repository's history, and programs that run under one of them or under today's code."""

import io
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support.processes import ROOT

COMMITS = {1: "efba61c", 2: "6334c3c"}
LAST = max(COMMITS)
PROGRAMS = Path(__file__).with_name("programs")


def unpack(number, folder):
    """Raises OSError or CalledProcessError without git or the history."""
    command = ["git", "archive", "--format=zip", COMMITS[number], "scheduler"]
    zipfile.ZipFile(io.BytesIO(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)).extractall(
        folder
    )
    return folder


class Release:
    """Runs Python with the package `scheduler` of one folder."""

    def __init__(self, spawn, folder):
        self._spawn = spawn
        self._folder = folder

    def start(self, *arguments, **env):
        """The first argument may name a file in `programs/`."""
        if (PROGRAMS / arguments[0]).is_file():
            arguments = PROGRAMS / arguments[0], *arguments[1:]
        return self._spawn([sys.executable, *arguments], env={"PYTHONPATH": self._folder, **env})

    def run(self, *arguments, **env):
        process = self.start(*arguments, **env)
        assert process.wait(600) == 0, process.output()
        return process.stdout_text()

    def create_store(self, url):
        self.run("-c", "import scheduler; scheduler.Scheduler().events()", HOOKCRON_URL=url)
        return url
