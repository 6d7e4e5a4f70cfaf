"""What `make run` runs, and that its verdict can be bad."""

import re
import sys
from dataclasses import replace

import pytest
from rich.console import Console

from examples.race import journal
from examples.race.report import report
from examples.race.triggers import TriggerCounts
from tests.support.processes import ROOT


def test_the_race_ends_with_no_repeat_and_no_overlap(spawn, tmp_path):
    ignored = {"HOOKCRON_DISABLE": 1, "SITE_DATABASE_URL": f"sqlite:///{tmp_path}/real.db", "TMPDIR": tmp_path}
    race = spawn([sys.executable, "-m", "examples.race"], cwd=ROOT, env={**ignored, "COLUMNS": 100})
    assert race.wait(120) == 0
    output = race.output()
    assert re.search(r"Triggers: [1-9]\d* visits and [1-9]\d* ticks", output)
    assert sum(map(int, re.search(r"order_remind +(\d+) +(\d+)", output).groups())) == 40
    assert all(hook in output for hook in ("site_i18n_resync_batch", "subscribers_import", "newsletter"))
    assert output.count(" 0 in the jobs' own journal, 0 in the store") == 2
    left = [path.name for path in tmp_path.rglob("*")]
    assert all(name.startswith("hookcron-holders-") for name in left), left  # A folder that every app shares.


@pytest.fixture
def runs(make_cron, sqlite_url):
    cron = make_cron(sqlite_url)
    cron.hook("job")(lambda number: None)
    cron.schedule_many("job", [{"args": [1]}, {"args": [2]}])
    cron.run_due()
    return cron.runs()[::-1]


def verdict(entries, runs):
    console = Console(width=100)
    with console.capture() as capture:
        status = report(console, TriggerCounts([200], [0]), entries, runs, [])
    return status, capture.get()


def test_the_journal_alone_can_fail_the_race(runs):
    start_1, end_1, start_2, end_2 = entries = journal.from_store(runs)
    assert verdict(entries, runs)[0] == 0

    status, output = verdict([start_1, start_2, end_1, end_2], runs)
    assert status == 1
    assert "Overlaps: 1 in the jobs' own journal, 0 in the store" in output

    status, output = verdict([start_1, end_1, start_2._replace(occurrence=start_1.occurrence), end_2], runs)
    assert status == 1
    assert "Repeats:  1 in the jobs' own journal, 0 in the store" in output


def test_the_store_alone_can_fail_the_race(runs):
    first, second = runs
    status, output = verdict(journal.from_store(runs), [first, replace(first, id=second.id)])
    assert status == 1
    assert output.count(" 0 in the jobs' own journal, 1 in the store") == 2
