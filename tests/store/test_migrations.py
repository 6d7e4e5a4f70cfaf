import pytest
import sqlalchemy as sa

from scheduler import ConfigurationError
from scheduler.app import services_of
from tests.cli.commands import hookcron
from tests.support.racing import race

BOOT = """
from scheduler import Scheduler, current_run
def main(url, number, note):
    cron = Scheduler(url)
    cron.hook("resync", every="hourly")(lambda: note(current_run().id))
    assert not cron.run_due().errors
"""


def test_sixteen_processes_boot_together_on_an_empty_database(store_url, cron, spawn, tmp_path):
    assert len(race(spawn, tmp_path, BOOT, store_url, processes=16)) == 1
    assert len(cron.events()) == len(cron.runs()) == 1


def test_a_newer_schema_is_refused(make_cron, store_url):
    store = services_of(make_cron(store_url)).store
    store.write(lambda session: session.execute(store.tables.schema.update().values(version=2)))
    with pytest.raises(ConfigurationError, match=r"version 2.*upgrade hookcron"):
        make_cron(store_url).schedule("job")


def test_a_set_up_that_was_cut_short_is_completed(make_cron, store_url):
    store = services_of(make_cron(store_url)).store
    with store.session() as session:
        next(index for index in store.tables.events.indexes if index.unique).drop(session.connection)
        store.tables.runs.drop(session.connection)
        session.execute(store.tables.schema.delete())
    assert make_cron(store_url).runs() == []
    with store.session() as session:
        assert any(index["unique"] for index in sa.inspect(session.connection).get_indexes("hookcron_events"))


def test_a_user_without_the_right_to_create_works_on_ready_tables(make_cron, server_url, database_server):
    make_cron(server_url).events()
    url = sa.make_url(server_url)
    user, rights = url.database, "SELECT, INSERT, UPDATE, DELETE"
    if url.get_backend_name() == "postgresql":
        grants = [
            f"CREATE USER {user} PASSWORD 'plain'",
            f"GRANT {rights} ON ALL TABLES IN SCHEMA public TO {user}",
            f"GRANT USAGE ON ALL SEQUENCES IN SCHEMA public TO {user}",
        ]
    else:
        grants = [f"CREATE USER {user} IDENTIFIED BY 'plain'", f"GRANT {rights} ON {url.database}.* TO {user}"]
    for grant in grants:
        database_server.admin(grant, database=url.database)
    cron = make_cron(url.set(username=user, password="plain"))
    cron.hook("job", every="hourly")(lambda: None)
    cron.schedule("job")
    assert cron.run_due().succeeded == 2


def test_a_store_with_the_steps_of_a_later_release_opens_as_it_is(make_cron, sqlite_url):
    store = services_of(make_cron(sqlite_url)).store
    marks = store.tables.marks
    with store.session() as session:
        session.run("ALTER TABLE hookcron_events ADD COLUMN later INTEGER")
        session.execute(marks.update().where(marks.c.name == "steps").values(value=99))
    cron = make_cron(sqlite_url)
    cron.hook("job", every="hourly")(lambda: None)
    assert cron.run_due().succeeded == 1
    hookcron(cron, "migrate")
    with store.session() as session:
        assert session.execute(sa.select(marks.c.value).where(marks.c.name == "steps")).scalar() == 99
