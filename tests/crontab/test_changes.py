"""One crontab on several hosts, and lines that come and go."""

import os
import shutil
import time

import pytest
import sqlalchemy as sa

from scheduler.crontab.users import Account
from tests.support.waiting import wait_until

KEPT = "# hookcron: name=kept\n@yearly echo >> kept\n"
FAILING = "# hookcron: name=old retries=9 backoff=1h\n@yearly echo >> old; false\n"


def age(table, statement):
    with sa.create_engine(table.url, poolclass=sa.NullPool).begin() as connection:
        connection.exec_driver_sql(statement)


@pytest.fixture(params=["sqlite", "mariadb", "postgresql"])
def shared(request, table, make_database, monkeypatch):
    table.url = make_database(request.param)
    monkeypatch.setenv("HOOKCRON_URL", table.url)
    return table


def test_three_hosts_run_each_line_once(table, spawn):
    table.write("".join(f"@yearly echo {number} >> out\n" for number in range(6)))
    table("tick")
    table.make_due()
    hosts = [table.folder / name for name in "abc"]
    for host in hosts:
        host.mkdir()
        shutil.copy(table.path, host)
    ticks = [spawn(["python", "-m", "scheduler", "--crontab", "crontab", "tick"], cwd=host) for host in hosts]
    assert [tick.wait(60) for tick in ticks] == [0, 0, 0]
    assert sorted(table.read("out").split()) == list("012345")


def test_a_removed_line_neither_runs_nor_leaves_health_red(shared):
    shared.write(KEPT + FAILING)
    for _ in range(3):
        shared.run(status=1)
    assert "failing" in shared("check", status=1).stdout
    failures = shared.read("old")
    shared.write(KEPT)
    shared.make_due()
    assert shared.names() == {"kept"}
    assert shared.read("old") == failures
    assert "nothing to report" in shared("check").stdout
    assert shared.listed("runs", "list", "--hook", "old")
    shared.write(KEPT + FAILING)
    assert shared.names() == {"kept", "old"}
    assert "failing" in shared("check", status=1).stdout


@pytest.fixture
def become(table, monkeypatch):
    """Goes on as an account with a home of its own, and with the crontab in this folder."""

    def become(name, folder):
        home = table.folder / name
        home.mkdir(exist_ok=True)
        for module in ("app", "hooks"):
            monkeypatch.setattr(f"scheduler.crontab.{module}.own_account", lambda: Account(name, str(home)))
        table.path = table.folder / folder / "crontab"

    return become


def test_a_line_that_two_accounts_have_runs_for_each(shared, become):
    line = "@yearly echo >> backed-up\n"
    names = {}
    for account in ("alice", "bob"):
        become(account, account)
        shared.path.write_text(line)
        names[account] = shared.names()
    assert names["alice"] == {"echo-4d80eddc03"}  # As release 2 named it.
    [bobs] = names["bob"] - names["alice"]
    shared.make_due()
    # Alice's trigger has been away for long, and Bob has edited a variable.
    age(shared, "UPDATE hookcron_hooks SET seen_at = seen_at - 200000000")
    shared.path.write_text(f"A=b\n{line}")
    assert shared.names() == names["bob"]
    become("alice", "alice")
    assert shared.names() == names["bob"]
    assert [shared.read(f"{account}/backed-up") for account in names] == ["\n", "\n"]
    shared.path.write_text("")
    assert shared.names() == {bobs}
    become("bob", "bob")
    assert shared.names() == {bobs}
    shared("event", "run", bobs)


def test_one_path_is_one_crontab_whoever_reads_it(table, become):
    for account in ("alice", "bob"):
        become(account, account)
        table.path.write_text("@yearly echo >> backed-up\n")
        names = table.names()
    for folder in ("alice", "bob"):
        become("admin", folder)
        assert table.names() == names


@pytest.mark.parametrize("line", ["0 0 30 2 * true", "0 22-2 * * * true", "0~30 * * * * true", "MAILTO=a b\n@daily :"])
def test_what_cron_accepts_holds_no_removal_back(table, line):
    table.write(FAILING)
    table("tick")
    table.write(line)
    assert "old" not in table.names()


def test_a_worker_follows_the_file(table, spawn):
    bell = "# hookcron: name=bell\n@yearly true\n"
    table.write(FAILING + bell)
    worker = spawn(["python", "-m", "scheduler", "--crontab", table.path, "work", "--interval", "0.1s"])
    wait_until(lambda: table.listed("event", "list"))
    table.write(KEPT + "@reboot true")
    # To wake it. The other line is not made due yet, since a pass that has read the old file may still be under way.
    age(table, "UPDATE hookcron_events SET due_at = 1700000000000000 WHERE hook = 'bell'")
    worker.wait_for_output("line 4 is not run")
    table.make_due()
    wait_until(lambda: [event["hook"] for event in table.listed("event", "list")] == ["kept"])
    table.path.unlink()
    table.make_due()
    worker.wait_for_output("last good lines")
    wait_until(lambda: table.read("kept"))
    assert table.read("old") is None


def test_another_files_lines_stay_while_a_trigger_has_them(table):
    for place, text in [("db/crontab", FAILING), ("other", "# hookcron: name=other\n@yearly true"), ("crontab", KEPT)]:
        table.path = table.folder / place
        table.write(text)
        table("tick")
    assert table.names() == {"kept", "old", "other"}
    age(table, "UPDATE hookcron_hooks SET seen_at = seen_at - 200000000")
    assert table.names() == {"kept", "other"}


def test_a_line_that_returns_after_long_owes_nothing(table):
    table.write(KEPT)
    table("tick")
    table.write("")
    table("tick")
    age(table, "UPDATE hookcron_marks SET value = 1 WHERE kind = 'removed_hook'")
    age(table, "UPDATE hookcron_hooks SET declared_since = json_object((SELECT key FROM json_each(declared_since)), 1)")
    table.write("# hookcron-file: keep_runs='800 days'\n" + KEPT)
    assert table.names() == {"kept"}
    assert table.read("kept") is None


def test_a_line_that_another_file_took_for_removed_still_makes_up_its_occurrence(table):
    """As when its own trigger comes once an hour, or its host was down."""
    own, other = table.folder / "db/crontab", table.path
    table.write(FAILING)
    table.path = own
    table.write("# hookcron-file: keep_runs='800 days'\n" + KEPT)
    table("tick")
    age(table, "UPDATE hookcron_hooks SET seen_at = seen_at - 200000000")
    age(table, "UPDATE hookcron_hooks SET declared_since = json_object((SELECT key FROM json_each(declared_since)), 1)")
    table.path = other
    assert table.names() == {"old"}
    age(table, "UPDATE hookcron_marks SET value = 1 WHERE kind = 'removed_hook'")
    table("tick")
    table.path = own
    table("tick")
    assert table.read("kept") == "\n"


@pytest.fixture
def edit(table):
    """Ticks after an edit that is dated in seconds from the line's occurrence, which is the top of this minute."""
    wait_until(lambda: 1 < time.time() % 60 < 45)
    due = time.time() // 60 * 60

    def edit(word, seconds, minutes_ago=0):
        at = time.gmtime(due - 60 * minutes_ago)
        table.write(f"CRON_TZ=UTC\n{at.tm_min} {at.tm_hour} * * * echo {word} >> out\n")
        os.utime(table.path, (due + seconds, due + seconds))
        table("tick")
        return (table.read("out") or "").split()

    return edit


def test_a_line_counts_from_its_edit_and_at_most_a_minute_back(edit):
    assert edit("long-ago", -600, minutes_ago=1) == []
    assert edit("after", 0.5) == []
    assert edit("before", -30) == ["before"]


@pytest.mark.parametrize("seconds", [0.5, -20], ids=["edited after the run", "moved into place after the run"])
def test_an_edit_does_not_repeat_an_occurrence(edit, seconds):
    assert edit("old", -30) == ["old"]
    assert edit("new", seconds) == ["old"]


def test_undoing_an_edit_does_not_repeat_an_occurrence(table, edit):
    assert edit("old", 0.5) == []
    age(table, "UPDATE hookcron_hooks SET declared_since = json_object((SELECT key FROM json_each(declared_since)), 1)")
    assert edit("new", -30) == ["new"]
    assert edit("old", 0.5) == ["new"]


@pytest.mark.parametrize("typo", ["backoff=1x", "bakoff=1h", "backoff='1h"])
def test_a_typo_cancels_nothing(table, typo):
    table.write(FAILING)
    table.run(status=1)
    table("event", "schedule", "old", "+1 hour")
    listing = ("event", "list", "--fields=id,hook,next_run_gmt,recurrence")
    events = table.listed(*listing)
    assert len(events) == 3
    for text in (FAILING.replace("backoff=1h", typo), FAILING):
        table.write(text)
        table("tick")
    assert table.listed(*listing) == events
