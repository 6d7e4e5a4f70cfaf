"""A migration beside running workers, open transactions and other migrations."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from scheduler import StoreUnavailable, call
from scheduler.app import services_of
from scheduler.store import migrations
from scheduler.store.connection import database
from scheduler.store.dialects.base import lock_key
from scheduler.store.migrations import migration
from scheduler.store.schema import STEPS
from tests.cli.commands import hookcron
from tests.support.racing import race
from tests.support.waiting import wait_until
from tests.upgrades.measuring import migrate_beside_workers
from tests.upgrades.stores import add_failures, add_rows, connect, describe_schema, execute, steps_of

LARGE = 10_100  # From here on, PostgreSQL builds an index concurrently.
WAITING = {
    "postgresql": "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'",
    "mysql": "SELECT id FROM information_schema.processlist WHERE db = DATABASE() AND state LIKE '%metadata lock'",
}
BOOT = """
from scheduler import Scheduler
from scheduler.store.schema import STEPS
from tests.upgrades.stores import steps_of
import time
def main(url, number, note):
    note(Scheduler(url).schedule("job").id)
    while steps_of(url) < STEPS:
        time.sleep(0.2)
"""


def waiting(url):
    return execute(url, WAITING["postgresql" if url.startswith("postgresql") else "mysql"])


def is_migrated(url):
    return steps_of(url) == STEPS


@pytest.fixture
def first(release):
    """Its store lacks the most."""
    return release(1)


@pytest.fixture
def large_postgresql(first, make_database):
    add_rows(url := first.create_store(make_database("postgresql")), LARGE)
    return url


@pytest.fixture
def expected_schema(make_cron, make_database):
    make_cron(url := make_database("postgresql")).events()
    return describe_schema(url)


def old_snapshot(url):
    """A transaction that a concurrent index build waits for, though it has touched no table."""
    connection = connect(url, isolation_level="REPEATABLE READ")
    connection.exec_driver_sql("SELECT 1")
    return connection


def test_workers_keep_their_leases(old, new, store_url, tmp_path):
    add_rows(old.create_store(store_url), LARGE)
    add_failures(store_url)
    assert migrate_beside_workers(old, new, tmp_path, store_url, heartbeat=0.2).kept_lease
    assert is_migrated(store_url)


def test_eight_processes_upgrade_one_store_together(first, spawn, store_url, tmp_path):
    add_rows(first.create_store(store_url), LARGE)
    assert len(race(spawn, tmp_path, BOOT, store_url, processes=8)) == 8


def test_a_migration_that_waits_for_a_transaction_lets_other_work_past(first, make_cron, server_url):
    first.create_store(server_url)
    with ThreadPoolExecutor() as pool, connect(server_url) as reader:
        reader.exec_driver_sql("SELECT * FROM hookcron_events")
        first_use = pool.submit(make_cron(server_url).events)
        wait_until(lambda: waiting(server_url))
        pool.submit(execute, server_url, "DELETE FROM hookcron_events").result(20)
        assert not first_use.done()
        reader.rollback()
        assert first_use.result(20) == []


def test_a_first_use_gives_up_on_its_callers_own_lock(first, make_cron, server_url, monkeypatch):
    monkeypatch.setattr(migration, "BLOCKED_SECONDS", 0.1)
    cron = make_cron(first.create_store(server_url))
    with connect(server_url) as caller:
        caller.exec_driver_sql("SELECT * FROM hookcron_events")
        with pytest.raises(StoreUnavailable, match=r"open transactions.*`hookcron migrate`"):
            cron.schedule("job", connection=caller)
    assert cron.events() == []


@pytest.mark.parametrize("kind", ["sqlite", "mariadb", "mysql", "postgresql"])
def test_a_first_use_may_be_inside_a_transaction_that_has_read_and_written(first, make_cron, make_database, kind):
    add_rows(url := first.create_store(make_database(kind)), LARGE)
    execute(url, "CREATE TABLE orders (id INTEGER)")
    cron = make_cron(url)

    def place_order():
        with connect(url, isolation_level="SERIALIZABLE" if kind == "sqlite" else "REPEATABLE READ") as caller:
            caller.exec_driver_sql("SELECT * FROM orders")
            caller.exec_driver_sql("INSERT INTO orders VALUES (1)")
            cron.schedule("job", key="order:1", connection=caller)
            caller.commit()

    if kind == "mysql":  # It lets no snapshot read a table that has gained a column since.
        with pytest.raises(sa.exc.OperationalError, match="please retry transaction"):
            place_order()
    place_order()
    assert len(cron.events("job")) == len(execute(url, "SELECT * FROM orders")) == 1
    wait_until(lambda: is_migrated(url))


@pytest.mark.parametrize("victim", ["client", "backend"])
def test_an_index_build_that_is_killed_is_finished_at_the_next_start(
    new, make_cron, large_postgresql, expected_schema, tmp_path, victim
):
    url = large_postgresql
    (tmp_path / "empty.py").write_text("from scheduler import Scheduler\ncron = Scheduler()\n")
    with old_snapshot(url):
        process = new.start("-m", "scheduler", "--app", "empty", "migrate", HOOKCRON_URL=url)
        [(backend,)] = wait_until(lambda: waiting(url))
        process.kill_group()
        if victim == "backend":
            execute(url, f"SELECT pg_terminate_backend({backend}, 10000)")
        assert describe_schema(url)["hookcron_events"]["invalid indexes"] == 1
        assert make_cron(url).events("job") == []
        assert (waiting(url) == [(backend,)]) == (victim == "client")  # An orphan's build is left to finish.
    wait_until(lambda: is_migrated(url))
    assert describe_schema(url) == expected_schema


def test_a_long_index_build_outlasts_every_statement_timeout(make_cron, large_postgresql, monkeypatch):
    url = large_postgresql
    monkeypatch.setattr(database, "_STATEMENT_SECONDS", 1)
    monkeypatch.setattr(migration, "BLOCKED_SECONDS", 0.1)
    limits = ["statement_timeout", "lock_timeout", "idle_in_transaction_session_timeout"]
    limited = sa.make_url(url).update_query_dict({"options": " ".join(f"-c{name}=1500" for name in limits)})

    def migrate():
        store, added = services_of(make_cron(limited, wait_timeout=1)).store, []
        migrations.migrate(store.database, store.tables, added.append)
        return added

    with ThreadPoolExecutor() as pool, old_snapshot(url) as blocker:
        earlier = pool.submit(migrate)
        [(backend,)] = wait_until(lambda: waiting(url))
        second = pool.submit(migrate)
        long = f"SELECT 1 FROM pg_stat_activity WHERE pid = {backend} AND query_start < now() - interval '2.5s'"
        wait_until(lambda: execute(url, long) and waiting(url) == [(backend,)], 10)
        blocker.rollback()
        assert "hookcron_events_by_priority" in earlier.result(30)
        assert second.result(30) == []


def test_on_postgresql_one_process_migrates_at_a_time(make_cron, make_database, monkeypatch):
    monkeypatch.setattr(migration, "BLOCKED_SECONDS", 0.1)
    url, number = make_database("postgresql"), int.from_bytes(lock_key("migration", "hookcron_schema")[:8], signed=True)
    with connect(url) as rival:
        rival.exec_driver_sql(f"SELECT pg_advisory_xact_lock({number})")
        with pytest.raises(StoreUnavailable, match="another process"):
            make_cron(url).events()
    assert describe_schema(url) == {}


def test_a_store_migrates_through_a_pooler(make_cron, pgbouncer, large_postgresql, expected_schema):
    pooled = pgbouncer.start().url_for(large_postgresql)
    hookcron(make_cron(pooled, lock="lease"), "migrate")
    assert describe_schema(large_postgresql) == expected_schema
    assert execute(pooled, "SHOW lock_timeout") == [("0",)]
    assert execute(large_postgresql, "SELECT 1 FROM pg_locks WHERE locktype = 'advisory'") == []


def test_mysql_migrates_without_a_named_lock(first, make_cron, make_database):
    url, sent = first.create_store(make_database("mariadb")), []
    engine = sa.create_engine(url)

    @sa.event.listens_for(engine, "connect")
    def record(raw, _):
        query = raw.query
        raw.query = lambda sql, *more: sent.append(str(sql)) or query(sql, *more)

    make_cron(engine, lock="lease").events()
    assert any("ALTER TABLE" in sql for sql in sent)
    assert not any("GET_LOCK" in sql for sql in sent)


def test_a_user_who_may_not_alter_tables_is_told_the_command(first, make_cron, server_url, database_server):
    url = sa.make_url(first.create_store(server_url))
    user, rights = url.database, "SELECT, INSERT, UPDATE, DELETE"
    if url.get_backend_name() == "postgresql":
        create = f"CREATE USER {user} PASSWORD 'plain'"
        grant = f"GRANT {rights} ON ALL TABLES IN SCHEMA public TO {user}"
    else:
        create, grant = f"CREATE USER {user} IDENTIFIED BY 'plain'", f"GRANT {rights} ON {url.database}.* TO {user}"
    for statement in (create, grant):
        database_server.admin(statement, database=url.database)
    cron = make_cron(url.set(username=user, password="plain"))
    with pytest.raises(StoreUnavailable, match=r"refused a statement.*Run `hookcron migrate`"):
        cron.events()
    assert "ALTER TABLE hookcron_events ADD COLUMN priority" in hookcron(cron, "migrate", "--sql").stdout
    hookcron(make_cron(server_url), "migrate")
    assert cron.events() == []


@pytest.mark.parametrize("server_url", ["postgresql"], indirect=True)
def test_new_tables_get_the_rights_that_a_user_has_on_all_others(old, make_cron, server_url, database_server):
    url = sa.make_url(old.create_store(server_url))
    app, reader = f"{url.database} app%", f"{url.database}_reader"
    for statement in (
        f"CREATE USER \"{app}\" PASSWORD 'plain'",
        f'GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO "{app}"',
        f'GRANT USAGE ON ALL SEQUENCES IN SCHEMA public TO "{app}"',
        f"CREATE USER {reader}",
        f"GRANT SELECT ON hookcron_events TO {reader}",
    ):
        database_server.admin(statement, database=url.database)
    cron = make_cron(url.set(username=app, password="plain"))
    assert f'ON hookcron_groups TO "{app}"' in hookcron(cron, "migrate", "--sql").stdout
    hookcron(make_cron(server_url), "migrate")

    member, summary = cron.hook("member")(lambda: None), cron.hook("summary")(lambda: None)
    cron.schedule_many(member, [{}, {}], then=call(summary))
    wait_until(lambda: cron.run_due() and cron.runs("summary", status="succeeded"))
    may_read = f"SELECT has_table_privilege('{reader}', 'hookcron_groups', 'SELECT')"
    assert not database_server.admin(may_read, database=url.database)[0][0]
