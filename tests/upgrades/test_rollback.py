"""What the last release does with what is new, as the changelog's table of a rollback says."""

import json
import time
from contextvars import ContextVar
from datetime import date

import pytest

from scheduler import GiveUp, call, current_run
from tests.cli.commands import hookcron, listed
from tests.faults.matrix import FULL, STORES
from tests.upgrades.stores import execute

on_each_store = pytest.mark.parametrize("kind", STORES if FULL else ["sqlite"])
DAY = 86400


def roll_back(old, url, **hooks):
    return json.loads(old.run("rolled_back.py", json.dumps(hooks), HOOKCRON_URL=url))


@on_each_store
def test_the_last_release_runs_what_new_features_have_left(old, make_cron, make_database, kind):
    url, tenant, seen = make_database(kind), ContextVar("tenant"), []
    cron = make_cron(url, clock=lambda: time.time() - 2.5 * DAY)
    cron.carry(tenant)
    tenant.set("Acme")

    @cron.hook("resumes", retries=1, backoff=[60])
    def resumes():
        for item in current_run().each([1, 2]):
            assert item == 1

    @cron.hook("gives_up", retries=1)
    def gives_up():
        raise GiveUp("for good")

    @cron.hook("typed")
    def typed(day: date): ...

    @cron.hook("summary")
    def summary():
        seen.append(current_run().group)

    cron.hook("renamed", every="daily", formerly="first")(lambda *args: None)
    cron.hook("catches_up", every="daily", catch_up=True)(lambda: None)
    cron.hook("rated", rate="1/h", rate_by="lock_name")(lambda name: None)
    cron.schedule_many("rated", [{"args": [name], "lock_name": "Acme"} for name in ("first", "second")])
    cron.schedule(resumes)
    cron.schedule(gives_up)
    cron.schedule("first", ["moved"], delay="1h")
    cron.run_due()
    cron.schedule(typed, [date(2027, 2, 1)])
    cron.schedule("debounced", key="k", max_delay="1h", if_exists="replace")
    cron.schedule_many("member", [{"args": ["works"]}, {"args": ["fails"]}], then=call(summary))
    for hook in ("key_paused", "hook_paused"):
        cron.schedule(hook, key="k")
        cron.pause(hook, key="k")
    cron.pause("hook_paused")

    plain = ["resumes", "gives_up", "typed", "summary", "rated", "debounced", "member", "key_paused", "hook_paused"]
    daily = {"every": "daily"}
    found = roll_back(old, url, renamed=daily, catches_up=daily, **{name: {} for name in plain})
    assert found["calls"] == [
        ["catches_up", [], None],
        ["debounced", [], None],
        ["key_paused", [], None],
        ["member", ["fails"], None],
        ["member", ["works"], None],
        ["rated", ["second"], None],
        ["renamed", [], None],
        ["renamed", ["moved"], None],
        ["resumes", [], {"each": 1, "done": 1}],
        ["typed", ["2027-02-01"], None],
    ]
    assert [hook for kind, hook in found["findings"] if kind == "given_up"] == ["member"]

    again = make_cron(url)
    again.hook("summary")(summary)
    again.run_due()
    again.run_due()
    assert [(group.total, group.succeeded, group.failed) for group in seen] == [(2, 1, 1)]
    hookcron(again, "migrate")  # Housekeeping would do the same within a minute.
    assert sorted(listed(again, "failures", "list", "--field=hook")) == ["gives_up", "member"]
    assert sorted(event.hook for event in again.events()) == ["catches_up", "hook_paused", "renamed"]


@on_each_store
def test_a_hook_gets_its_old_name_back_before_a_rollback(old, make_cron, make_database, kind):
    url, daily = make_database(kind), {"every": "daily"}
    assert roll_back(old, url, digest=daily)["calls"] == [["digest", [], None]]

    def deploy(name, formerly):
        cron = make_cron(url)
        cron.hook(name, formerly=formerly, **daily)(lambda *args: None)
        cron.run_due()
        return cron

    deploy("newsletter", "digest").schedule("newsletter", ["moved"])
    assert roll_back(old, url, digest=daily)["calls"] == []
    make_cron(url).pause("newsletter")
    (cron := deploy("digest", "newsletter")).resume("digest")
    assert roll_back(old, url, digest=daily) == {"calls": [["digest", ["moved"], None]], "findings": []}
    assert [event.hook for event in cron.events()] == ["digest"]


@on_each_store
def test_a_django_site_is_upgraded_and_rolled_back(old, new, make_database, kind):
    url = make_database(kind)

    def site(release, *steps):
        return release.run("django_site.py", *steps, HOOKCRON_URL=url).splitlines()

    [before] = site(old, "migrate", "enqueue before")
    after, left = site(new, "migrate", "enqueue after", "enqueue_and_die left")
    *ran, old_id, new_id = site(old, "migrate", "tick", f"result {before}", f"result {after}")
    assert (sorted(ran), old_id, new_id) == (["ran after", "ran before"], "result before", "no result")
    found = site(new, "tick", *(f"result {each}" for each in (before, after, left)))
    assert found == ["ran left", "result before", "result after", "result left"]


def test_the_last_release_refuses_a_new_export_and_makes_its_own(old, make_cron, sqlite_url, tmp_path):
    (tmp_path / "empty.py").write_text("from scheduler import Scheduler\ncron = Scheduler()\n")
    command, cron = ("-m", "scheduler", "--app", "empty"), make_cron(sqlite_url)
    cron.schedule_many("member", [{"key": "k"}], then="summary")
    hookcron(cron, "export", tmp_path / "new.json")
    refused = old.start(*command, "import", "new.json", HOOKCRON_URL=sqlite_url)
    assert (refused.wait(90), "upgrade hookcron" in refused.output()) == (2, True)
    exported = json.loads(old.run(*command, "export", HOOKCRON_URL=sqlite_url))
    assert [event["key"] for event in exported["events"]] == ["k"]


def test_the_lines_of_a_crontab_keep_their_events(old, new, sqlite_url, tmp_path):
    lines = [
        "CRON_TZ=Europe/Paris",
        "@YEARLY true",
        "0\t5  1 JAN Mon\ttrue   a",
        r"00 5 1 1 * true \\ \% % b",
        "@yearly true",
    ]
    (tmp_path / "crontab").write_text("\n".join(lines) + "\n")
    seen = []
    for release in (old, new, old):
        release.run("-m", "scheduler", "--crontab", "crontab", "tick", HOOKCRON_URL=sqlite_url)
        seen.append(execute(sqlite_url, "SELECT id, hook, due_at FROM hookcron_events ORDER BY id"))
    assert len(seen[0]) == 4
    assert seen == [seen[0]] * 3
