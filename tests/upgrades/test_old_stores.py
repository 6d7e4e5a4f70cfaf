"""A store or an export that any release filled opens whole, and the last release can have its store back."""

import json
import signal
import time
from collections import defaultdict

import pytest

from scheduler import LockBusy, current_run
from tests.cli.commands import listed
from tests.support.waiting import wait_until
from tests.upgrades.releases import COMMITS, LAST
from tests.upgrades.stores import execute, steps_of

STATUSES = {1: {"running", "succeeded", "failed", "timed_out", "expired"}}
STATUSES[2] = STATUSES[1] | {"snoozed", "cancelled"}
EVENTS = {1: 11, 2: 26}


def fill(release, number, url):
    if number >= 2:
        release(number).run("fill_release_2.py", HOOKCRON_URL=url)
    process = release(number).start("fill_release_1.py", HOOKCRON_URL=url)
    assert process.wait(120) == -signal.SIGKILL, process.output()


def show(release, number, url):
    return json.loads(release.run("show_store.py", str(number), HOOKCRON_URL=url))


def is_free(cron, name):
    try:
        with cron.lock(name):
            return True
    except LockBusy:
        return False


@pytest.mark.parametrize("number", COMMITS)
def test_a_released_store_opens_whole(release, number, new, make_cron, store_url):
    fill(release, number, store_url)
    before, identity = show(release(number), number, store_url), execute(store_url, "SELECT * FROM hookcron_schema")
    assert steps_of(store_url) == number
    assert {run["status"] for run in before["runs"]} == STATUSES[number]
    assert len(before["events"]) == EVENTS[number]
    assert show(new, number, store_url) == before
    assert execute(store_url, "SELECT * FROM hookcron_schema") == identity

    cron, ran = make_cron(store_url), []
    cron.hook("declared", every="daily")(lambda: ran.append("declared"))
    for name in ("dies", "paused", "unknown"):
        cron.hook(name)(lambda name=name: ran.append(name))
    cron.exclusive("report", once_per="1h")(lambda: ran.append("report"))()
    wait_until(lambda: cron.run_due() and "dies" in ran)  # The dead holder's run has crashed, and is retried.
    assert sorted(ran) == ["dies", "unknown"]
    assert [(run.status, run.attempt) for run in cron.runs("dies")] == [("succeeded", 2), ("crashed", 1)]
    wait_until(lambda: is_free(cron, "held"))
    assert len(cron.events("declared")) == 1
    assert cron.schedule("works", key="Ké y").args == ["keyed", "🙂"]
    assert cron.cancel("works", args=["plain"]) == 1
    cron.resume("paused")
    assert (cron.run_due().succeeded, ran[-1]) == (1, "paused")

    later = make_cron(store_url, clock=lambda: time.time() + 2 * 3600)
    later.hook("fails", retries=2)(lambda: None)
    later.run_due()
    assert [(run.status, run.attempt, run.key) for run in later.runs("fails")] == [
        ("succeeded", 2, "order:1"),
        ("failed", 1, "order:1"),
    ]
    if number == LAST:
        assert show(release(LAST), LAST, store_url) == show(new, LAST, store_url)


def test_the_unfinished_work_of_release_2_gets_its_verdicts_and_goes_on(release, make_cron, store_url):
    release(2).run("fill_release_2.py", HOOKCRON_URL=store_url)
    cron = make_cron(store_url, clock=lambda: time.time() + 2 * 86400)
    lives = defaultdict(list)
    for run in reversed(cron.runs(limit=None)):
        lives[run.key or run.hook, run.occurrence_id].append(run.verdict)
    assert sorted((name, *verdicts) for (name, _), verdicts in lives.items()) == [
        ("cancelled in its run", "cancelled"),
        ("dismissed", "continued", "given_up"),
        ("exports", "succeeded"),
        ("given up", "continued", "given_up"),
        ("is_stopped", "cancelled"),
        ("prints", "succeeded"),
        ("repeated", "continued", "given_up"),
        ("retried", "continued", "given_up"),
        ("retry", "continued"),
        ("retry_expires", "continued", "given_up"),
        ("returns_late", "succeeded"),
        ("schedule", "continued"),
        ("snooze", "continued"),
        ("superseded", "continued", "given_up"),
        ("superseded", "succeeded"),
    ]
    assert listed(cron, "failures", "list", "--field=key") == [None, "given up"]

    firsts = {run.args[0]: run for run in cron.runs(limit=None) if run.args}
    for name in ("given up", "retried", "repeated"):  # The last two have a retry waiting, which must not be doubled.
        cron.retry(next(run.id for run in cron.runs("gives_up") if run.args == [name]))
    resumed = {}
    cron.hook("resumes", concurrency=2)(lambda way: resumed.update({way: current_run().last_checkpoint}))
    cron.hook("gives_up")(lambda name: None)
    last_id = cron.runs(limit=1)[0].id
    cron.run_due()
    assert resumed == {way: {"after": way} for way in ("retry", "snooze", "schedule")}
    later = [run for run in cron.runs() if run.id > last_id]
    assert sorted(run.args[0] for run in later) == ["given up", "repeated", "retried", "retry", "schedule", "snooze"]
    for run in later:
        assert (run.occurrence_id, run.scheduled_for) == (firsts[run.args[0]].id, firsts[run.args[0]].due_at)
    assert listed(cron, "failures", "list", "--field=hook") == ["retry_expires"]


@pytest.mark.parametrize("number", COMMITS)
def test_a_released_export_is_imported_whole(release, number, new, make_database, tmp_path):
    (tmp_path / "empty.py").write_text("from scheduler import Scheduler\ncron = Scheduler()\n")
    source, target = make_database("sqlite"), make_database("sqlite")
    fill(release, number, source)

    def hookcron(program, url, *arguments):
        return program.run("-m", "scheduler", "--app", "empty", *arguments, HOOKCRON_URL=url)

    def events(url):
        return sorted(json.dumps({**event, "id": None}) for event in show(new, number, url)["events"])

    (tmp_path / "events.json").write_text(text := hookcron(release(number), source, "export"))
    assert json.loads(text)["version"] == number
    hookcron(new, target, "import", "events.json")
    assert events(target) == events(source)
    assert json.loads(hookcron(new, target, "export"))["paused"] == ["paused"]
