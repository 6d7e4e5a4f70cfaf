"""However a store got its schema, it is the same one."""

import copy
import re

import pytest

from scheduler.app import services_of
from scheduler.store.schema import STEPS
from tests.cli.commands import hookcron
from tests.upgrades.releases import COMMITS
from tests.upgrades.stores import add_rows, describe_schema, execute


def another(make_database, request):
    return make_database(request.node.callspec.params["store_url"])


def step_of(part):
    return part.info.get("since") or part.table.info["since"]


def up_to(step, schema, tables):
    """Leaves out of a described schema what the later steps add."""
    schema = copy.deepcopy(schema)
    for table in tables.metadata.tables.values():
        for kind, parts in (("columns", table.columns), ("indexes", table.indexes)):
            for part in parts:
                if step_of(part) > step:
                    del schema[table.name][kind][part.name]
        if step_of(table) > step:
            del schema[table.name]
    return schema


@pytest.mark.parametrize("number", COMMITS)
def test_a_released_step_never_changes_and_its_store_migrates_to_a_new_ones_schema(
    release, number, cron, make_cron, store_url, make_database, request
):
    cron.events()
    fresh = describe_schema(store_url)
    released = release(number).create_store(another(make_database, request))
    assert describe_schema(released) == up_to(number, fresh, services_of(cron).store.tables)
    make_cron(released).events()
    assert describe_schema(released) == fresh


def test_the_printed_statements_do_what_migrate_does(release, make_cron, store_url, make_database, request):
    empty, expected = another(make_database, request), another(make_database, request)
    assert "Added hookcron_events.\n" in hookcron(make_cron(expected), "migrate").stdout
    add_rows(release(1).create_store(store_url), 10_100)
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
    make_cron(expected := another(make_database, request)).events()
    schema = describe_schema(expected)
    assert describe_schema(store_url) == schema
    made = len(schema) + sum(len(table["indexes"]) for table in schema.values())
    assert (status, deaths) == (0, made + 2)  # The store's id, and the count of steps
    assert len(execute(store_url, "SELECT * FROM hookcron_schema")) == 1


def test_a_step_adds_nothing_that_would_fail_an_older_releases_insert(make_cron, sqlite_url):
    for table in services_of(make_cron(sqlite_url)).store.tables.metadata.tables.values():
        assert all(step_of(table) <= step_of(part) <= STEPS for part in [*table.columns, *table.indexes])
        for column in table.columns:
            assert step_of(column) == step_of(table) or column.nullable or column.server_default is not None, column
        for index in table.indexes:
            assert step_of(index) == step_of(table) or not index.unique, index
