"""A PostgreSQL primary stops and its streaming replica is promoted, with and without the last commits."""

import pytest

from scheduler.app import services_of
from tests.faults.matrix import FULL
from tests.faults.stage import LONG_LEASE
from tests.support.servers import PostgreSQL
from tests.support.servers.replica import Replica
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def primary():
    with PostgreSQL() as server:
        yield server


@pytest.fixture
def synchronous(primary):
    with Replica(primary, synchronous=True) as server:
        yield server


@pytest.fixture
def asynchronous(primary):
    with Replica(primary) as server:
        yield server


def findings(cron):
    return [finding.kind for finding in cron.health().findings]


@pytest.mark.parametrize("lock", ["default", "lease"] if FULL else ["default"])
def test_with_a_synchronous_replica_every_event_runs_once(primary, synchronous, stage_on, lock):
    stage = stage_on(synchronous.url_of_both(primary.url), primary, lock=lock, lease=LONG_LEASE)
    stage.hooks = {"job": {"concurrency": 4}}
    stage.schedule_many([{"seconds": 0.01}] * 560)
    holding = stage.schedule_many([{"act": "hold"}] * 4)  # They fill every slot, so work is left however late the kill.
    stage.schedule_many([{"seconds": 0.01}] * 36)
    for _ in range(3):
        stage.worker("tick", settings={"threads": 2, "lease": 10})
    stage.wait(lambda: len(stage.journal.find("start")) > 100, "the workers did not start")
    stage.risk_lock()
    primary.kill()
    before = len(stage.journal.find("start"))
    for number in holding:
        stage.open_gate(number)
    synchronous.promote()
    stage.journal.note("healed")
    stage.verify()
    assert before < len(stage.journal.find("start")) == 600
    assert {run.status for run in stage.cron.runs(limit=None)} == {"succeeded"}
    assert "went_back" not in findings(stage.cron)
    assert "back in time" not in stage.logs()


def test_a_run_that_a_lagging_replica_never_saw_is_told_and_fenced_off(primary, asynchronous, stage_on):
    stage = stage_on(asynchronous.url_of_both(primary.url), primary)
    number = stage.schedule("hold_then_write")
    asynchronous.fall_behind()
    stage.worker("tick", settings={"lease": LONG_LEASE}, interval=3600)
    old = stage.wait_for("start", number=number)
    stage.wait_for("pass", pid=old.pid)
    stage.freeze(old.pid)  # So that the new holder is sure to come first.
    primary.kill()
    asynchronous.promote()
    new = stage.wait_for("start", pid=stage.rival())
    assert (new.number, new.run) == (old.number, old.run)

    stage.thaw(old.pid)
    stage.wait_for("told", pid=old.pid)
    wait_until(lambda: "went_back" in findings(stage.cron))
    assert "went back in time" in stage.logs()

    stage.freeze(new.pid)
    stage.release(old)
    stage.wait_for("refused", pid=old.pid)
    stage.wait_for("ticked", pid=old.pid)
    assert (stage.status_of(new), stage.writes()) == ("running", set())
    stage.thaw(new.pid)
    stage.settle()
    assert (stage.status_of(new), stage.writes()) == ("succeeded", {new.run})
    assert [entry.pid for entry in stage.journal.find("told")] == [old.pid]


@pytest.mark.parametrize(
    "form",
    [
        "postgres://{user}@{replica},{primary}/test_main",
        " postgresql+psycopg://{user}@{replica},{primary}/test_main?sslmode=prefer ",
        "postgresql://{user}@/test_main?host={replica}&host={primary}",
    ],
)
def test_a_url_with_several_hosts_leads_to_the_one_that_takes_writes(postgresql, make_cron, form):
    with Replica(postgresql) as replica:
        hosts = {"primary": f"127.0.0.1:{postgresql.port}", "replica": f"127.0.0.1:{replica.port}"}
        cron = make_cron(form.format(user=f"hookcron:{postgresql.password}", **hosts), table_prefix="several_")
        event = cron.schedule("job")
        assert event in cron.events()
        label = services_of(cron).store.database.label
        assert label.count("127.0.0.1") == 2
        assert postgresql.password not in label
