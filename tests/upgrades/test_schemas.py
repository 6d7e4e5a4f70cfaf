"""However a store got its schema, it is the same one."""

import re

from scheduler.app import services_of
from scheduler.store.migrations import plan, steps
from scheduler.store.migrations.additions import AddColumn, AddTable
from tests.cli.commands import hookcron
from tests.upgrades.stores import add_rows, connect, describe_schema, execute


def another(make_database, request):
    return make_database(request.node.callspec.params["store_url"])


def test_the_first_step_makes_the_schema_of_release_1(old, cron, store_url, make_database, request, monkeypatch):
    monkeypatch.setattr(plan, "STEPS", steps.STEPS[:1])
    hookcron(cron, "migrate")
    assert describe_schema(store_url) == describe_schema(old.create_store(another(make_database, request)))


def test_a_migrated_store_a_new_one_and_the_queries_tables_agree(old, make_cron, store_url, make_database, request):
    fresh, declared = another(make_database, request), another(make_database, request)
    make_cron(old.create_store(store_url)).events()
    (cron := make_cron(fresh)).events()
    with connect(declared) as connection, connection.begin():
        services_of(cron).store.tables.metadata.create_all(connection)
    assert describe_schema(store_url) == describe_schema(fresh) == describe_schema(declared)


def test_the_printed_statements_do_what_migrate_does(old, make_cron, store_url, make_database, request):
    empty, expected = another(make_database, request), another(make_database, request)
    assert "Added hookcron_events.priority.\n" in hookcron(make_cron(expected), "migrate").stdout
    add_rows(old.create_store(store_url), 10_100)
    for url in (store_url, empty):
        cron, before = make_cron(url), describe_schema(url)
        script = hookcron(cron, "migrate", "--sql").stdout
        assert describe_schema(url) == before
        assert ("CONCURRENTLY" in script) == (url == store_url and url.startswith("postgresql"))
        execute(url, *script.split(";\n")[:-1])
        assert describe_schema(url) == describe_schema(expected)
        assert hookcron(cron, "migrate", "--sql").stdout == "-- The store is up to date.\n"
        assert re.fullmatch(r"The store at .* is up to date\.\n", hookcron(cron, "migrate").stdout)
        assert execute(url, "SELECT version FROM hookcron_schema") == [(1,)]


KILLED = """
import logging, os, signal, scheduler

class Die(logging.Handler):
    def emit(self, record):
        os.kill(os.getpid(), signal.SIGKILL)

logging.getLogger("hookcron").addHandler(Die())  # The migration logs each change.
logging.getLogger("hookcron").setLevel(logging.DEBUG)
cron, deaths = scheduler.Scheduler(), 0
while True:
    if not (child := os.fork()):
        cron.events()
        os._exit(0)
    if (status := os.wait()[1]) != signal.SIGKILL:
        break
    deaths += 1
print(status, deaths)
"""


def test_a_migration_that_is_killed_after_each_statement_goes_on(new, make_cron, store_url, make_database, request):
    status, deaths = map(int, new.run("-c", KILLED, HOOKCRON_URL=store_url).split())
    assert (status, deaths) == (0, sum(map(len, steps.STEPS)) + 2)  # The store's id, and the count of steps
    make_cron(expected := another(make_database, request)).events()
    assert describe_schema(store_url) == describe_schema(expected)
    assert len(execute(store_url, "SELECT * FROM hookcron_schema")) == 1


def test_a_step_adds_nothing_that_would_fail_an_older_releases_insert():
    for step in steps.STEPS[1:]:
        made = {addition.table for addition in step if isinstance(addition, AddTable)}
        for addition in (addition for addition in step if addition.table not in made):
            if isinstance(addition, AddColumn):
                assert addition.field.nullable or addition.field.default is not None, addition
            else:
                assert not addition.unique, addition
