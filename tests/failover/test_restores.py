"""A backup is restored under live workers. Their connections stay up, and ids are given out again."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from scheduler import current_run
from scheduler.app import services_of
from scheduler.errors import RunDisplaced
from scheduler.execution.current_run import state_of
from tests.support.waiting import wait_until

LONG = {"lease": 120, "lock": "lease"}


def back_up(cron):
    """Returns a function that puts every row back as it is now, and the counter of run ids."""
    store = services_of(cron).store
    tables, runs = store.tables.metadata.sorted_tables, store.tables.runs
    rows = store.read(lambda session: {table: session.execute(sa.select(table)).mappings().all() for table in tables})
    last = max((row["id"] for row in rows[runs]), default=0)
    reset = {
        "sqlite": f"UPDATE sqlite_sequence SET seq = {last} WHERE name = '{runs.name}'",
        "postgresql": f"SELECT setval(pg_get_serial_sequence('{runs.name}', 'id'), {last + 1}, false)",
        "mysql": f"ALTER TABLE {runs.name} AUTO_INCREMENT = {last + 1}",
    }[store.dialect.names[0]]

    def put_back(session):
        for table in tables:
            session.execute(table.delete())
            if rows[table]:
                session.execute(table.insert(), [dict(row) for row in rows[table]])

    return lambda: (store.write(put_back), store.write(lambda session: session.execute(sa.text(reset))))


def went_back(cron):
    return [finding for finding in cron.health().findings if finding.kind == "went_back"]


@pytest.fixture
def threads(make_cron):
    with ThreadPoolExecutor() as threads:
        yield threads


def until(event):
    assert event.wait(60)


@pytest.mark.parametrize("ending", ["returns", "raises", "times out"])
def test_the_old_holder_cannot_touch_the_run_that_got_its_id(store_url, make_cron, threads, ending):
    # With so slow a heartbeat the old holder has not noticed, and only the token stands in its way.
    old, new = make_cron(store_url, heartbeat=30, grace=60, **LONG), make_cron(store_url, **LONG)
    old_runs, new_runs, old_ended = threading.Event(), threading.Event(), threading.Event()
    ids, refused, inherited = [], [], []

    @old.hook("job", retries=int(ending == "raises"), timeout=2 if ending == "times out" else None)
    def displaced():
        run = current_run()
        ids.append(run.id)
        old_runs.set()
        until(new_runs)
        if ending == "times out":
            wait_until(lambda: run.cancelled)
        run.progress(1, message="old")
        wait_until(lambda: state_of(run).reported)
        inherited.append(run.last_checkpoint)
        with sa.create_engine(store_url, poolclass=sa.NullPool).begin() as connection:
            for attempt in (run.fence, lambda: run.checkpoint("old"), lambda: run.fence(connection)):
                try:
                    attempt()
                except RunDisplaced:
                    refused.append(attempt)
        if ending == "raises":
            raise ValueError("old")

    @new.hook("job")
    def successor():
        run = current_run()
        ids.append(run.id)
        run.checkpoint("new")
        new_runs.set()
        until(old_ended)
        run.fence()
        inherited.append(run.last_checkpoint)

    old.schedule("job")
    restore = back_up(new)
    first = threads.submit(old.run_due)
    until(old_runs)
    restore()
    second = threads.submit(new.run_due)
    try:
        assert first.result(60).succeeded == 0
        [run] = new.runs()
    finally:
        old_ended.set()
    assert ids == [run.id, run.id]
    assert (run.status, run.finished_at, run.error, run.progress) == ("running", None, None, None)
    assert len(refused) == 3
    assert second.result(60).succeeded == 1
    assert (inherited, new.events()) == ([None, "new"], [])


@pytest.mark.parametrize("lease", ["lost", "kept"])
def test_a_run_that_the_store_has_lost_is_told_and_reported(store_url, make_cron, caplog, lease):
    cron, restores, told = make_cron(store_url, lease=120), [], []

    @cron.hook("job")
    def job(number):
        if number == 1 and lease == "kept" and not restores:
            restores.append(back_up(cron))
        if number == 2 and not told:
            leases = services_of(cron).guard.leases
            [before] = leases()
            wait_until(lambda: leases()[0].heartbeat_at > before.heartbeat_at)
            with services_of(cron).guard.holder().connection().mutex:  # No renewal is halfway.
                restores[0]()
            told.append(wait_until(lambda: current_run().cancelled))

    cron.schedule_many("job", [{"args": [1]}, {"args": [2]}])
    if lease == "lost":
        restores.append(back_up(cron))
    assert not went_back(cron)
    cron.run_due()
    assert told == [True]
    assert caplog.text.count("went back in time") == 1
    assert [finding.severity for finding in went_back(make_cron(store_url))] == ["warning"]
    cron.run_due()
    assert (cron.events(), services_of(cron).guard.leases()) == ([], [])
    assert all(run.finished_at for run in cron.runs())


def test_a_worker_that_was_idle_notices_and_the_finding_lasts_a_day(sqlite_url, make_cron, clock, caplog):
    cron = make_cron(sqlite_url, clock=clock)
    cron.hook("job")(lambda: None)
    cron.run_due()
    cron.schedule("job")
    restore = back_up(cron)
    cron.run_due()
    services_of(cron).guard.close()  # As it does by itself after a few idle seconds.
    restore()
    assert cron.run_due().succeeded == 1
    assert "went back in time" in caplog.text
    assert went_back(cron)
    clock.advance(24 * 3600)
    assert not went_back(cron)


def test_a_worker_goes_on_after_a_backup_that_is_older_than_its_hook(sqlite_url, make_cron, monkeypatch):
    monkeypatch.setattr("scheduler.scheduling.declarations._LOOK_FOR_ROWS_SECONDS", 0)
    cron = make_cron(sqlite_url)
    restore = back_up(cron)
    cron.hook("job")(lambda: None)
    cron.run_due()
    restore()
    cron.schedule("job")
    assert cron.run_due().succeeded == 1


def test_a_run_that_was_pruned_is_no_sign(sqlite_url, make_cron, clock, caplog):
    cron = make_cron(sqlite_url, clock=clock)
    cron.hook("job")(lambda: 1 / 0)
    cron.schedule("job")
    cron.run_due()
    clock.advance(365 * 24 * 3600)
    cron.run_due()
    assert cron.runs() == []
    services_of(cron).guard.close()
    cron.schedule("job")
    assert cron.run_due().failed == 1
    assert "back in time" not in caplog.text
    assert not went_back(cron)
