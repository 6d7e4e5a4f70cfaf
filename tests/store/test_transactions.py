"""Scheduling, cancelling and fencing as part of a caller's transaction."""

import asyncio
import threading
from contextlib import closing

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from scheduler import ConfigurationError, EventExists, InvalidInput, current_run
from scheduler.app import services_of
from scheduler.execution.current_run import state_of
from scheduler.store import claim_statements
from scheduler.store.claim_statements import RunEnd
from scheduler.store.claims import Finish
from scheduler.store.connection.session import Contended

ASYNC_DRIVERS = {"sqlite": "aiosqlite", "mysql": "aiomysql", "mariadb": "aiomysql", "postgresql": "asyncpg"}


@pytest.fixture
def make_engine(make_cron):
    engines = []
    yield lambda url, **options: engines.append(sa.create_engine(url, **options)) or engines[-1]
    for engine in engines:
        engine.dispose()


@pytest.mark.parametrize("opener", [sa.Engine.connect, Session, lambda engine: scoped_session(sessionmaker(engine))])
def test_changes_commit_and_roll_back_with_the_caller(cron, store_url, make_engine, opener):
    caller = opener(make_engine(store_url))
    for end, after_scheduling, after_cancelling in [(caller.rollback, 1, 1), (caller.commit, 4, 0)]:
        cron.schedule("job", key="old")
        cron.schedule("job", key="new", connection=caller)
        cron.schedule_many("job", [{}, {"key": "bulk"}], connection=caller)
        end()
        assert len(cron.events()) == after_scheduling
        assert cron.cancel("job", connection=caller) == after_scheduling
        end()
        assert len(cron.events()) == after_cancelling
    caller.close()


def test_the_first_use_of_a_store_may_be_inside_a_write_transaction(cron, store_url, make_engine):
    with make_engine(store_url).connect() as connection:
        connection.execute(sa.text("CREATE TABLE orders (id INTEGER)"))
        connection.commit()
        connection.execute(sa.text("INSERT INTO orders VALUES (1)"))
        cron.schedule("job", key="order:1", connection=connection)
        connection.commit()
    assert len(cron.events()) == 1


def test_an_open_transaction_blocks_no_other_work(make_cron, server_url, make_engine):
    cron, ran = make_cron(server_url), []
    cron.hook("job")(ran.append)
    for key in ("cancelled", "kept", "replaced", "free"):
        cron.schedule("job", [key], key=key)
    with make_engine(server_url).connect() as caller:
        cron.cancel("job", key="cancelled", connection=caller)
        cron.cancel("job", key="absent", connection=caller)
        cron.schedule("job", ["again"], key="kept", connection=caller)
        cron.schedule("job", ["again"], key="replaced", if_exists="replace", connection=caller)
        cron.schedule("job", ["uncommitted"], key="new", connection=caller)

        for key in (None, "a", "absent", "ke", "nev", "zz"):
            cron.schedule("job", ["meanwhile"], key=key)
        assert cron.run_due().errors == ()
        assert ran == ["free", *["meanwhile"] * 6]
    cron.run_due()
    assert ran[7:] == ["cancelled", "kept", "replaced"]


def test_a_key_used_again_in_an_open_transaction_holds_up_at_most_its_neighbour(make_cron, server_url, make_engine):
    cron, ran = make_cron(server_url), []
    cron.hook("job")(ran.append)
    for key in "abz":
        cron.schedule("job", [key], key=key)
    with make_engine(server_url).connect() as caller:
        cron.cancel("job", key="a", connection=caller)
        cron.schedule("job", ["again"], key="a", connection=caller)
        assert (cron.run_due().errors, ran[-1]) == ((), "z")
    cron.run_due()
    assert sorted(ran) == list("abz")


@pytest.mark.parametrize("server_url", ["mariadb", "mysql"], indirect=True)
@pytest.mark.parametrize("neighbour", [{"hook": "job", "key": "b"}, {"hook": "later"}], ids=["keyed", "plain"])
@pytest.mark.parametrize("in_a_backlog", [False, True], ids=["alone", "backlog"])
def test_no_claim_waits_for_a_neighbour(make_cron, server_url, make_engine, neighbour, in_a_backlog, monkeypatch):
    if in_a_backlog:
        monkeypatch.setattr(claim_statements, "_LONG_BACKLOG", 0)
    cron, ran, engine = make_cron(server_url), [], make_engine(server_url)
    for hook in ("job", "later", "other"):
        cron.hook(hook)(lambda hook=hook: ran.append(hook))
    cron.schedule("job", key="a")
    cron.schedule(**neighbour)

    def waits():
        with engine.connect() as connection:
            return int(connection.exec_driver_sql("SHOW GLOBAL STATUS LIKE 'Innodb_row_lock_time'").one()[1]) / 1000

    with engine.connect() as caller:
        cron.cancel("job", key="a", connection=caller)
        cron.schedule("job", key="a", connection=caller)
        before = waits()
        for _ in range(3):
            cron.schedule("other")
            assert cron.run_due().errors == ()
        # MySQL cannot wait for less than a second, and in a backlog it waits once for an event with no key.
        assert waits() - before < 0.9 + (in_a_backlog and "key" not in neighbour and not engine.dialect.is_mariadb)
        assert ran == ["other"] * 3
    assert cron.run_due().succeeded == 2


def test_on_sqlite_a_kept_event_cannot_be_claimed_before_the_caller_commits(make_cron, sqlite_url, make_engine):
    cron = make_cron(sqlite_url)
    cron.schedule("job", key="k")
    with make_engine(sqlite_url).begin() as caller:
        cron.schedule("job", key="k", connection=caller)
        impatient = make_engine(sqlite_url, connect_args={"timeout": 0})
        with impatient.connect() as other, pytest.raises(sa.exc.OperationalError, match="locked"):
            other.exec_driver_sql("BEGIN IMMEDIATE")


def test_a_replacement_in_autocommit_mode_survives_a_claim_between_its_statements(cron, store_url, make_engine):
    engine, ran = make_engine(store_url, isolation_level="AUTOCOMMIT"), []
    cron.hook("job")(ran.append)
    cron.schedule("job", ["old"], key="k")
    sa.event.listen(engine, "before_cursor_execute", lambda *sent: sent[2].startswith("UPDATE") and cron.run_due())
    with engine.connect() as caller:
        cron.schedule("job", ["new"], key="k", if_exists="replace", connection=caller)
    cron.run_due()
    assert ran == ["old", "new"]


def test_a_caller_with_an_old_snapshot_still_cancels_a_newer_event(make_cron, server_url, make_engine):
    cron = make_cron(server_url)
    cron.schedule("job", key="old")
    with make_engine(server_url).begin() as caller:
        caller.execute(sa.text("SELECT * FROM hookcron_events")).all()
        newer = cron.schedule("job", key="newer")
        assert cron.schedule("job", key="newer", connection=caller) == newer
        assert cron.cancel("job", connection=caller) == 2
    assert cron.events() == []


@pytest.mark.parametrize("if_exists", ["keep", "replace", "error"])
def test_keys_hold_when_callers_transactions_race(cron, store_url, make_engine, if_exists):
    cron.events()
    engine, barrier, outcomes = make_engine(store_url), threading.Barrier(4), []

    def race():
        for key in "abcdef":
            with engine.begin() as connection:
                barrier.wait(60)
                try:
                    outcomes.append(cron.schedule("job", key=key, if_exists=if_exists, connection=connection).key)
                except EventExists:
                    connection.execute(sa.text("SELECT 1"))  # The transaction is still sound.
                    outcomes.append("refused")

    threads = [threading.Thread(target=race) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert sorted(event.key for event in cron.events()) == list("abcdef")
    assert (len(outcomes), outcomes.count("refused")) == (24, 18 if if_exists == "error" else 0)


def test_a_connection_to_another_database_is_refused(cron, store_url, make_cron, make_database, make_engine, request):
    other = make_database(request.node.callspec.params["store_url"])
    make_cron(other).events()  # Even one that holds a store of its own.
    for url in (other, "sqlite://"):
        with make_engine(url).begin() as connection, pytest.raises(ConfigurationError, match="another database"):
            cron.schedule("job", connection=connection)


def test_async_connections_and_sessions_serve_too(cron, store_url):
    url = sa.make_url(store_url)
    engine = create_async_engine(
        url.set(drivername=f"{url.get_backend_name()}+{ASYNC_DRIVERS[url.get_backend_name()]}"), poolclass=sa.NullPool
    )

    @cron.hook("job")
    async def job():
        async with engine.begin() as connection:
            await current_run().afence(connection)
        await current_run().afence()

    async def main():
        async with engine.connect() as connection:
            await cron.aschedule(job, key="rolled back", connection=connection)
            with pytest.raises(InvalidInput, match="aschedule"):
                cron.schedule(job, connection=connection)
        await cron.aschedule(job, key="cancelled")
        cron.schedule_many("other", [{}] * 3)
        async with AsyncSession(engine) as session, session.begin():
            await cron.aschedule(job, key="committed", connection=session)
            assert await cron.acancel(job, key="cancelled", connection=session) == 1
            assert await cron.acancel("other", connection=session) == 3

    asyncio.run(main())
    assert [event.key for event in cron.events()] == ["committed"]
    assert cron.run_due().succeeded == 1


def test_a_users_engine_serves_as_the_store_and_keeps_its_pool(make_cron, store_url, make_engine):
    engine = make_engine(store_url, poolclass=sa.QueuePool, pool_size=1, max_overflow=0, pool_timeout=1)
    cron = make_cron(engine)

    @cron.hook("job", every="hourly")
    def job():
        with engine.begin() as connection:
            current_run().fence(connection)

    assert cron.run_due().succeeded == 1


def test_psycopg2_serves_as_well(make_cron, make_database, make_engine):
    cron = make_cron(make_engine(make_database("postgresql").replace("+psycopg", "+psycopg2")))
    cron.hook("job", every="hourly")(lambda: None)
    cron.schedule_many("job", [{}, {"key": "k"}])
    assert cron.run_due().succeeded == 3


def test_a_finish_does_not_wait_for_an_open_fence(make_cron, server_url, make_engine):
    cron = make_cron(server_url)
    store = services_of(cron).store

    @cron.hook()
    def job():
        run = current_run()
        finish = Finish(RunEnd(run.id, "succeeded", 1, None, state_of(run).start.token), may_be_fenced=True)
        with make_engine(server_url).begin() as connection, closing(store.database.dedicated(10)) as session:
            run.fence(connection)
            # A wait would end in the server's own error.
            with pytest.raises(Contended, match="inside a fenced transaction"), session:
                store.claims.finish_and_claim(session, [finish], [], int)

    cron.schedule("job")
    cron.run_due()
    assert [(run.status, run.error) for run in cron.runs()] == [("succeeded", None)]


def test_fencing_another_database_still_asks_the_store_and_says_that_it_is_not_atomic(
    make_cron, sqlite_url, make_engine, caplog
):
    cron = make_cron(sqlite_url)

    @cron.hook("elsewhere", every="hourly")
    def job():
        with make_engine("sqlite://", poolclass=sa.NullPool).begin() as connection:
            current_run().fence(connection)

    assert cron.run_due().succeeded == 1
    assert "cannot be atomic" in caplog.text
