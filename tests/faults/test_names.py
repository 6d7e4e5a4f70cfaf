"""Lock names, keys and rates, when their holder crashes or falls silent."""

import pytest

from tests.faults import scenes
from tests.faults.matrix import cases
from tests.faults.stage import LONG_LEASE

NAMES = ["lock_name", "key"]


def _hold_a_name(stage, name, **options):
    """Returns the holder, and two events that only its name keeps from starting."""
    stage.hooks = {"job": {"concurrency": 4}, "other": {"concurrency": 4}}
    holder = stage.holder(names={name: "customer:42"}, **options)
    hooks = ["other", "job"] if name == "lock_name" else ["job"]  # A key has one pending event at most.
    return holder, [stage.schedule(hook=hook, **{name: "customer:42"}) for hook in hooks]


def _started(stage):
    return [start.number for start in stage.journal.find("start")]


@cases(["mariadb-default-lock_name"], name=NAMES)
def test_the_line_moves_on_in_order_when_its_holder_is_killed(stage, name):
    holder, line = _hold_a_name(stage, name)
    stage.let_try(stage.rival())
    assert _started(stage) == [holder.number]
    stage.kill(holder.pid)

    stage.verify()
    assert _started(stage) == [holder.number, *line]
    assert stage.status_of(holder) == "crashed"


@cases(["sqlite-default"], locks=["default"])
def test_a_crash_leaves_no_name_held_even_if_no_event_asks_for_it_again(stage):
    stage.hooks["job"] = {"concurrency": 2}
    stage.schedule("die", lock_name="customer:42", key="sync")
    stage.wait_for("killed", pid=stage.worker("tick"))
    assert len(stage.held_names()) == 2
    stage.sql("UPDATE hookcron_leases SET expires_at = 0")
    stage.wait_for("ticked", pid=stage.worker("one tick"), crashed=1)
    assert stage.held_names() == []
    stage.verify()


@cases(["sqlite-default-key"], locks=["default", "database"], name=NAMES)
def test_a_frozen_holder_keeps_its_name_for_as_long_as_it_keeps_its_lock(stage, name):
    holder, line = _hold_a_name(stage, name)
    with scenes.frozen(stage, holder.pid):
        stage.let_try(stage.rival(), "challenge", ripe=True)
        free = stage.schedule()
        stage.wait_for("start", number=free)
    stage.release(holder)

    stage.verify()
    assert _started(stage) == [holder.number, free, *line]


@cases(["mysql-lease"], locks=["lease", "redis", "memcached", "http"])
def test_a_displaced_holder_that_ends_leaves_the_name_to_its_successor(stage):
    stage.hooks["job"] = {"concurrency": 4}
    holder = stage.holder(names={"lock_name": "customer:42"})
    second, third = stage.schedule_many([{"act": "hold"}, {}], lock_name="customer:42")
    with scenes.frozen(stage, holder.pid):
        rival = stage.rival()
        successor = stage.wait_for("start", number=second)
    stage.release(holder)
    stage.wait_for("ticked", pid=holder.pid)
    stage.let_try(holder.pid)
    stage.wait_for("ticked", pid=stage.worker("one tick"))

    assert successor.pid == rival
    assert not stage.journal.find("start", number=third)
    stage.release(successor)
    stage.verify()
    assert stage.writes() == set()


@cases(["postgresql-default"])
def test_a_rate_counts_the_starts_of_a_process_that_was_killed(stage):
    stage.hooks["job"] = {"concurrency": 8, "rate": "4/s"}
    stage.schedule_many([{}] * 8)
    stage.wait_for("killed", pid=stage.worker("tick", die_at="after the claim"))
    stage.rival()
    stage.rival()

    stage.verify()
    assert len(stage.cron.runs()) == 8


@pytest.mark.parametrize("name", NAMES)
def test_the_checker_finds_an_overlap_once_names_are_not_held(make_stage, name):
    stage = make_stage("sqlite")
    holder, line = _hold_a_name(stage, name, without="names")
    stage.rival(without="names")
    stage.wait_for("start", number=line[0])
    stage.release(holder)
    assert {violation.promise for violation in stage.violations()} == {"alone by name"}


def test_the_checker_finds_too_many_starts_once_the_rate_is_not_counted(make_stage):
    stage = make_stage("sqlite", lease=LONG_LEASE)
    stage.hooks["job"] = {"concurrency": 4, "rate": "2/s"}
    stage.schedule_many([{}] * 4)
    stage.worker("tick", without="rate")
    assert {violation.promise for violation in stage.violations()} == {"within the rate"}


def test_the_checker_finds_a_name_that_is_left_held(make_stage):
    stage = make_stage("sqlite")
    stage.sql("INSERT INTO hookcron_held_names (name, token) VALUES ('customer:42', 'gone')")
    assert {violation.promise for violation in stage.violations()} == {"recovers"}
