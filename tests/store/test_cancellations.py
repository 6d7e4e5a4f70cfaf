"""A cancel takes what it names, with its retries, and nothing else."""

import pytest
import sqlalchemy as sa

from scheduler.app import services_of
from scheduler.scheduling.manual_runs import ManualRuns
from tests.support.health import rows


def test_arguments_that_were_replaced_no_longer_match(cron, store_url):
    cron.schedule("job", [1], key="k")
    with sa.create_engine(store_url, poolclass=sa.NullPool).begin() as caller:
        cron.schedule("job", [2], key="k", if_exists="replace", connection=caller)
        assert cron.cancel("job", args=[1], connection=caller) == 0
    assert [event.args for event in cron.events()] == [[2]]


def replace_and_cancel_in_mid_run(cron):
    @cron.hook("job", retries=1, backoff=0)
    def job(n):
        if len(cron.runs()) == 1:
            cron.schedule(job, [2], every="1h", delay=0, key="k", if_exists="replace")
            cron.cancel(job, args=[1])
        raise ValueError("no luck")

    event = cron.schedule(job, [1], every="1h", key="k")
    for _ in range(4):
        cron.run_due()
    return event


def test_cancelling_old_arguments_spares_the_retries_of_the_new_ones(cron):
    replace_and_cancel_in_mid_run(cron)
    assert [(run.args, run.attempt) for run in cron.runs()] == [([2], 2), ([2], 1), ([1], 1)]


def test_a_key_that_a_cancelled_row_still_holds_does_not_hang_its_next_writer(make_cron, sqlite_url):
    cron = make_cron(sqlite_url)
    event, store = replace_and_cancel_in_mid_run(cron), services_of(cron).store
    cron.schedule("job", [1], every="1h", delay="1h", key="k", if_exists="replace")
    for _ in range(2):
        [row] = [row for row in rows(cron, "events") if row.id == event.id]
        store.write(lambda session, row=row: ManualRuns(store).make_due(session, row, None))
    assert event.id in [each.id for each in cron.events()]


@pytest.mark.parametrize("lent", [False, True])
def test_arguments_that_were_cancelled_and_are_saved_again_get_their_retries(cron, store_url, lent):
    cron.events()
    with sa.create_engine(store_url, poolclass=sa.NullPool).begin() as caller:
        caller.execute(sa.text("SELECT * FROM hookcron_events")).all()  # On MySQL, this takes the caller's snapshot.
        replace_and_cancel_in_mid_run(cron)
        connection = caller if lent else None
        cron.schedule("job", [1], every="1h", delay=0, key="k", if_exists="replace", connection=connection)
    for _ in range(2):
        cron.run_due()
    assert [(run.args, run.attempt) for run in cron.runs(limit=2)] == [([1], 2), ([1], 1)]
