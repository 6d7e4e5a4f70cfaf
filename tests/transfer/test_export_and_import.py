import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from io import BytesIO

import pytest
import sqlalchemy as sa
from apscheduler.triggers.interval import IntervalTrigger

from scheduler.app import services_of
from scheduler.errors import StoreUnavailable
from scheduler.operations.transfer.importing import import_events
from scheduler.store.transfers import Transfers
from tests.cli.commands import hookcron, listed

NOW = 1_750_000_000
GOOD = {"hook": "sync", "due_at": "2027-02-01T09:00:00Z"}


@pytest.fixture
def make(make_cron, make_database, clock):
    return lambda url=None: make_cron(url or make_database("sqlite"), clock=clock)


def load(cron, data, *options, status=0):
    text = data if isinstance(data, str | bytes) else json.dumps(data)
    return hookcron(cron, "import", "-", *options, input=text, status=status)


def export(cron):
    return hookcron(cron, "export").stdout


def document(*events, **more):
    return {"format": "hookcron", "version": 3, "events": events, **more}


def wp(hook="sync", time=NOW + 60, args=(), schedule=False, interval=None):
    return {"hook": hook, "time": time, "args": args, "schedule": schedule, "interval": interval}


def contents(cron):
    return sorted((replace(event, id=0) for event in cron.events()), key=repr)


def without_ids(text):
    exported = json.loads(text)
    return exported | {
        "events": sorted(json.dumps(each | {"event_id": "event_id" in each}) for each in exported["events"])
    }


def test_a_move_keeps_everything_and_can_be_repeated(make, store_url, clock, monkeypatch):
    monkeypatch.setattr("scheduler.store.base._PAGE", 2)
    source, target = make(), make(store_url)
    for cron in (source, target):
        cron.hook("flaky", retries=2, backoff="10m")(lambda: 1 / 0)
        cron.hook("beat", every="daily")(lambda: None)
        cron.hook("mail")(lambda: None)
    source.schedule("flaky", every="hourly", key="k")
    source.run_due()  # leaves a retry beside the event, with the same key
    source.schedule("é😀 ", [2**70, 1.0, "\ud83d\0", None], {"b": {"c": []}}, at=NOW + 0.000001, key="k ")
    source.schedule("report", crontab="0 7 * * mon", timezone="Europe/Paris")
    source.schedule("report", trigger=IntervalTrigger(hours=5, start_date="2025-01-01", timezone="UTC"))
    source.schedule_many("mail", [{"delay": 60}] * 2)
    source.pause("report")
    text = export(source)

    assert "Would import 8 events" in load(target, text, "--dry-run").stdout
    assert json.loads(export(target)) == document(paused=[], paused_keys=[], groups=[]) | {"events": []}
    assert "Imported 8 events" in load(target, text).stdout
    assert "Imported 0 events" in load(target, text).stdout
    assert repr(contents(target)) == repr(contents(source))
    assert set(listed(target, "event", "list", "--hook=report", "--field=paused")) == {True}
    assert target.run_due().ran == 0
    assert without_ids(export(target)) == without_ids(text)

    clock.advance(25 * 3600)
    assert target.run_due().ran == 4  # The retry has taken its event's overdue occurrences in.
    moved_on = contents(target)
    assert "3 already run" in load(target, text).stdout
    assert contents(target) == moved_on


def test_imports_at_the_same_moment_add_each_event_once(make, store_url):
    cron, data = make(store_url), json.dumps([wp(args=[number]) for number in range(300)]).encode()
    cron.events()
    with ThreadPoolExecutor(3) as pool:
        services = services_of(cron)
        added = pool.map(lambda _: import_events(services.store, services.registry, BytesIO(data)).added, range(3))
    assert sorted(added) == [0, 0, 300]


def test_a_store_that_fails_halfway_keeps_nothing(make, store_url, monkeypatch):
    cron, add, batches = make(store_url), Transfers.add, []

    def add_then_fail(self, session, events):
        add(self, session, events)
        batches.append(events)
        if len(batches) == 2:
            raise StoreUnavailable("gone")

    monkeypatch.setattr(Transfers, "add", add_then_fail)
    load(cron, [wp(args=[number]) for number in range(300)], status=3)
    assert cron.events() == []


@pytest.mark.parametrize("booted", [False, True])
@pytest.mark.parametrize("rule", [{"every": "hourly"}, {"crontab": "@daily"}, {"trigger": IntervalTrigger(hours=2)}])
def test_a_declared_schedule_is_not_doubled(make, booted, rule):
    source, url = make(), services_of(make()).options["url"]
    source.hook("beat", **rule)(lambda: None)
    source.run_due()

    def boot():
        cron = make(url)
        cron.hook("beat", **rule)(lambda: None)
        return cron.run_due().ran

    if booted:
        boot()
    load(make(url), export(source))  # by an app that does not know the hook
    assert boot() == 0
    assert [event.due_at for event in make(url).events()] == [event.due_at for event in source.events()]


@pytest.mark.parametrize("booted", [False, True])
@pytest.mark.parametrize("interval", [3600, 900])
def test_a_wordpress_schedule_that_the_code_declares_is_not_doubled(make, booted, interval):
    cron = make()
    cron.hook("sync", every="hourly")(lambda *args: None)
    if booted:
        cron.run_due()
    rows = [wp(schedule="s", interval=interval), wp(time=NOW + 99, schedule="s", interval=interval), wp()]
    rows.append(wp(args=["de"], schedule="hourly", interval=3600))
    assert ("the code decides" in load(cron, rows).stderr) == (interval != 3600)
    cron.run_due()
    load(cron, rows)
    found = sorted((event.args, str(event.recurrence)) for event in cron.events())
    assert found == [([], "1 hour"), ([], "None"), (["de"], "1 hour")]


def test_of_two_like_series_the_missing_one_is_added(make, clock):
    cron = make()
    cron.hook("sync")(lambda: None)
    morning, evening = (wp(time=NOW + hours * 3600, schedule="daily", interval=86400) for hours in (1, 13))
    load(cron, [evening])
    clock.advance(14 * 3600)
    cron.run_due()
    load(cron, [morning, evening])
    assert [(event.due_at.timestamp() - NOW) / 3600 for event in cron.events()] == [1, 37]


def test_restoring_a_deleted_series_does_not_repeat_an_occurrence(make):
    cron = make()
    cron.hook("sync")(lambda: None)
    cron.schedule("sync", every="hourly")
    backup = export(cron)
    cron.run_due()
    cron.cancel("sync")
    load(cron, backup)
    assert [event.due_at.timestamp() for event in cron.events()] == [NOW + 3600]


@pytest.mark.parametrize(
    ("words", "seconds"),
    [("12 hours", 43200), ("1 hour 30 minutes", 5400), ("1 month 2 weeks", 44 * 86400), ("1 year", 365 * 86400)],
)
def test_the_default_fields_of_wp_cli(make, words, seconds):
    cron, row = make(), {"hook": "sync", "next_run_gmt": "2025-06-15 16:08:20", "next_run_relative": "1 hour"}
    result = load(cron, [row | {"recurrence": words}, row | {"recurrence": "Non-repeating"}])
    assert result.stderr.count("leaves out the arguments") == result.stderr.count("no hook 'sync'") == 1
    recurring, once = cron.events()
    assert (recurring.due_at.timestamp(), recurring.recurrence.seconds, once.recurrence) == (1750003700, seconds, None)


def test_chosen_fields_of_wp_cli(make):
    cron = make()
    cron.hook("sync")(lambda language, page: None)
    rows = [
        wp(args={"z": "de", "a": {"x": 1}}, schedule="every_5", interval="300", time=str(NOW)),
        {"hook": "sync", "time": NOW + 1, "args": ["fr", 2], "schedule": "weekly"},
    ]
    assert load(cron, b"\xef\xbb\xbf" + json.dumps(rows).encode()).stderr == ""
    assert [(event.args, event.recurrence.name, event.recurrence.seconds) for event in cron.events()] == [
        (["de", {"x": 1}], "every_5", 300),
        (["fr", 2], "weekly", 604800),
    ]
    warnings = load(cron, [{"hook": "sync", "time": NOW}]).stderr
    assert "leaves out the recurrences" in warnings and "entry 1 will fail" in warnings


def test_fields_of_wp_cli_that_are_not_used_get_one_warning(make):
    cron = make()
    cron.hook("sync")(lambda page: None)
    rows = [wp(args=[1]) | {"site": 1}, wp(args=[2]) | {"site": 2, "callbacks": [{"name": "sync"}]}]
    (warning,) = load(cron, rows).stderr.splitlines()
    assert warning.endswith("left out: 'site', 'callbacks'")
    assert [event.args for event in cron.events()] == [[1], [2]]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("data", "why"),
    [
        (document(GOOD, {"hook": "mail"}), "entry 2 (hook 'mail'): it has no due_at"),
        (document(GOOD, GOOD | {"due_at": "2027-02-01 09:00"}), "names no zone"),
        (document(GOOD, GOOD | {"due_at": "01/02/2027"}), "ISO 8601"),
        (document(GOOD, GOOD | {"arg": [1]}), "'arg' is not one of the fields"),
        (document(GOOD, GOOD | {"args": "x"}), "args must be a list"),
        (document(GOOD, GOOD | {"hook": "x" * 192}), "limit is 191"),
        (document(GOOD, GOOD | {"attempt": 2**31}), "attempt must be"),
        (document(GOOD, GOOD | {"recurrence": {"kind": "os.system"}}), "cannot be read"),
        (document(GOOD, GOOD | {"recurrence": "hourly"}), "cannot be read"),
        (document(GOOD, GOOD | {"declaration": "x"}), "must recur"),
        (document(GOOD | {"key": "k"}, GOOD | {"key": "k"}), "also has the key 'k'"),
        (document(GOOD, 5), "entry 2: it is not a JSON object"),
        (document(GOOD, version=4), "upgrade hookcron"),
        (document(GOOD, paused="sync"), "not a list"),
        ({"events": [GOOD]}, "it has no 'format'"),
        ([wp(), wp(time=NOW * 1000)], "milliseconds"),
        ([wp(), wp(schedule="odd")], "add_schedule"),
        ([wp(), wp(interval=-5, schedule="odd")], "negative"),
        ([wp(), {"hook": "sync", "next_run": "2027-02-01 09:00:00"}], "does not say its zone"),
        ([wp(), wp() | {"kwargs": {"a": 1}}], "use hookcron export"),
        (json.dumps([wp(), wp()])[:-20], "cut short or not JSON after entry 1"),
        (document(GOOD, version="1"), "without quotes"),
        ("PHP Warning: x\n" + json.dumps([wp()]), "starts with 'PHP Warning: x'"),
        ("hook,next_run_gmt\n", "--format=json"),
        (json.dumps([wp()]) * 2, "not JSON"),
        (json.dumps([wp()]).encode("utf-16"), "UTF-8"),
        ('[{"hook": "a", "time": 1, "args": ' + "[" * 5000 + "]" * 5000 + "}]", "nested deeper"),
        ("", "the file is empty"),
        (json.dumps([wp(), wp()])[:-1] + ", oops]", "after entry 2"),
        ([wp(time="soon"), *[wp()] * 2000], "entry 1"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_malformed_file_is_refused_whole(make, data, why):
    cron = make()
    assert why in load(cron, data, status=2).stderr
    assert cron.events() == []


def test_a_corrupt_event_is_named_and_the_rest_exported(make, tmp_path):
    cron = make()
    cron.schedule_many("sync", [{"args": [1]}, {"args": [2]}])
    services_of(cron).store.write(
        lambda session: session.execute(sa.text("UPDATE hookcron_events SET args='[' WHERE id=1"))
    )
    assert "event 1 of hook 'sync'" in hookcron(cron, "export", tmp_path / "out.json", status=1).stderr
    assert [event["args"] for event in json.loads((tmp_path / "out.json").read_text())["events"]] == [[2]]
    assert "1 already there" in hookcron(cron, "import", tmp_path / "out.json").stdout
    hookcron(cron, "event", "delete", "--id=1")


def test_an_event_that_schedules_itself_again_during_an_export_is_written_once(make, monkeypatch):
    source, target, events = make(), make(), Transfers.events
    source.hook("poll")(lambda: source.schedule("poll", delay=60, key="k"))
    source.schedule("poll", key="k")

    def events_with_a_pass_between(self):
        for row in events(self):
            yield row
            source.run_due()

    with monkeypatch.context() as patch:
        patch.setattr("scheduler.store.base._PAGE", 1)
        patch.setattr(Transfers, "events", events_with_a_pass_between)
        text = export(source)

    assert "Imported 1 event" in load(target, text).stdout
    assert contents(target) == contents(source)


def test_a_failed_export_leaves_the_previous_one(make, tmp_path):
    (tmp_path / "broken.db").write_text("This is no database. " * 100)
    (tmp_path / "out.json").write_text("previous")
    hookcron(make(f"sqlite:///{tmp_path}/broken.db"), "export", tmp_path / "out.json", status=3)
    assert (tmp_path / "out.json").read_text() == "previous"
