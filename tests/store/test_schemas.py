"""Several stores on one server: in schemas of one PostgreSQL database, or behind ``schema_translate_map``."""

import pytest
import sqlalchemy as sa

from scheduler import ConfigurationError
from scheduler.store.dialects.base import lock_key


@pytest.fixture
def make_engine(make_cron):
    engines = []

    def make(url, schema=None):
        options = {} if schema is None else {"schema_translate_map": {None: schema}}
        engines.append(sa.create_engine(url, execution_options=options))
        return engines[-1]

    yield make
    for engine in engines:
        engine.dispose()


@pytest.fixture
def make_schema(make_database, make_engine):
    def make(url, kind, name):
        if kind != "postgresql":
            return sa.make_url(make_database(kind)).database
        with make_engine(url).begin() as connection:
            connection.execute(sa.schema.CreateSchema(name))
        return name

    return make


def searching(url, path):
    return sa.make_url(url).update_query_dict({"options": f"-csearch_path={path}"})


def runs_while_locked(cron, holder):
    cron.hook("sync")(lambda *args: None)
    cron.schedule("sync")
    with holder.lock("sync"):
        return cron.run_due().succeeded == 1


def test_stores_in_two_schemas_do_not_block_each_other(make_cron, make_database, make_schema):
    url = make_database("postgresql")
    one, two = (make_cron(searching(url, make_schema(url, "postgresql", name))) for name in ("one", "two"))
    assert runs_while_locked(one, two)
    assert runs_while_locked(make_cron(url), two)


def test_a_store_in_public_keeps_the_lock_names_of_release_1(make_cron, make_database, make_schema, make_engine):
    url = make_database("postgresql")
    make_cron(url).events()
    cron = make_cron(searching(url, make_schema(url, "postgresql", "empty") + ",public"))
    number = int.from_bytes(lock_key(sa.make_url(url).database, "hookcron_", "sync")[:8], signed=True)
    with cron.lock("sync"), make_engine(url).connect() as connection:
        assert connection.scalar(sa.select(sa.func.pg_try_advisory_lock(number))) is False


def test_a_database_that_only_lends_its_locks_is_shared_by_every_schema(make_cron, make_database, make_schema):
    url = make_database("postgresql")
    locks = url, searching(url, make_schema(url, "postgresql", "other"))
    assert not runs_while_locked(*(make_cron(make_database("sqlite"), lock=lock) for lock in locks))


@pytest.mark.parametrize("kind", ["mariadb", "postgresql"])
def test_an_engines_schema_map_places_the_store(make_cron, make_database, make_schema, make_engine, kind):
    url = make_database(kind)
    (plain := make_cron(url)).events()
    schema = make_schema(url, kind, "Shop :eu")
    engine = make_engine(url, schema)
    cron = make_cron(engine)
    assert runs_while_locked(cron, plain)

    with engine.begin() as connection:
        cron.schedule("sync", [1], connection=connection)
    with make_engine(url).begin() as connection:
        cron.schedule("sync", [2], connection=connection)
    assert (len(cron.events()), plain.events(), plain.runs()) == (2, [], [])
    assert sa.inspect(engine).has_table("hookcron_events", schema)


def test_a_callers_schema_map_does_not_move_the_store(make_cron, make_database, make_engine):
    url = make_database("postgresql")
    cron = make_cron(url)
    with make_engine(url, "tenant").begin() as connection:
        cron.schedule("sync", connection=connection)
    assert len(cron.events()) == 1


def test_a_store_that_release_1_put_outside_the_mapped_schema_stays_in_use(
    make_cron, make_database, make_schema, make_engine, caplog
):
    url = make_database("postgresql")
    make_cron(url).schedule("sync")
    engine = make_engine(url, make_schema(url, "postgresql", "shop"))
    with engine.begin() as connection:
        connection.exec_driver_sql("DELETE FROM hookcron_marks")  # Release 1 made a store without any.
    cron = make_cron(engine)
    cron.hook("sync")(lambda *args: None)
    with engine.begin() as connection:
        cron.schedule("sync", key="second", connection=connection)
    assert cron.run_due().succeeded == 2
    assert "schema_translate_map" in caplog.text


@pytest.mark.parametrize("used_before", [False, True], ids=["at once", "after a first write"])
@pytest.mark.parametrize("kind", ["mariadb", "postgresql"])
def test_a_caller_that_has_switched_to_a_tenant_with_a_store_of_its_own_still_reaches_ours(
    make_cron, make_database, make_schema, make_engine, kind, used_before
):
    url = make_database(kind)
    schema = make_schema(url, kind, "tenant")
    cron, tenant = make_cron(url), make_cron(make_engine(url, schema))
    tenant.schedule("old")
    cron.schedule("old")
    with make_engine(url).begin() as connection:
        if used_before:
            cron.cancel("none", connection=connection)
        connection.exec_driver_sql(f"USE {schema}" if kind == "mariadb" else f"SET search_path = {schema}")
        cron.schedule("new", key="a", connection=connection)
        cron.schedule_many("new", [{}, {"key": "a"}], if_exists="replace", connection=connection)
        cron.cancel("old", connection=connection)
    assert [[event.hook for event in each.events()] for each in (cron, tenant)] == [["new", "new"], ["old"]]


@pytest.mark.parametrize("kind", ["sqlite", "postgresql", "mariadb"])
def test_a_callers_temporary_table_swallows_no_event(make_cron, make_database, make_engine, kind):
    url = make_database(kind)
    cron = make_cron(url)
    with make_engine(url).begin() as connection:
        cron.schedule("first", connection=connection)
        connection.exec_driver_sql("CREATE TEMPORARY TABLE hookcron_events AS SELECT * FROM hookcron_events")
        if kind == "mariadb":  # There no name reaches the real table.
            with pytest.raises(ConfigurationError, match="a temporary table hides"):
                cron.schedule("second", connection=connection)
        else:
            cron.schedule("second", connection=connection)
    assert len(cron.events()) == (1 if kind == "mariadb" else 2)
