"""The checker can fail: each scene passes as it stands, and breaks a promise once its safeguard is taken out."""

import pytest

from tests.faults import scenes
from tests.faults.matrix import SERVERS, cases


def _broken(stage):
    return {violation.promise for violation in stage.violations()}


@cases(
    ["sqlite-default-condition", "postgresql-default-condition", *(f"{s}-default-None" for s in ["sqlite", *SERVERS])],
    locks=["default"],
    without=["condition", None],
)
def test_only_the_claims_condition_keeps_a_late_trigger_from_repeating_a_run(stage, without):
    scenes.claim_too_late(stage, without=without)
    assert _broken(stage) == ({"once"} if without else set())


@cases(["sqlite-default"], locks=["default"])
def test_without_the_lock_a_frozen_holder_is_overlapped(stage):
    holder = stage.holder(without="lock")
    with scenes.frozen(stage, holder.pid):
        second = stage.schedule()
        stage.rival(without="lock")
        stage.wait_for("start", number=second)
    stage.release(holder)
    assert "alone" in _broken(stage)


@cases(
    ["mariadb-default-lease", "postgresql-default-grace", "mysql-default-None", "postgresql-default-None"],
    stores=SERVERS,
    locks=["default"],
    without=["lease", "grace", None],
)
def test_only_lease_and_grace_protect_a_holder_that_has_lost_its_lock(make_stage, store, lock, without):
    stage = make_stage(store, lock, grace=60)
    holder = scenes.cut_off_within_grace(stage, without=without)
    if without:
        assert "alone" in _broken(stage)
    else:
        stage.verify()
        assert stage.status_of(holder) == "succeeded"


@pytest.mark.parametrize(
    ("promise", "damage"),
    [
        ("nothing lost", "DELETE FROM hookcron_events"),
        ("once", "DELETE FROM hookcron_runs"),
        ("recovers", "UPDATE hookcron_runs SET status = 'running', finished_at = NULL"),
        ("recovers", "UPDATE hookcron_runs SET status = 'crashed'"),
    ],
)
def test_a_store_that_disagrees_with_the_journal_is_found_out(make_stage, promise, damage):
    stage = make_stage("sqlite", lease=60)
    stage.schedule()
    stage.schedule(delay="1h")
    stage.wait_for("ticked", pid=stage.worker("one tick"))
    assert _broken(stage) == set()
    stage.sql(damage)
    assert promise in _broken(stage)


def test_a_request_that_touches_the_store_is_found_out(make_stage):
    stage = make_stage("sqlite")
    stage.schedule()
    stage.worker(without="background")
    assert _broken(stage) == {"free for visitors"}
