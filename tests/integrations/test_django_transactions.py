"""Scheduling, cancelling and fencing inside ``atomic()``, on each driver that Django uses."""

import textwrap

import pytest
from sqlalchemy import make_url

from tests.integrations.sites import append, copy_example, django_database, finish

DRIVERS = {
    "psycopg2": "import sys; sys.modules['psycopg'] = None",
    "pymysql": "import pymysql; pymysql.install_as_MySQLdb()",
}
PRELUDE = """
import threading, time
from contextlib import contextmanager
from unittest import TestCase

import django
django.setup()
from django.db import connection, transaction
from scheduler import EventExists, InvalidInput, RunDisplaced, current_run
from scheduler.app import services_of
from scheduler.integrations.django import cron, fence
from shop.models import Order

raises = TestCase().assertRaises
with connection.schema_editor() as editor:
    editor.create_model(Order)

def keys():
    return sorted(event.key for event in cron.events("mail"))

@contextmanager
def rolled_back():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)
"""
FOLLOWS_THE_TRANSACTION = """
with rolled_back():
    Order.objects.create(item="dropped")
    cron.schedule("mail", key="dropped")
    cron.schedule_many("mail", [{"key": "dropped too"}])
assert keys() == [] and not Order.objects.exists()

with transaction.atomic():
    Order.objects.create(item="kept")
    event = cron.schedule("mail", ["é 😀 100%s"], key="kept 😀", delay="1h")
    assert cron.schedule_many("mail", [{"key": "a"}, {"key": "b", "args": [[1]]}]) == 2
    with rolled_back():
        cron.schedule("mail", key="in a savepoint")
    with raises(InvalidInput):
        cron.schedule("mail", delay="soon")
    assert keys() == []
assert keys() == ["a", "b", "kept 😀"] and Order.objects.count() == 1
(stored,) = cron.events("mail", key="kept 😀")
assert (stored.args, stored.due_at, event.id) == (event.args, event.due_at, stored.id if LENT else 0)

with rolled_back():
    assert cron.cancel("mail") == 3
assert len(keys()) == 3

with transaction.atomic():
    with raises(EventExists):
        cron.schedule("mail", key="a", if_exists="error")
    cron.schedule("mail", [2], key="a", if_exists="replace")
    args = [[1]]
    assert cron.cancel("mail", args=args) == 1
    args[0].clear()
    assert len(keys()) == 3
assert keys() == ["a", "kept 😀"] and cron.events("mail", key="a")[0].args == [2]
"""
IS_PART_OF_IT = """
ran = []
cron.hook("other", concurrency=1)(lambda: ran.append(1))
cron.hook("mail")(lambda number: ran.append(number))
cron.run_due()
cron.schedule("mail", [3], key="held")
raw = connection.connection
before = [repr(getattr(raw, name, None)) for name in ("cursor_factory", "cursorclass", "_notice_handlers")]
with transaction.atomic():
    cron.schedule("other", key="open")
    cron.cancel("mail", key="held")
    with connection.cursor() as cursor:
        cursor.execute("SELECT COUNT(*) FROM hookcron_events WHERE event_key = 'open'")
        assert cursor.fetchone() == (1,)
    assert not connection.run_on_commit

    # While it stays open, others schedule and run.
    other = threading.Thread(target=lambda: (cron.schedule("other"), cron.run_due()))
    other.start()
    other.join()
    assert ran == [2, 1]
assert before == [repr(getattr(raw, name, None)) for name in ("cursor_factory", "cursorclass", "_notice_handlers")]
assert connection.connection is raw and connection.get_autocommit()

with raises(django.db.DatabaseError), transaction.atomic():
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()" if connection.vendor == "postgresql" else "SELECT CONNECTION_ID()")
        kill = ("SELECT pg_terminate_backend(%d, 9000)" if connection.vendor == "postgresql" else "KILL %d")
        services_of(cron).store.read(lambda session: session.run(kill % cursor.fetchone()))
    cron.schedule("mail", [4], key="lost")
with transaction.atomic():
    cron.schedule("mail", [5], key="afterwards", delay="1h")
assert keys() == ["afterwards", "kept 😀"]
"""
FENCES = """
@cron.hook()
def fenced(displaced):
    with raises(transaction.TransactionManagementError):
        fence()
    runs = services_of(cron).store.tables.runs
    row = runs.c.id == current_run().id
    if displaced:
        services_of(cron).store.write(lambda session: session.execute(runs.delete().where(row)))
    try:
        with transaction.atomic():
            Order.objects.create(item=f"fenced {displaced}")
            fence()
            if LENT:  # What a takeover would try.
                with raises(Exception):
                    query = runs.select().where(row).with_for_update(nowait=True)
                    services_of(cron).store.write(lambda session: session.execute(query))
    except RunDisplaced:
        Order.objects.create(item="told")

for displaced in (False, True):
    cron.schedule(fenced, [displaced])
    cron.run_due()
assert [order.item for order in Order.objects.order_by("id")] == ["kept", "fenced False", "told"], cron.runs(fenced)
assert cron.runs(fenced)[-1].status == "succeeded"
"""


@pytest.fixture
def run(spawn, tmp_path):
    copy_example("django_site", tmp_path)

    def run(url, source, settings=""):
        append(tmp_path / "shop/settings.py", settings)
        append(tmp_path / "shop/settings.py", "INSTALLED_APPS = INSTALLED_APPS[-2:]")
        env = django_database(url, pymysql=DRIVERS["pymysql"] in settings) | {"DJANGO_SETTINGS_MODULE": "shop.settings"}
        return finish(spawn(PRELUDE + textwrap.dedent(source), env=env))

    return run


@pytest.mark.parametrize(
    ("kind", "driver"),
    [("postgresql", "psycopg"), ("postgresql", "psycopg2"), ("mariadb", "pymysql"), ("mysql", "mysqldb")],
)
def test_on_djangos_own_database_a_change_is_part_of_the_transaction(run, make_database, kind, driver):
    uses_it = f"assert services_of(cron).store.database.url.get_driver_name() == {driver!r}\n"
    source = "LENT = True\n" + uses_it + FOLLOWS_THE_TRANSACTION + IS_PART_OF_IT + FENCES
    run(make_database(kind), source, DRIVERS.get(driver, ""))


def test_on_sqlite_a_change_is_made_on_commit(run, sqlite_url):
    run(sqlite_url, "LENT = False\n" + FOLLOWS_THE_TRANSACTION + FENCES)


def test_a_store_in_another_database_is_changed_on_commit(run, make_database, make_cron):
    store = make_database("postgresql")
    run(make_database("postgresql"), "LENT = False\n" + FOLLOWS_THE_TRANSACTION, f"HOOKCRON = {{'URL': {store!r}}}")
    assert len(make_cron(store).events("mail")) == 2


def test_a_url_with_another_driver_may_lead_to_djangos_own_database(run, make_database):
    url = make_database("mariadb")
    run(url, "LENT = True\n" + FOLLOWS_THE_TRANSACTION, f"HOOKCRON = {{'URL': {url!r}}}")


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

    run(url, "LENT = True\n" + FOLLOWS_THE_TRANSACTION, settings)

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
    source = """
        with transaction.atomic():
            assert cron.schedule("mail").id
        assert services_of(cron).store.read(lambda session: session.run("SHOW STATUS LIKE 'Ssl_cipher'").fetchone()[1])
    """
    run(url, source, settings)


def test_runs_recover_from_lost_and_timed_out_connections(run, make_database):
    settings = 'DATABASES["default"].update(CONN_MAX_AGE=None, OPTIONS={"init_command": "SET wait_timeout = 2"})'
    source = """
        from asgiref.sync import sync_to_async
        used = []

        def use():
            Order.objects.create()
            used.append(connection.connection)

        cron.hook("plain")(use)

        @cron.hook("awaited")
        async def awaited():
            await sync_to_async(use)()

        def run_both():
            cron.schedule_many("plain", [{}, {}])
            cron.schedule_many("awaited", [{}, {}])
            assert cron.run_due().succeeded == 4, cron.runs()

        run_both()
        assert len(set(map(id, used))) == 4 and not any(raw.open for raw in used)
        time.sleep(2.5)  # Past the server's wait_timeout.
        run_both()
    """
    run(make_database("mariadb"), source, settings)
