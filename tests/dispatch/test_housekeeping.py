from collections import Counter

import pytest
import sqlalchemy as sa

from scheduler.app import services_of
from scheduler.operations import housekeeping
from scheduler.operations.reports.overview import read_overview
from scheduler.store.pruning import BATCH
from tests.support.health import Gated, execute, rows
from tests.support.history import fill, hook_names
from tests.support.waiting import wait_until

DAY = 86400


@pytest.fixture
def cron(make_cron, store_url, clock):
    return make_cron(store_url, clock=clock)


def count(cron):
    store = services_of(cron).store
    return store.read(lambda session: session.execute(sa.select(sa.func.count(store.tables.runs.c.id))).scalar())


def tallied(cron):
    return sum(stat.runs for stat in read_overview(services_of(cron).store).run_stats)


def watch(cron):
    """The statements that go through SQLAlchemy from now on, each with the rows that it changed."""
    seen = []
    engine = services_of(cron).store.database._pools.get().engine
    sa.event.listen(engine, "after_cursor_execute", lambda _, cursor, sql, *rest: seen.append((sql, cursor.rowcount)))
    return seen


@pytest.mark.slow
def test_100_000_old_runs_are_pruned_in_small_batches_keeping_each_last_success(local, clock):
    fill(local, runs=100_000, events=0, hooks=4)
    kept = {local.runs(name, status="succeeded", limit=1)[0].id for name in hook_names(4)}
    clock.advance(31 * DAY)
    statements = watch(local)

    wait_until(lambda: local.run_due() and count(local) == 4, timeout=150)

    assert {run.id for run in local.runs()} == kept
    assert max(changed for sql, changed in statements if sql.startswith("DELETE")) == BATCH
    assert tallied(local) == 100_000


def test_only_old_runs_go_and_a_pass_out_of_time_leaves_the_rest_to_the_next(cron, clock, monkeypatch):
    fill(cron, runs=3000, events=0, hooks=3)
    clock.advance(15 * DAY)
    young = {run.id for run in cron.runs(limit=None) if run.finished_at.timestamp() >= clock() - 30 * DAY}
    monkeypatch.setattr(housekeeping, "_AWAITED_SECONDS", 0)

    cron.run_due()
    assert count(cron) == 3000 - BATCH
    cron.run_due()
    assert {run.id for run in cron.runs(limit=None)} == young


def failures(cron, name, count=3):
    cron.hook(name)(lambda: 1 / 0)
    cron.schedule_many(name, [{}] * count)
    cron.run_due()


def runs_left(cron):
    return Counter(run.hook for run in cron.runs(limit=None))


def test_a_hooks_history_lasts_as_long_as_its_own_program_says(cron, make_cron, store_url, clock):
    failures(make_cron(store_url, clock=clock, keep_runs="365 days"), "shop")
    failures(make_cron(store_url, clock=clock, keep_runs="2 days"), "chatty")
    failures(cron, "ours")
    for days, left in [(3, ["shop", "ours"]), (28, ["shop"]), (335, [])]:  # Neither of the others ever comes again.
        clock.advance(days * DAY)
        cron.run_due()
        assert runs_left(cron) == dict.fromkeys(left, 3)


def test_of_two_programs_with_one_hook_the_longer_history_holds_while_it_is_asked_for(
    local, make_cron, sqlite_url, clock
):
    longer = make_cron(sqlite_url, clock=clock, keep_runs="365 days")
    failures(longer, "job")
    local.hook("job")(print)
    clock.advance(40 * DAY)
    longer.run_due()
    for hours, left in [(23, 3), (2, 0)]:
        clock.advance(hours * 3600)
        local.run_due()
        assert runs_left(local)["job"] == left


def test_a_hook_that_an_earlier_release_serves_is_left_to_it(cron, make_cron, store_url, clock):
    failures(make_cron(store_url, clock=clock), "theirs")
    clock.advance(40 * DAY)
    hooks = services_of(cron).store.tables.hooks
    execute(cron, hooks.update().values(keep_runs=None, keep_runs_at=None, seen_at=clock() * 10**6))
    for days, left in [(1, 3), (30, 0)]:
        clock.advance(days * DAY)
        cron.run_due()
        assert runs_left(cron)["theirs"] == left


def test_an_open_run_and_an_old_success_outlast_later_failures(cron, clock):
    job = Gated()
    cron.hook("long")(job)
    cron.hook("divide")(lambda by: 1 / by)
    cron.schedule("long")
    with job.running(cron):
        for by in (1, 2, 0):
            cron.schedule("divide", [by])
        cron.run_due()
        clock.advance(31 * DAY)
        cron.run_due()
        assert [(run.hook, run.args) for run in cron.runs()] == [("divide", [2]), ("long", [])]
    assert tallied(cron) == 4


def test_a_claim_that_commits_after_a_later_one_is_still_counted(make_cron, server_url, clock):
    cron = make_cron(server_url, clock=clock)
    cron.hook("job")(print)
    store, now = services_of(cron).store, clock() * 10**6
    with store.session() as slow, slow.transaction():
        slow.execute(
            store.tables.runs.insert().values(
                hook="slow",
                origin_id=0,
                args="[]",
                kwargs="{}",
                status="failed",
                due_at=now,
                started_at=now,
                finished_at=now,
                attempt=1,
                missed=0,
                token="",
                host="",
                pid=0,
            )
        )
        cron.schedule("job")
        cron.run_due()
        clock.advance(60)
        cron.run_due()
    clock.advance(60)
    cron.run_due()
    assert tallied(cron) == sum(row.runs for row in rows(cron, "tallies")) == 2


def test_a_host_frozen_in_housekeeping_holds_up_no_pass(make_cron, server_url, clock):
    cron = make_cron(server_url, clock=clock)
    cron.hook("job", every="1m")(print)
    fill(cron, runs=10, events=0)
    store = services_of(cron).store
    with store.session() as frozen, frozen.transaction():
        frozen.execute(sa.select(store.tables.marks).with_for_update()).all()
        clock.advance(31 * DAY)
        statements = watch(cron)
        assert cron.run_due().succeeded == 1
        assert not [sql for sql, _ in statements if sql.startswith("UPDATE hookcron_marks")]
    assert count(cron) == 11


def test_hosts_take_turns_and_an_idle_tick_writes_no_chores(make_cron, sqlite_url, clock):
    def tick():
        cron = make_cron(sqlite_url, clock=clock)
        statements = watch(cron)
        cron.run_due()
        return [sql for sql, _ in statements if "hookcron_marks" in sql and "hookcron_schema" not in sql]

    busy = make_cron(sqlite_url, clock=clock)
    busy.hook("job")(print)
    for _ in range(2):
        busy.schedule("job")
        busy.run_due()
    clock.advance(60)
    assert len(tick()) > 1
    busy.schedule("job")
    busy.run_due()
    clock.advance(10)
    assert len(tick()) == 1  # There is work, but another host has just had its turn.
    clock.advance(50)
    assert len(tick()) > 1
    clock.advance(60)
    assert len(tick()) == 1


def test_a_failure_in_housekeeping_does_not_fail_the_pass(local, caplog):
    local.hook("job", every="1m")(print)
    store = services_of(local).store
    store.write(lambda session: store.tables.tallies.drop(session.connection))
    summary = local.run_due()
    assert (summary.succeeded, summary.errors) == (1, ())
    assert "housekeeping failed" in caplog.text


def test_cancelled_retries_go_and_a_cancellation_stays_while_a_run_needs_it(cron, clock):
    job = Gated()
    cron.hook("long", retries=1)(lambda: job() or 1 / 0)
    cron.hook("failing", retries=1, backoff="1 day")(lambda: 1 / 0)
    failed = cron.schedule("failing")
    cron.run_due()
    running = cron.schedule("long")
    with job.running(cron):
        cron.cancel("long")
        # As when the retry is queued while its event is being cancelled.
        note = services_of(cron).store.tables.cancellations.insert()
        execute(cron, note.values(origin_id=failed.id, cancelled_at=clock() * 10**6))
        assert (len(rows(cron, "events")), cron.events()) == (1, [])
        assert read_overview(services_of(cron).store).hooks["failing"].pending == 0
        clock.advance(7200)
        cron.run_due()
        assert rows(cron, "events") == []
        assert [row.origin_id for row in rows(cron, "cancellations")] == [running.id]
    clock.advance(60)
    cron.run_due()
    assert rows(cron, "events") == rows(cron, "cancellations") == []
