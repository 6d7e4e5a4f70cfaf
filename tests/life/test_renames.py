"""`formerly=`: old code and new code on one store."""

import pytest
import sqlalchemy as sa

from tests.life.jobs import Job, kinds, passes


@pytest.fixture
def deploy(make_cron, store_url, clock):
    def start(name, **policies):
        cron, job = make_cron(store_url, clock=clock), Job()
        cron.hook(name, **policies)(job)
        return cron, job

    return start


def test_events_history_and_pauses_follow_the_hook(deploy, clock):
    old, job = deploy("digest", retries=1, backoff=[60])
    job.error = OSError()
    old.schedule("digest", ["retried"])
    old.run_due()
    old.schedule_many("digest", [{"args": [key], "key": key} for key in ("kept", "paused", "cancelled")])
    old.pause("digest", key="paused")
    old.pause("digest")

    new, job = deploy("newsletter", formerly="digest")
    assert new.cancel("newsletter", args=["cancelled"]) == 1
    assert new.schedule("newsletter", ["again"], key="kept").args == ["kept"]
    assert [run.hook for run in new.runs("newsletter")] == ["newsletter"]
    passes(new, clock, 1, 60)
    assert job.done == []
    new.resume("newsletter")
    old.schedule("digest", ["late"])
    new.run_due()
    assert sorted(job.done) == [("kept",), ("late",), ("retried",)]
    assert [(event.key, event.paused) for event in new.events("newsletter", args=["paused"])] == [("paused", True)]
    assert {finding.hook for finding in new.health().findings} == set()


@pytest.mark.parametrize("ran_before", [True, False])
def test_one_declared_event_serves_both_names(deploy, clock, ran_before):
    jobs = []
    for name in ["digest"] * ran_before + ["newsletter", "digest", "newsletter"]:
        cron, job = deploy(name, every="1d", formerly="digest" if name == "newsletter" else None)
        passes(cron, clock, 1, 60)
        jobs.append(job)
    assert (sum(len(job.done) for job in jobs), [event.hook for event in cron.events()]) == (1, ["newsletter"])
    passes(cron, clock, 1, 86400)
    assert (len(jobs[-1].done), kinds(cron)) == (1, set())


def test_a_save_by_old_code_replaces_the_event_that_has_moved(deploy, clock):
    old, _ = deploy("digest")
    new, job = deploy("newsletter", formerly=["mailing", "digest"])
    for argument in ("first", "second"):
        old.schedule("digest", [argument], key="k", every="1d", if_exists="replace")
        passes(new, clock, 1, 60)
    assert (job.done, [event.args for event in new.events()]) == ([("first",)], [["second"]])


def test_a_cancel_by_old_code_reaches_the_events_that_have_moved(deploy):
    old, _ = deploy("digest")
    old.schedule_many("digest", [{"args": [key], "key": key, "delay": "1h"} for key in ("a", "b", "kept")])
    new, _ = deploy("newsletter", formerly="digest")
    new.run_due()
    assert (old.cancel("digest", key="a"), old.cancel("digest", args=["b"])) == (1, 1)
    new, _ = deploy("newsletter")
    new.hook("digest")(Job())  # The name is a hook of its own again.
    assert new.cancel("digest") == 0
    assert [(event.hook, event.key) for event in new.events()] == [("newsletter", "kept")]


def test_a_hook_can_get_its_old_name_back(deploy, clock):
    for name, formerly in [("digest", None), ("newsletter", "digest"), ("digest", "newsletter")]:
        cron, job = deploy(name, every="1d", formerly=formerly)
        cron.run_due()
    passes(cron, clock, 1, 86400)
    cron.pause("digest")
    passes(cron, clock, 2, 86400)
    assert (len(job.done), [event.hook for event in cron.events()], kinds(cron)) == (1, ["digest"], set())


def test_an_old_name_can_become_a_hook_of_its_own_again(deploy, clock):
    deploy("digest", every="1d")[0].run_due()
    deploy("newsletter", every="1d", formerly="digest")[0].run_due()
    cron, _ = deploy("newsletter", every="1d")
    cron.hook("digest", every="1d")(Job())
    cron.run_due()
    assert sorted(event.hook for event in cron.events()) == ["digest", "newsletter"]


def test_another_program_can_take_a_name_that_formerly_has_dropped(deploy):
    deploy("digest", every="1d")[0].run_due()
    deploy("newsletter", every="1d", formerly="digest")[0].run_due()
    cron, _ = deploy("newsletter", every="1d")
    cron.run_due()
    assert kinds(cron) == set()
    other, job = deploy("digest", every="1d")
    other.run_due()
    assert (len(job.done), other.cancel("digest")) == (1, 1)
    assert [event.hook for event in cron.events()] == ["newsletter"]


def test_a_save_under_the_new_name_is_not_undone_by_the_old_event(deploy, clock):
    deploy("digest")[0].schedule("digest", ["first"], key="k", every="1d")
    clock.advance(60)
    without_the_hook, _ = deploy("other")
    without_the_hook.schedule("newsletter", ["second"], key="k", every="1d", delay="5h", if_exists="replace")
    new, job = deploy("newsletter", formerly="digest")
    new.run_due()
    assert (job.done, [event.args for event in new.events()]) == ([("second",)], [["second"]])


def test_an_open_transaction_on_an_old_event_holds_up_no_pass(make_cron, server_url):
    cron = make_cron(server_url)
    cron.schedule_many("digest", [{"args": [key], "key": key} for key in ("held", "free")])
    cron.hook("newsletter", formerly="digest")(job := Job())
    with sa.create_engine(server_url, poolclass=sa.NullPool).connect() as caller:
        cron.schedule("newsletter", ["saved"], key="held", if_exists="replace", connection=caller)
        cron.run_due()
        assert job.done == [("free",)]
        caller.commit()
    cron.run_due()
    assert job.done == [("free",), ("saved",)]


def test_health_knows_a_renamed_hook_before_its_first_pass(deploy, clock):
    old, _ = deploy("digest", every="1d")
    old.schedule("digest", ["soon"], delay=60)
    new, _ = deploy("newsletter", formerly="digest", every="1d")
    assert [(each.kind, each.hook) for each in new.health().findings] == [("unscheduled", "newsletter")]
    old.run_due()
    assert new.health().findings == ()
    clock.advance(7200)
    assert {finding.kind for finding in new.health().findings} == {"no_trigger", "late"}
