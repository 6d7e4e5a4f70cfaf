import json
import os
import textwrap

import pytest
import sqlalchemy as sa
from click.testing import CliRunner

from scheduler.cli import main


class Table:
    """A crontab whose lines run in the test's folder. Line 1 sets HOME, so the text starts at line 2."""

    def __init__(self, folder, url):
        self.folder, self.url, self.path = folder, url, folder / "crontab"

    def write(self, text):
        draft = self.folder / "draft"
        draft.write_text(f"HOME={self.folder}\n" + textwrap.dedent(text).lstrip("\n"))
        self.path.parent.mkdir(exist_ok=True)
        draft.replace(self.path)

    def __call__(self, *args, status=0):
        result = CliRunner().invoke(main, ["--crontab", str(self.path), *args], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def listed(self, *args):
        return json.loads(self(*args, "--format=json").stdout)

    def names(self):
        self("tick")
        return {event["hook"] for event in self.listed("event", "list")}

    def make_due(self):
        with sa.create_engine(self.url, poolclass=sa.NullPool).begin() as connection:
            connection.exec_driver_sql("UPDATE hookcron_events SET due_at = 1700000000000000")

    def run(self, status=0):
        """Runs each line once."""
        self("tick")
        self.make_due()
        return self("tick", status=status)

    def read(self, name):
        path = self.folder / name
        return path.read_text() if path.exists() else None


@pytest.fixture
def table(tmp_path, sqlite_url, monkeypatch):
    """No test reaches the host's sendmail: the one here writes its arguments and its input to the file `mail`."""
    sendmail = tmp_path / "bin/sendmail"
    sendmail.parent.mkdir()
    sendmail.write_text(f'#!/bin/sh\n{{ echo "$@"; cat; }} >> {tmp_path}/mail\n')
    sendmail.chmod(0o755)
    monkeypatch.setenv("PATH", f"{sendmail.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HOOKCRON_URL", sqlite_url)
    return Table(tmp_path, sqlite_url)
