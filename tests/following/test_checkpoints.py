import asyncio
import threading

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from scheduler import RunDisplaced, current_run
from scheduler.app import services_of
from scheduler.scheduling.undo import Undo
from tests.support.health import rows
from tests.support.waiting import wait_until

IMPORTER = """
import os, sqlalchemy as sa
from scheduler import Scheduler, current_run

url = os.environ["STORE"]
cron, engine = Scheduler(url), sa.create_engine(url)

@cron.hook(retries=2, backoff=0, keep_result=True)
def import_rows():
    run = current_run()
    first = run.last_checkpoint or 0
    for number in range(first, 30):
        with engine.begin() as connection:
            connection.execute(sa.text("INSERT INTO imported VALUES (:n)"), {"n": number})
            run.checkpoint(number + 1, connection=connection)
            if (run.attempt, number) == (1, 10):
                os.kill(os.getpid(), 9)
        if (run.attempt, number) == (2, 20):
            os.kill(os.getpid(), 9)
    return first

while cron.outcome(1) is None:
    cron.run_due()
"""


def engine_with_table(url):
    engine = sa.create_engine(url, poolclass=sa.NullPool)
    with engine.begin() as connection:
        connection.execute(sa.text("CREATE TABLE imported (number INTEGER)"))
    return engine


def imported(engine):
    with engine.connect() as connection:
        return sorted(connection.execute(sa.text("SELECT number FROM imported")).scalars())


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_an_import_killed_before_and_after_a_commit_writes_each_row_once(make_database, make_cron, spawn, kind):
    url = make_database(kind)
    cron, engine = make_cron(url), engine_with_table(url)
    event = cron.schedule("import_rows")
    for status, count in ((-9, 10), (-9, 21), (0, 30)):
        assert (spawn(IMPORTER, env={"STORE": url}).wait(60), imported(engine)) == (status, list(range(count)))
    assert [run.status for run in cron.runs(event=event)] == ["succeeded", "crashed", "crashed"]
    assert (cron.outcome(event).result, rows(cron, "checkpoints")) == (21, [])


def test_a_displaced_run_stores_neither_its_checkpoint_nor_its_rows(cron, store_url):
    engine, store, seen = engine_with_table(store_url), services_of(cron).store, []

    @cron.hook(retries=1, backoff="1h")
    def job():
        run = current_run()
        run.checkpoint("ours")
        tokens = [lease.token for lease in rows(cron, "leases")]
        store.write(lambda session: store.runs.abandon(session, tokens, "taken over"))
        with pytest.raises(RunDisplaced):
            run.checkpoint("late")
        with pytest.raises(RunDisplaced), engine.begin() as connection:
            connection.execute(sa.text("INSERT INTO imported VALUES (1)"))
            run.checkpoint("late", connection=connection)
        seen.append(run.cancelled)

    cron.schedule(job)
    cron.run_due()
    assert (seen, imported(engine), [row.value for row in rows(cron, "checkpoints")]) == ([True], [], ['"ours"'])


def test_an_open_transaction_with_a_checkpoint_holds_up_no_other_run(make_cron, server_url):
    cron, engine, held = make_cron(server_url), sa.create_engine(server_url, poolclass=sa.NullPool), threading.Event()

    @cron.hook()
    def holder():
        with engine.begin() as connection:
            current_run().checkpoint(1, connection=connection)
            current_run().checkpoint(2, connection=connection)
            held.set()
            wait_until(lambda: current_run().cancelled)

    @cron.hook(retries=2, backoff=0, keep_result=True)
    def neighbour():
        assert held.wait(30)
        if current_run().attempt == 1:
            current_run().checkpoint("kept")
        return current_run().last_checkpoint if current_run().attempt == 3 else 1 / 0

    first, second = cron.schedule(holder), cron.schedule(neighbour)
    cron.start()
    assert cron.outcome(second, wait=20).result == "kept"
    assert make_cron(server_url).cancel_run(cron.runs(holder)[0].id)
    assert cron.outcome(first, wait=20).status == "cancelled"


@pytest.mark.parametrize(("kind", "driver"), [("sqlite", "sqlite+aiosqlite"), ("postgresql", "postgresql+asyncpg")])
def test_acheckpoint_follows_an_async_transaction(make_database, make_cron, kind, driver):
    url = make_database(kind)
    cron, seen = make_cron(url), []

    @cron.hook()
    async def job():
        run, engine = current_run(), create_async_engine(sa.make_url(url).set(drivername=driver), poolclass=sa.NullPool)
        await run.acheckpoint("alone")
        async with engine.connect() as connection:
            await run.acheckpoint("rolled back", connection=connection)
        seen.append(await asyncio.to_thread(lambda: run.last_checkpoint))
        async with AsyncSession(engine) as session, session.begin():
            await run.acheckpoint("committed", connection=session)
        seen.append(run.last_checkpoint)

    cron.schedule(job)
    assert (cron.run_due().succeeded, seen, rows(cron, "checkpoints")) == (1, ["alone", "committed"], [])


@pytest.fixture
def retries(make_cron, store_url, clock):
    """A scheduler, and two retries that wait with a checkpoint each."""
    cron = make_cron(store_url, clock=clock)
    cron.hook("job", retries=1, backoff="1d")(lambda name: (current_run().checkpoint(name), 1 / 0))
    cron.hook("other")(lambda: None)
    cron.schedule_many("job", [{"args": ["a"]}, {"args": ["b"]}])
    cron.run_due()
    return cron, sorted(cron.events(), key=lambda event: event.args)


def kept_after(cron, clock, seconds):
    clock.advance(seconds)
    cron.schedule("other")  # Housekeeping waits for something to do.
    cron.run_due()
    clock.advance(120)
    cron.run_due()
    return sorted(row.value for row in rows(cron, "checkpoints"))


def test_housekeeping_deletes_the_checkpoint_of_a_cancelled_retry(retries, clock):
    cron, _ = retries
    assert cron.cancel("job", args=["a"]) == 1
    assert kept_after(cron, clock, 600) == ['"b"']


def test_a_checkpoint_stays_while_the_cancelling_of_its_retry_can_be_undone(retries, clock):
    cron, (retry, _) = retries
    store = services_of(cron).store
    [row] = [row for row in rows(cron, "events") if row.id == retry.id]
    store.write(lambda session: (store.cancellations.cancel_events(session, [row.id]), Undo(store).keep(session, row)))
    assert kept_after(cron, clock, 600) == ['"a"', '"b"']
    assert kept_after(cron, clock, 7200) == ['"b"']
