import pytest

from scheduler.app import services_of
from tests.support.health import execute, found


def test_duplicates_have_the_same_arguments_and_schedule(cron):
    for name in ("doubled", "twice", "distinct"):
        cron.hook(name)(lambda *args, **kwargs: None)
    for delay in ("1h", "5h"):
        cron.schedule("doubled", [1], every="daily", delay=delay)
        cron.schedule("distinct", [1], delay=delay)
        cron.schedule("distinct", [2], every=delay, delay="1h")
        cron.schedule("distinct", [3], key=delay, delay="1h")
    for name in ("a", "A"):
        cron.schedule("distinct", [4], {"name": name}, delay="1h")
    twice = [cron.schedule("twice", [1], delay=delay).id for delay in ("60m", "61m")]

    assert found(cron) == [("duplicate", "doubled", "warning"), ("duplicate", "twice", "warning")]
    assert f"{twice[0]}, {twice[1]}" in cron.health().findings[1].message


def test_corrupt_rows_are_reported_and_block_nothing(cron, clock):
    damage = {"cut": {"args": "[1"}, "inner": {"args": "[oops]"}, "rule": {"recurrence": "{"}, "time": {"due_at": -5}}
    events, runs = services_of(cron).store.tables.events, services_of(cron).store.tables.runs
    for name, values in damage.items():
        cron.hook(name)(print)
        event = cron.schedule(name)
        execute(cron, events.update().where(events.c.id == event.id).values(values))
        cron.schedule(name, [2])
    assert cron.run_due().succeeded == 4
    for run, values in zip(cron.runs(), [{"args": "?"}, {"status": "?"}, {"started_at": -(2**63)}], strict=False):
        execute(cron, runs.update().where(runs.c.id == run.id).values(values))
    clock.advance(3600)
    cron.run_due()

    findings = found(cron)

    assert findings[:4] == [("corrupt", name, "error") for name in damage]
    assert [(kind, severity) for kind, _, severity in findings[4:]] == [("corrupt", "warning")] * 3


@pytest.mark.parametrize("column", ["due_at", "started_at", "finished_at"])
def test_text_where_sqlite_should_hold_a_time_is_reported(local, clock, column):
    local.hook("digest", every="daily")(print)
    local.run_due()
    store = services_of(local).store
    store.write(lambda session: session.run(f"UPDATE hookcron_runs SET {column} = 'soon'"))
    store.write(lambda session: session.run("UPDATE hookcron_events SET due_at = 'soon'"))
    assert found(local) == [("corrupt", "digest", "error"), ("corrupt", "digest", "warning")]


def test_events_that_a_deploy_has_made_unfit_are_named_before_they_fail(cron, make_cron, store_url, clock):
    cron.hook("remind")(lambda order_id: None)
    old = cron.schedule("remind", [1], delay="30 days")
    assert found(cron) == []

    deployed = make_cron(store_url, clock=clock)
    deployed.hook("remind")(lambda order_id, language: None)
    deployed.schedule_many("remind", [{"args": [number, "fr"], "delay": "1h"} for number in range(1100)])
    [finding] = deployed.health().findings
    assert (finding.kind, finding.hook, finding.severity) == ("arguments", "remind", "error")
    assert f"Event {old.id} will fail" in finding.message
    assert "missing a required argument: 'language'" in finding.message
