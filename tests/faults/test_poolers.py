"""PgBouncer in transaction mode, which can give one advisory lock to two clients."""

import pytest

from tests.faults import scenes


def test_the_default_lock_refuses_a_pooler_and_names_the_setting_to_use(make_stage, pgbouncer):
    stage = make_stage("postgresql")
    stage.schedule()
    stage.worker("tick", url=pgbouncer.url_for(stage.url))

    error = stage.wait_for("tick_failed").error
    assert error.startswith("ConfigurationError")
    assert 'lock="lease"' in error
    assert not stage.journal.find("start")
    assert len(stage.cron.events()) == 1


@pytest.mark.parametrize("lock", ["lease", "direct URL"])
def test_each_setting_that_it_names_keeps_the_promises_through_the_pooler(make_stage, pgbouncer, lock):
    stage = make_stage("postgresql", "lease" if lock == "lease" else "default")
    if lock == "direct URL":
        stage.lock = stage.url
    stage.url = pgbouncer.url_for(stage.url)
    holder = stage.holder()
    scene = scenes.displace if lock == "lease" else scenes.outlast
    scene(stage, holder, scenes.frozen(stage, holder.pid))
    stage.settle()

    stage.kill(stage.workers[1])  # Before there is work: a lease of the rival's would be too long to wait out.
    stage.schedule("die")
    numbers = stage.schedule_many([{}] * 200)
    for trigger in ("visits", "tick", "start"):
        stage.worker(trigger)

    stage.verify()
    assert stage.journal.find("start", number=numbers[-1])
    assert not stage.journal.find("tick_failed")
