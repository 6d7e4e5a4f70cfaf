"""Several accounts on one SQLite store. Only root can act as them all."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.posix, pytest.mark.slow]
SITE, OPERATOR, TEAM = 54301, 54302, 54300
PROGRAM = """
import os, sys
from scheduler import Scheduler, app
from scheduler.operations.health import check_health

def use(path):
    cron = Scheduler(f"sqlite:///{path}")
    cron.hook("job")(lambda: None)
    cron.schedule("job")
    ran, services = cron.run_due().succeeded, app.services_of(cron)
    health = check_health(services.store, services.registry, services.settings, probe=services.lock)
    return cron, [ran, *(finding.kind for finding in health.findings)]

folder, team, *users = sys.argv[1:]
use(f"{folder}/../imports.db")[0].close()  # The other accounts may be unable to read this Python's modules.
for user in map(int, users):
    reading, writing = os.pipe()
    if os.fork() == 0:
        os.setgroups([int(team)]), os.setgid(user), os.setuid(user), os.umask(0o077)
        try:
            cron, outcome = use(f"{folder}/store.db")
            print(outcome)
        finally:
            os.write(writing, b".")
        os.read(os.pipe()[0], 1)  # It keeps the store open, and so the log in being, until the test ends it.
    os.read(reading, 1)
"""


@pytest.fixture
def folder():
    if os.geteuid() != 0:
        pytest.skip("needs root")
    top = Path(tempfile.mkdtemp(dir="/tmp"))
    top.chmod(0o755)
    (folder := top / "site").mkdir()
    os.chown(folder, SITE, TEAM)
    folder.chmod(0o770)
    yield folder
    shutil.rmtree(top)


def make_store(folder, mode):
    (folder / "store.db").touch()
    os.chown(folder / "store.db", SITE, TEAM)
    (folder / "store.db").chmod(mode)


def in_turn(spawn, folder, *users):
    """For each: how many runs succeeded, and what `check` finds."""
    process = spawn(["python", "-c", PROGRAM, *map(str, (folder, TEAM, *users))])
    assert process.wait(120) == 0
    return [line for line in process.output().splitlines() if line.startswith("[")]


@pytest.mark.parametrize("exists", [True, False], ids=["the site's store", "no store yet"])
def test_the_site_runs_a_hook_that_root_ran_first(spawn, folder, exists):
    if exists:
        make_store(folder, 0o600)
    assert in_turn(spawn, folder, 0, SITE) == ["[1]", "[1]"]


def test_two_members_of_the_stores_group_share_it(spawn, folder):
    make_store(folder, 0o660)
    assert in_turn(spawn, folder, OPERATOR, SITE) == ["[1]", "[1]"]


def test_check_names_a_lock_file_that_the_site_cannot_use(spawn, folder, make_cron):
    make_store(folder, 0o600)
    with (cron := make_cron(f"sqlite:///{folder}/store.db")).lock("job"):
        [file] = (folder / "store.db.locks").iterdir()
    cron.close()
    os.chown(file, 0, 0)
    assert in_turn(spawn, folder, SITE) == ["[0, 'lock_unreachable']"]
