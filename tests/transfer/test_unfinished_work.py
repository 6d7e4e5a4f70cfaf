"""What is under way in one store goes on in another as it would have gone on there."""

import json

import pytest

from scheduler import Snooze, call, current_run
from tests.cli.commands import hookcron, listed
from tests.life.jobs import Job, passes
from tests.transfer.test_export_and_import import GOOD, document, export, load

RETRY = GOOD | {"retry": True}
HOURLY = {"kind": "interval", "micros": 3_600_000_000}
GROUP = {"id": 1, "hook": "sync", "created_at": 1, "then": {"hook": "summary"}, "total": 1}


@pytest.fixture
def stores(make_cron, sqlite_url, store_url, clock):
    """The target has used the ids that the file names."""
    source, target = make_cron(sqlite_url, clock=clock), make_cron(store_url, clock=clock)
    target.schedule_many("other", [{"delay": "1000d"}] * 9)
    return source, target


def move(source, target):
    text = export(source)
    load(target, text)
    assert "Imported 0 events." in load(target, text).stdout
    return text


@pytest.mark.parametrize("kind", ["keyed", "plain", "declared"])
def test_a_waiting_retry_stays_part_of_its_occurrence(stores, clock, kind):
    (source, target), job = stores, Job(OSError(), checkpoint=600)
    for cron in stores:
        cron.hook("sync", retries=1, backoff=["150s"], every="1m" if kind == "declared" else None)(job)
    if kind != "declared":
        source.schedule("sync", every="1m", key="k" if kind == "keyed" else None)
        clock.advance(60)
    source.run_due()
    move(source, target)

    job.error = job.checkpoint = None
    passes(target, clock, 2, 60)
    assert target.runs() == []  # Its checkpoint holds the schedule back.
    passes(target, clock, 1, 30)
    [failed], resumed = source.runs(), target.runs()[-1]
    assert (resumed.attempt, resumed.scheduled_for, resumed.missed) == (2, failed.scheduled_for, failed.missed)
    assert job.resumed_from[1] == 600
    assert [resumed.event_id] == [event.id for event in target.events("sync")]


def test_a_snooze_a_pause_a_debounce_and_an_edit_keep_their_meaning(stores, clock):
    (source, target), job = stores, Job(Snooze("1h"))
    for cron in stores:
        cron.hook("snoozes")(job)
        cron.hook("bills", catch_up=True)(lambda: None)
    source.schedule("snoozes", every="1m", key="k")
    source.run_due()
    source.pause("snoozes", key="k")
    source.schedule("bills", every="1m", key="k")
    source.schedule("debounced", key="k", delay="5m", max_delay="6m", if_exists="replace")
    clock.advance(150)
    source.schedule("bills", every="1d", key="k", if_exists="replace")
    move(source, target)

    assert [event.paused for event in target.events("snoozes")] == [True, True]
    for cron in stores:
        cron.resume("snoozes", key="k")
        cron.schedule("snoozes", every="1m", key="k", if_exists="replace")
        debounced = cron.schedule("debounced", key="k", delay="5m", max_delay="6m", if_exists="replace")
        assert debounced.due_at.timestamp() == clock() + 210
        assert cron.run_due().ran == len(cron.runs("bills")) == 3


@pytest.mark.parametrize("moment", ["members wait", "the summary waits"])
def test_a_group_goes_on_counting_and_has_one_summary(stores, clock, moment):
    (source, target), seen = stores, []

    def member(fate):
        if fate == "fails" or (fate == "retried" and current_run().attempt == 1):
            raise OSError

    def summary(month):
        group = current_run().group
        seen.append((month, group.total, group.succeeded, group.failed, group.cancelled))

    for cron in stores:
        cron.hook("member", retries=1, backoff=["1m"])(member)
        cron.hook("summary")(summary)
    source.pause("summary")
    later = [{"args": ["later"], "delay": "1h"}] * 2
    shared = {"args": ["shared"], "key": "shared", "delay": "1h"}
    now = [{"args": [fate]} for fate in ("works", "fails", "retried", "cancelled")]
    source.schedule_many(member, [*now, *later, shared], then=call(summary, "July"))
    source.schedule_many(member, [shared], then=call(summary, "August"))
    source.cancel(member, args=["cancelled"])
    passes(source, clock, *((1, 0) if moment == "members wait" else (3, 3600)))
    text = move(source, target)

    shown = ("groups", "list", "--all", "--fields=hook,then,total,pending,succeeded,failed,cancelled")
    assert listed(target, *shown) == listed(source, *shown)
    target.resume("summary")
    passes(target, clock, 3, 3600)
    load(target, text)
    target.resume("summary")
    passes(target, clock, 2, 3600)
    assert sorted(seen) == [("August", 1, 1, 0, 0), ("July", 7, 5, 1, 1)]


def test_a_member_that_runs_during_the_export_counts_as_failed_and_is_reported(stores, clock, tmp_path):
    (source, target), said, seen = stores, [], []
    source.hook("member")(lambda: said.append(hookcron(source, "export", tmp_path / "events.json").stderr))
    source.schedule_many("member", [{}, {"delay": "1h"}], then="summary")
    source.run_due()
    assert "1 member of group 1 (hook 'member')" in said[0]

    target.hook("member")(lambda: None)
    target.hook("summary")(lambda: seen.append(current_run().group))
    hookcron(target, "import", tmp_path / "events.json")
    passes(target, clock, 2, 3600)
    assert [(group.total, group.succeeded, group.failed, group.cancelled) for group in seen] == [(2, 1, 1, 0)]


def test_a_file_from_before_a_rename_is_imported_once(make_cron, sqlite_url):
    cron = make_cron(sqlite_url)
    cron.schedule("sync", at=1801472400)
    cron.hook("resync", formerly="sync")(lambda *args: None)
    load(cron, document(GOOD, GOOD | {"args": [1], "key": "k"}, paused_keys=[{"hook": "sync", "key": "k"}]))
    assert [(event.hook, event.paused) for event in cron.events()] == [("resync", False), ("resync", True)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (document(GOOD | {"checkpoint": 1}), "checkpoint belongs to a waiting attempt"),
        (document(RETRY | {"waits": "soon"}), "none of 'retry'"),
        (document(RETRY | {"missed": -1}), "missed"),
        (document(RETRY | {"event_id": "1"}), "event_id"),
        (document(GOOD | {"earlier": []}), "earlier does not fit a one-off"),
        (document(GOOD | {"recurrence": HOURLY, "earlier": [{"until": 1}]}), "an item of earlier has no recurrence"),
        (document(GOOD | {"recurrence": HOURLY, "groups": [1]}, groups=[GROUP]), "does not fit an event that recurs"),
        (document(GOOD | {"groups": [2]}, groups=[GROUP]), "the group 2"),
        (document(GOOD, groups=[GROUP, GROUP]), "the same id"),
        (document(GOOD, groups=[GROUP | {"then": "summary"}]), "item 1 of groups: then is not a JSON object"),
        (document(GOOD, paused_keys=[{"hook": "sync", "key": None}]), "item 1 of paused_keys: it has no key"),
        (document(GOOD, paused_keys={"sync": "k"}), "is not a list"),
    ],
)
def test_a_file_that_does_not_hold_together_is_refused_whole(make_cron, sqlite_url, data, message):
    cron = make_cron(sqlite_url)
    assert message in load(cron, data, status=2).output
    assert json.loads(export(cron)) == document(paused=[], paused_keys=[], groups=[]) | {"events": []}
