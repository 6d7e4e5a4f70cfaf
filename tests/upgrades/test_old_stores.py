"""A store that release 1 filled opens whole, and release 1 can have it back."""

import json
import signal
import time

from scheduler import LockBusy
from tests.support.waiting import wait_until
from tests.upgrades.stores import describe_schema, execute


def fill(old, url):
    process = old.start("fill_store.py", HOOKCRON_URL=url)
    assert process.wait(120) == -signal.SIGKILL, process.output()


def show(release, url):
    return json.loads(release.run("show_store.py", HOOKCRON_URL=url))


def is_free(cron, name):
    try:
        with cron.lock(name):
            return True
    except LockBusy:
        return False


def test_a_store_of_release_1_opens_whole_and_survives_a_rollback(old, new, make_cron, store_url):
    fill(old, store_url)
    before, identity = show(old, store_url), execute(store_url, "SELECT * FROM hookcron_schema")
    assert "hookcron_held_names" not in describe_schema(store_url)
    assert {run["status"] for run in before["runs"]} == {"running", "succeeded", "failed", "timed_out", "expired"}
    assert len(before["events"]) == 11
    assert show(new, store_url) == before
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
    assert show(old, store_url) == show(new, store_url)


def test_each_release_imports_the_export_of_the_other(old, new, make_database, tmp_path):
    (tmp_path / "empty.py").write_text("from scheduler import Scheduler\ncron = Scheduler()\n")
    urls = [make_database("sqlite") for _ in range(3)]
    fill(old, urls[0])

    def hookcron(release, url, *arguments):
        return release.run("-m", "scheduler", "--app", "empty", *arguments, HOOKCRON_URL=url)

    def events(url):
        found = show(old, url)["events"]
        return sorted(json.dumps({**event, "id": None}) for event in found if event["hook"] != "declared")

    for writer, reader, source, target in [(old, new, *urls[:2]), (new, old, *urls[1:])]:
        (tmp_path / "events.json").write_text(hookcron(writer, source, "export"))
        hookcron(reader, target, "import", "events.json")
    assert events(urls[2]) == events(urls[0])
