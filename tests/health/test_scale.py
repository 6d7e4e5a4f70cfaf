import sqlalchemy as sa

from scheduler.app import services_of
from scheduler.operations.health import inspect
from scheduler.operations.reports import suspect_events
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


def test_a_pages_brief_check_samples_less_only_in_a_large_store(local, monkeypatch):
    def kinds(**options):
        services = services_of(local)
        return {
            each.kind for each in inspect(services.store, services.registry, services.settings, **options)[0].findings
        }

    local.schedule_many("mail", [{"args": [n] * (1 + (n == 150)), "delay": 60 + n} for n in range(300)])
    local.hook("mail")(lambda n: None)
    assert kinds(brief=True) == {"arguments"}
    monkeypatch.setattr(suspect_events, "NEWEST", 10)
    assert (kinds(), kinds(brief=True)) == ({"arguments"}, set())
    local.hook("mail")(lambda n, added_by_a_deploy: None)
    assert kinds(brief=True) == {"arguments"}
