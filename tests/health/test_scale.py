import sqlalchemy as sa

from scheduler.app import services_of
from scheduler.operations.reports.overview import read_overview
from scheduler.store.runs import is_open
from tests.support.history import fill, hook_names


def test_a_filled_store_is_summed_up_and_healthy(cron):
    for name in hook_names(4):
        cron.hook(name)(print)
    fill(cron, runs=970, events=100, hooks=4)
    cron.run_due()

    overview = read_overview(services_of(cron).store)

    assert [(name, hook.pending, hook.due) for name, hook in overview.hooks.items()] == [
        (name, 25, 0) for name in hook_names(4)
    ]
    assert sum(stat.runs for stat in overview.run_stats if stat.status == "failed") == 20
    for name, hook in overview.hooks.items():
        assert hook.next_event.id == cron.events(name, limit=1)[0].id
        assert hook.last_run.id == cron.runs(name, limit=1)[0].id
        assert hook.last_success.id == cron.runs(name, status="succeeded", limit=1)[0].id
    assert {finding.kind for finding in cron.health().findings} == {"given_up"}


def test_an_analysed_sqlite_store_finds_open_runs_by_their_index(local):
    fill(local, runs=2000, events=0)
    store = services_of(local).store
    query = sa.select(store.tables.runs).where(is_open(store.tables.runs))
    with store.session() as session:
        sql = query.compile(session.connection, compile_kwargs={"literal_binds": True})
        steps = [step[-1] for step in session.run(f"EXPLAIN QUERY PLAN {sql}").fetchall()]
    assert any(step.startswith("SEARCH") for step in steps) and not any(step.startswith("SCAN") for step in steps)
