"""Scheduling, cancelling and fencing inside ``atomic()``, on each driver that Django uses."""

import sys

import pytest
from sqlalchemy import make_url

from tests.integrations.sites import append, django_database, finish

BY_HAND = "follows_a_transaction_that_is_managed_by_hand"
DRIVERS = {
    "psycopg2": "import sys; sys.modules['psycopg'] = None",
    "pymysql": "import pymysql; pymysql.install_as_MySQLdb()",
}


@pytest.fixture
def run(spawn, project, tmp_path):
    def run(url, arguments, settings=""):
        append(tmp_path / "shop/settings.py", settings)
        append(tmp_path / "shop/settings.py", "INSTALLED_APPS = INSTALLED_APPS[-2:]")
        env = django_database(url, pymysql=DRIVERS["pymysql"] in settings) | {"DJANGO_SETTINGS_MODULE": "shop.settings"}
        return finish(spawn([sys.executable, "check_transactions.py", *arguments.split()], env=env))

    return run


@pytest.mark.parametrize(
    ("kind", "driver"),
    [("postgresql", "psycopg"), ("postgresql", "psycopg2"), ("mariadb", "pymysql"), ("mysql", "mysqldb")],
)
def test_on_djangos_own_database_a_change_is_part_of_the_transaction(run, make_database, kind, driver):
    arguments = f"--lent --driver={driver} follows_the_transaction is_part_of_it fences checkpoints {BY_HAND}"
    run(make_database(kind), arguments, DRIVERS.get(driver, ""))


def test_on_sqlite_a_change_is_made_on_commit(run, sqlite_url):
    run(sqlite_url, f"follows_the_transaction fences gives_ids_that_lead_to_outcomes checkpoints {BY_HAND}")


def test_a_store_in_djangos_own_sqlite_file_is_part_of_the_transaction(run, sqlite_url):
    run(
        sqlite_url,
        f"--lent follows_the_transaction gives_ids_that_lead_to_outcomes checkpoints {BY_HAND}",
        f"HOOKCRON = {{'URL': {sqlite_url!r}}}",
    )


@pytest.mark.parametrize("kind", ["postgresql", "mariadb"])
def test_a_store_in_another_database_is_changed_on_commit(run, make_database, make_cron, kind):
    store = make_database(kind)
    run(
        make_database("postgresql"),
        f"follows_the_transaction gives_ids_that_lead_to_outcomes checkpoints {BY_HAND}",
        f"HOOKCRON = {{'URL': {store!r}}}",
    )
    assert len(make_cron(store).events("mail")) == 2


def test_a_url_with_another_driver_may_lead_to_djangos_own_database(run, make_database):
    url = make_database("mariadb")
    run(url, "--lent follows_the_transaction", f"HOOKCRON = {{'URL': {url!r}}}")


def test_the_store_takes_postgresqls_socket_role_and_search_path(run, make_database, postgresql):
    url = make_database("postgresql")
    name = make_url(url).database
    postgresql.admin("CREATE SCHEMA shop AUTHORIZATION hookcron", database=name)
    settings = f"""
        DATABASES["default"].update(
            HOST={str(postgresql.directory)!r}, USER="postgres", PASSWORD="",
            OPTIONS={{"options": "-c search_path=shop", "assume_role": "hookcron", "server_side_binding": True}},
        )
    """

    run(url, "--lent follows_the_transaction", settings)

    where = "SELECT schemaname, tableowner FROM pg_tables WHERE tablename = 'hookcron_events'"
    assert postgresql.admin(where, database=name) == [("shop", "hookcron")]


def test_the_store_takes_mysqls_option_file_and_tls(run, make_database, mysql, tmp_path):
    url = make_database("mysql")
    (tmp_path / "my.cnf").write_text(f"[client]\ndatabase={make_url(url).database}\npassword={mysql.password}\n")
    settings = """
        DATABASES["default"].update(
            NAME="", PASSWORD="", OPTIONS={"read_default_file": "./my.cnf", "ssl": {"cipher": "DEFAULT"}, "ssl_mode": "REQUIRED"}
        )
    """  # noqa: E501
    run(url, "uses_tls", settings)


def test_runs_recover_from_lost_and_timed_out_connections(run, make_database):
    settings = 'DATABASES["default"].update(CONN_MAX_AGE=None, OPTIONS={"init_command": "SET wait_timeout = 2"})'
    run(make_database("mariadb"), "recovers_connections", settings)


@pytest.mark.parametrize("kind", ["sqlite", "postgresql", "mariadb"])
def test_a_run_gets_no_connection_that_another_broke_or_changed(run, make_database, kind):
    run(make_database(kind), "reuses_only_sound_connections")


@pytest.mark.parametrize(("site", "store"), [("sqlite", None), ("postgresql", "mariadb"), ("mariadb", "postgresql")])
def test_a_killed_process_leaves_no_order_without_its_task(spawn, project, tmp_path, make_database, site, store):
    append(tmp_path / "shop/settings.py", f"HOOKCRON = {{'URL': {store and make_database(store)!r}}}")
    append(tmp_path / "shop/settings.py", "INSTALLED_APPS = INSTALLED_APPS[-2:]")
    env = django_database(make_database(site)) | {"DJANGO_SETTINGS_MODULE": "shop.settings"}
    output = finish(spawn([sys.executable, "check_outbox.py"], env=env))
    assert output.count("passed check_") == (tmp_path / "check_outbox.py").read_text().count("\ndef check_")
