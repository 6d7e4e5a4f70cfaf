from scheduler.store.overview import read_overview
from tests.support.history import fill, hook_names


def test_a_filled_store_is_summed_up_and_healthy(cron):
    for name in hook_names(4):
        cron.hook(name)(print)
    fill(cron, runs=970, events=100, hooks=4)
    cron.run_due()

    overview = read_overview(cron._core.store)

    assert [(name, hook.pending, hook.due) for name, hook in overview.hooks.items()] == [
        (name, 25, 0) for name in hook_names(4)
    ]
    assert sum(tally.runs for tally in overview.tallies if tally.status == "failed") == 20
    for name, hook in overview.hooks.items():
        assert hook.next_event.id == cron.events(name, limit=1)[0].id
        assert hook.last_run.id == cron.runs(name, limit=1)[0].id
        assert hook.last_success.id == cron.runs(name, status="succeeded", limit=1)[0].id
    assert cron.health().findings == ()
