import pytest

from tests.cli.commands import hookcron, listed, write_app
from tests.cli.terminal import Terminal


@pytest.fixture
def calls():
    return []


@pytest.fixture
def cron(make_cron, sqlite_url, clock, calls):
    cron = make_cron(sqlite_url, clock=clock, timezone="Europe/Paris")
    cron.hook("sync")(lambda *args, **kwargs: calls.append(args))
    cron.hook("mail")(lambda *args: calls.append(("mail", *args)))
    return cron


def pending(cron):
    return [(event.hook, *event.args) for event in cron.events()]


def test_the_list_has_the_fields_of_wp_cli(cron):
    hookcron(cron, "event", "schedule", "sync", "+3700s", "twicedaily", "--args", '["de", 1]')
    hookcron(cron, "event", "schedule", "mail")
    assert hookcron(cron, "event", "list", "--format=csv").stdout.splitlines() == [
        "hook,next_run_gmt,next_run_relative,recurrence",
        "mail,2025-06-15 15:06:40,now,Non-repeating",
        "sync,2025-06-15 16:08:20,1 hour 1 minute,12 hours",
    ]
    assert listed(cron, "event", "list", "--fields=hook,time,args,schedule,interval") == [
        {"hook": "mail", "time": 1750000000, "args": [], "schedule": False, "interval": None},
        {"hook": "sync", "time": 1750003700, "args": ["de", 1], "schedule": "twicedaily", "interval": 43200},
    ]
    assert listed(cron, "event", "list", "--field=next_run") == ["2025-06-15 17:06:40", "2025-06-15 18:08:20"]


@pytest.mark.parametrize(
    ("option", "ids"),
    [
        ("--hook=sync", [1, 2]),
        ("--due-now", [1, 3]),
        ("--exclude=other, sync", [3]),
        ("--match-args=de", [1, 3]),
        ("--match-args=[1]", [2]),
        ("--key=k", [2]),
        ("--schedule=Hourly", [2]),
        ("--recurrence=Non-repeating", [1, 3]),
    ],
)
def test_the_list_filters(cron, option, ids):
    cron.schedule("sync", ["de"])
    cron.schedule("sync", [1], delay=60, every="hourly", key="k")
    cron.schedule("mail", ["de"])
    assert listed(cron, "event", "list", "--field=id", option) == ids


def test_listing_stores_no_declaration_but_says_so(cron):
    cron.hook("beat", every="hourly")(lambda: None)
    assert "run hookcron tick" in hookcron(cron, "event", "list").stderr
    assert cron.events() == []
    cron.run_due()
    assert hookcron(cron, "event", "list").stderr == ""


def test_schedule_takes_numbered_arguments_and_local_times(cron):
    hookcron(cron, "event", "schedule", "sync", "tomorrow 9am", "--1=b=c", "--0=a", '--kwargs={"x": 1}')
    hookcron(cron, "event", "schedule", "sync", "tomorrow 9am", "--timezone=UTC")
    first, second = cron.events()
    assert (first.args, first.kwargs, first.due_at.isoformat()) == (["a", "b=c"], {"x": 1}, "2025-06-16T07:00:00+00:00")
    assert second.due_at.isoformat() == "2025-06-16T09:00:00+00:00"


def test_a_crontab_starts_at_its_next_match(cron):
    hookcron(cron, "event", "schedule", "sync", "--crontab", "0 7 * * mon-fri", "--timezone", "Asia/Tokyo")
    (event,) = cron.events()
    assert (event.due_at.isoformat(), str(event.recurrence)) == (
        "2025-06-15T22:00:00+00:00",
        "0 7 * * mon-fri (Asia/Tokyo)",
    )


def test_a_taken_key_is_kept_unless_told_otherwise(cron):
    command = ("event", "schedule", "sync", "--key=k")
    hookcron(cron, *command, "--0=old")
    assert "Nothing was scheduled" in hookcron(cron, *command, "--0=new").stdout
    hookcron(cron, *command, "--0=new", "--if-exists=error", status=2)
    assert pending(cron) == [("sync", "old")]
    hookcron(cron, *command, "--0=new", "--if-exists=replace")
    assert pending(cron) == [("sync", "new")]


def test_scheduling_an_unknown_hook_warns(cron):
    assert "no hook 'Synk' (did you mean 'sync'?)" in hookcron(cron, "event", "schedule", "Synk").stderr
    assert hookcron(cron, "event", "schedule", "sync").stderr == ""
    assert pending(cron) == [("Synk",), ("sync",)]


@pytest.mark.parametrize(
    ("args", "why"),
    [
        (["01/02/2027"], "ambiguous"),
        (["hourly"], "write now hourly"),
        (["now", "fortnightly"], "unknown schedule"),
        (["now", "daily", "--crontab=@daily"], "not both"),
        (["--crontab=0 0 30 2 *"], "never fire"),
        (["--timezone=Mars/Base"], "unknown time zone"),
        (["--1=b"], "--0= is missing"),
        (["--0=a", "--0=b"], "each once"),
        (["--args=[a]"], "not JSON"),
        (["--args=[NaN]"], "cannot carry"),
        (["--args={}"], "JSON array"),
        (["--args=[]", "--0=a"], "not both"),
    ],
)
def test_bad_input_schedules_nothing(cron, args, why):
    assert why in hookcron(cron, "event", "schedule", "sync", *args, status=2).stderr
    assert cron.events() == []


def test_running_a_recurring_event_early_leaves_its_schedule(cron, calls):
    event = cron.schedule("sync", delay="3m", every="hourly")
    assert "Ran 1 event " in hookcron(cron, "event", "run", "sync").stdout
    assert calls == [()]
    assert cron.events() == [event]


def test_run_takes_the_due_events_or_else_only_the_next(cron, calls):
    for number, delay in enumerate([0, 0, 60, 120, 180]):
        cron.schedule("sync", [number], delay=delay)
    hookcron(cron, "event", "run", "sync")
    assert calls == [(0,), (1,)]
    hookcron(cron, "event", "run", "sync", "--due-now")
    hookcron(cron, "event", "run", "sync")
    hookcron(cron, "event", "run", "sync", "--match-args=[4]")
    assert calls[2:] == [(2,), (4,)]
    hookcron(cron, "event", "run", "--id", cron.events()[0].id)
    assert calls[4:] == [(3,)]


def test_run_due_now_and_all(cron, calls):
    cron.schedule("sync", [1])
    cron.schedule("mail")
    cron.schedule("elsewhere")
    for delay in (60, 120):
        cron.schedule("sync", [delay], delay=delay)
    assert "no hook 'elsewhere'" in hookcron(cron, "event", "run", "--due-now", "--exclude=mail").stderr
    assert calls == [(1,)]
    assert hookcron(cron, "event", "run", "--all", "--quiet").stdout == ""
    assert pending(cron) == [("elsewhere",), ("sync", 120)]


def test_run_finds_a_declared_schedule_in_a_new_store(cron, calls):
    cron.hook("report", crontab="@monthly")(lambda: calls.append("report"))
    hookcron(cron, "event", "run", "report")
    assert calls == ["report"]


def test_run_says_why_it_did_not(cron, calls):
    assert "has no event" in hookcron(cron, "event", "run", "sync", status=2).stderr
    cron.schedule("sync")
    assert "did you mean 'sync'" in hookcron(cron, "event", "run", "sync", "synk", status=2).stderr
    assert "name a hook" in hookcron(cron, "event", "run", status=2).stderr
    with cron.lock("sync"):
        assert "busy, held by" in hookcron(cron, "event", "run", "sync", status=75).stderr
        assert "busy" in hookcron(cron, "event", "run", "--due-now").stderr
    hookcron(cron, "pause", "sync")
    assert "paused" in hookcron(cron, "event", "run", "sync", status=75).stderr
    assert calls == []
    hookcron(cron, "resume", "sync")
    hookcron(cron, "event", "run", "sync")
    assert calls == [()]


def test_a_failed_run_fails_the_command(cron):
    cron.hook("broken")(lambda: 1 / 0)
    cron.schedule("broken")
    assert "1 failed" in hookcron(cron, "event", "run", "broken", status=1).stdout


def test_pause_and_resume_warn_of_an_unknown_hook(cron):
    assert "no hook 'synk'" in hookcron(cron, "pause", "synk").stderr
    assert "no hook 'synk'" in hookcron(cron, "resume", "synk").stderr
    assert "was not paused" in hookcron(cron, "resume", "sync").stdout


@pytest.mark.parametrize(
    ("args", "status", "left"),
    [
        (["delete", "sync"], 0, [3]),
        (["unschedule", "sync"], 0, [3]),
        (["delete", "sync", "--match-args=de"], 0, [3, 2]),
        (["delete", "sync", "--key=k"], 0, [1, 3]),
        (["delete", "--due-now"], 0, [2]),
        (["delete", "sync", "--due-now"], 0, [3, 2]),
        (["delete", "--all", "--exclude=sync"], 0, [1, 2]),
        (["delete", "--all"], 0, []),
        (["delete", "--id=1", "--id=3"], 0, [2]),
        (["delete"], 2, [1, 3, 2]),
        (["delete", "--all", "sync"], 2, [1, 3, 2]),
        (["delete", "--all", "--exclude=synk"], 2, [1, 3, 2]),
        (["delete", "sync", "--match-args=[de"], 2, [1, 3, 2]),
        (["delete", "sync", "--match-args="], 2, [1, 3, 2]),
        (["unschedule", "synk"], 2, [1, 3, 2]),
    ],
)
def test_delete_removes_only_what_was_chosen(cron, args, status, left):
    cron.schedule("sync", ["de"])
    cron.schedule("sync", ["fr"], delay=60, key="k")
    cron.schedule("mail", ["de"])
    hookcron(cron, "event", *args, status=status)
    assert [event.id for event in cron.events()] == left


def test_deleting_a_declared_event_says_that_it_comes_back(cron):
    cron.hook("beat", every="hourly")(lambda: None)
    cron.run_due()
    assert "comes back" in hookcron(cron, "event", "delete", "beat").stderr


def test_schedule_list_has_the_added_names(cron):
    cron.add_schedule("often", "5m")
    assert listed(cron, "schedule", "list")[:2] == [
        {"name": "often", "display": "Every 5 minutes", "interval": 300},
        {"name": "hourly", "display": "Once Hourly", "interval": 3600},
    ]


def test_preview_describes_and_follows_a_clock_change(cron):
    command = ("schedule", "preview", "30 2 * * *", "--from=2027-03-27", "--count=3")
    assert hookcron(cron, *command).stdout.startswith("At 02:30 every day (Europe/Paris)\n")
    assert listed(cron, *command, "--field=next_run") == [
        "2027-03-27T02:30:00+01:00",
        "2027-03-28T03:00:00+02:00",
        "2027-03-29T02:30:00+02:00",
    ]
    assert listed(cron, "schedule", "preview", "90m", "--count=2", "--field=time") == [1750000000, 1750005400]
    assert "bad minute" in hookcron(cron, "schedule", "preview", "61 2 1 1 1", status=2).stderr


@pytest.mark.parametrize("command", [["tick"], ["event", "run", "--due-now"]])
def test_a_long_drain_shows_a_bar_on_a_terminal(cron, sqlite_url, spawn, tmp_path, command):
    app = """
        import time
        cron.hook("sync")(lambda seconds: time.sleep(seconds))
    """
    write_app(tmp_path, sqlite_url, app)
    cron.schedule_many("sync", [{"args": [seconds]} for seconds in (1.05, 0, 0)])
    with Terminal(spawn, ["hookcron", *command]) as terminal:
        terminal.wait_for("3/3")
        assert terminal.process.wait(30) == 0


def test_a_closed_pipe_stops_no_run(cron, sqlite_url, spawn, tmp_path):
    app = """
        import os
        reader, writer = os.pipe()
        os.dup2(writer, 1)
        os.close(reader)
        cron.hook("sync")(lambda: None)
    """
    write_app(tmp_path, sqlite_url, app)
    cron.schedule_many("sync", [{}] * 3)
    process = spawn(["hookcron", "event", "run", "sync"], env={"PYTHONUNBUFFERED": None})
    assert (process.wait(60), process.output()) == (0, "")
    assert len(cron.runs(status="succeeded")) == 3


@pytest.mark.parametrize(
    ("args", "fix"),
    [
        (["tomorrow", "9am"], "write 'tomorrow 9am'"),
        (["+1", "hour"], "write '+1 hour'"),
        (["0 7 * * *"], "write --crontab '0 7 * * *'"),
        (["-1 hour"], "'1 hour ago'"),
        (["now", "hourly", "--name=1"], "Give the hook's arguments as --0=first"),
    ],
)
def test_a_slip_in_typing_is_answered_with_the_right_form(cron, args, fix):
    assert fix in hookcron(cron, "event", "schedule", "sync", *args, status=2).stderr
    assert cron.events() == []


def test_run_all_refuses_a_misspelt_exclusion(cron, calls):
    cron.schedule("mail", delay="1h")
    assert "nothing was run" in hookcron(cron, "event", "run", "--all", "--exclude=mial", status=2).stderr
    hookcron(cron, "event", "run", "--due-now", "--exclude=mial")
    assert calls == []


@pytest.mark.parametrize("verb", ["delete", "unschedule"])
def test_quiet_is_taken_as_by_wp_cli(cron, verb):
    assert hookcron(cron, "event", "schedule", "sync", "--quiet").output == ""
    assert hookcron(cron, "event", verb, "sync", "--quiet").output == ""
    assert cron.events() == []


def test_preview_reaches_the_end_of_the_calendar(cron):
    assert len(listed(cron, "schedule", "preview", "daily", "--from=9999-12-30")) == 3


def test_a_bound_is_enforced_but_left_out_of_the_help(cron):
    assert "<=" not in hookcron(cron, "event", "run", "--help").stdout
    assert "'--id': 0 is not in the range" in hookcron(cron, "event", "run", "--id=0", status=2).stderr
