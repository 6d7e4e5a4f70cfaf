"""Statements that the database will refuse however often they are sent."""

import sys
import time

import pytest
import sqlalchemy as sa

from scheduler import StoreUnavailable


def execute(url, sql):
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        connection.exec_driver_sql(sql)


def refuse(url, server, verb):
    """Returns a part of the database's message."""
    if url.startswith("postgresql"):
        execute(url, f"REVOKE {verb} ON hookcron_runs FROM CURRENT_USER")
        return "permission denied"
    trigger = f"CREATE TRIGGER refuse BEFORE {verb} ON hookcron_runs FOR EACH ROW"
    if server is None:
        execute(url, f"{trigger} BEGIN SELECT RAISE(ABORT, 'not allowed'); END")
    else:
        signal = "SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'not allowed'"
        server.admin(f"{trigger} {signal}", database=sa.make_url(url).database)
    return "not allowed"


def test_a_refused_finish_is_given_up_at_once_with_its_cause(cron, store_url, database_server, caplog):
    causes = []
    cron.hook("job")(lambda: causes.append(refuse(store_url, database_server, "UPDATE")))
    cron.schedule("job")
    began = time.monotonic()
    report = cron.run_due()
    assert time.monotonic() - began < 60  # An outage is waited out for 300 s.
    assert report.succeeded == 0
    assert causes[0] in caplog.text


def test_a_refused_claim_loses_neither_its_event_nor_the_finish_beside_it(cron, store_url, database_server, caplog):
    causes = []
    cron.hook("job")(lambda number: causes.append(refuse(store_url, database_server, "INSERT")))
    for number in (1, 2):
        cron.schedule("job", [number])
    cron.run_due()
    assert ([run.status for run in cron.runs()], len(cron.events())) == (["succeeded"], 1)
    assert causes[0] in caplog.text


def test_a_store_that_may_not_be_created_says_why(make_cron, make_database):
    url = make_database("postgresql")
    execute(url, "REVOKE CREATE ON SCHEMA public FROM pg_database_owner, PUBLIC")
    with pytest.raises(StoreUnavailable, match=r"refused a statement.*permission denied"):
        make_cron(url).events()


@pytest.mark.parametrize("command", [["work"], ["serve", "--port", "0"]], ids=lambda command: command[0])
def test_a_worker_does_not_wait_for_a_store_that_may_not_be_created(make_database, spawn, tmp_path, command):
    url = make_database("postgresql")
    execute(url, "REVOKE CREATE ON SCHEMA public FROM pg_database_owner, PUBLIC")
    (tmp_path / "site_jobs.py").write_text("from scheduler import Scheduler\ncron = Scheduler()\n")
    env = {"HOOKCRON_URL": url, "HOOKCRON_APP": "site_jobs", "HOOKCRON_TOKEN": "t" * 32}
    process = spawn([sys.executable, "-m", "scheduler", *command], env=env)
    assert process.wait(60) == 3
    assert "permission denied" in process.output()
