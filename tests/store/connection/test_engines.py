"""Engines and servers that are set up in less usual ways."""

import sqlite3

import pytest
import sqlalchemy as sa

from scheduler import current_run


def works(cron, engine):
    """Scheduling, claims, retries and fences, on our connections and on the caller's."""

    @cron.hook("job", retries=1, backoff="0s")
    def job(text):
        with engine.begin() as connection:
            current_run().fence(connection)
        if text == "fail" and current_run().attempt == 1:
            raise ValueError

    cron.hook("tidy", every="hourly")(lambda: None)
    for text in ("", "it's \\ \"", "fail"):
        cron.schedule("job", [text])
    for _ in range(2):
        with engine.begin() as connection:
            cron.schedule("job", ["keyed"], key="one", if_exists="replace", connection=connection)
    reports = [cron.run_due(), cron.run_due()]
    cron.pause("job"), cron.pause("job"), cron.resume("job")
    engine.dispose()
    assert (sum(report.succeeded for report in reports), sum(report.failed for report in reports)) == (5, 1)
    assert [finding for finding in cron.health().findings if finding.severity == "error"] == []


def test_an_engine_whose_creator_alone_knows_the_database(make_cron, store_url):
    import psycopg
    import pymysql

    url = sa.make_url(store_url)
    connect = {
        "sqlite": lambda: sqlite3.connect(url.database, check_same_thread=False),
        "mysql": lambda: pymysql.connect(**url.translate_connect_args(username="user")),
        "postgresql": lambda: psycopg.connect(**url.translate_connect_args(username="user", database="dbname")),
    }[url.get_backend_name()]
    engine = sa.create_engine(f"{url.drivername}://", creator=connect, poolclass=sa.QueuePool)
    works(make_cron(engine), engine)


def test_an_engine_that_prepares_every_statement(make_cron, make_database):
    engine = sa.create_engine(make_database("postgresql"), connect_args={"prepare_threshold": 0})
    works(make_cron(engine), engine)


@pytest.mark.parametrize("mode", ["ORACLE", "ORACLE,EMPTY_STRING_IS_NULL", "ANSI,NO_BACKSLASH_ESCAPES", "MSSQL"])
def test_a_server_in_another_sql_mode(make_cron, make_database, mariadb, mode):
    url = make_database("mariadb")
    mariadb.admin("SET GLOBAL sql_mode = %s", [mode])
    try:
        works(make_cron(url), sa.create_engine(url))
    finally:
        mariadb.admin("SET GLOBAL sql_mode = DEFAULT")
