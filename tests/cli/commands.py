"""Calls the command in this process, or starts it as one."""

import json
import shutil
import textwrap

from click.testing import CliRunner

from scheduler.cli import main
from scheduler.cli.application import Application
from tests.support.waiting import TIMINGS


def hookcron(cron, *args, status=0, input=None):
    result = CliRunner().invoke(main, list(map(str, args)), obj=Application(cron), input=input, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def listed(cron, *args):
    return json.loads(hookcron(cron, *args, "--format=json").stdout)


def write_app(folder, url, source="", **settings):
    """The default app of a process that is started in `folder`."""
    opening = f"from scheduler import Scheduler\ncron = Scheduler({str(url)!r}, **{TIMINGS | settings!r})\n"
    (folder / "jobs.py").write_text(opening + textwrap.dedent(source))
    # Python takes an edit of the same size within the same second for no edit, and would run the old bytecode.
    shutil.rmtree(folder / "__pycache__", ignore_errors=True)
