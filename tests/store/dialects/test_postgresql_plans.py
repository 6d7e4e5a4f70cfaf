"""PostgreSQL plans by statistics that a burst of events has outdated. Work is counted in reads, not in time."""

import pytest
import sqlalchemy as sa

from tests.support.waiting import wait_until

BURST = [{"args": [number]} for number in range(4000)]
OTHERS = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
EVENT_BLOCKS = """
SELECT heap_blks_hit + heap_blks_read + idx_blks_hit + idx_blks_read
FROM pg_statio_user_tables WHERE relname = 'hookcron_events'"""
RUNS_READ = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 'hookcron_runs'"
EVENTS_READ = RUNS_READ.replace("runs", "events")


class Site:
    def __init__(self, cron, connection):
        self.cron, self._connection = cron, connection
        cron.hook("job", concurrency=16)(lambda number: None)
        cron.events()
        for table in ("events", "runs"):
            self.sql(f"ALTER TABLE hookcron_{table} SET (autovacuum_enabled = off)")

    def sql(self, *statements):
        for statement in statements:
            self._connection.exec_driver_sql(statement)

    def count(self, query):
        """A connection reports its reads when it ends."""
        self.cron.close()
        wait_until(lambda: not self._connection.exec_driver_sql(OTHERS).first())
        return self._connection.exec_driver_sql(query).scalar()

    def blocks_to(self, work):
        before = self.count(EVENT_BLOCKS)
        work()
        return self.count(EVENT_BLOCKS) - before


@pytest.fixture
def make_site(make_cron, make_database, postgresql):
    connections = []

    def make():
        url = make_database("postgresql")
        connections.append(sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool).connect())
        return Site(make_cron(url, threads=16), connections[-1])

    yield make
    for connection in connections:
        connection.close()


def drain(site):
    site.cron.schedule_many("job", BURST)
    blocks = site.blocks_to(site.cron.run_due)
    assert not site.cron.events()
    return blocks


def test_a_burst_after_an_earlier_one_has_drained(make_site):
    site = make_site()
    site.cron.schedule_many("job", BURST)
    site.sql("DELETE FROM hookcron_events", "VACUUM (ANALYZE, TRUNCATE false) hookcron_events")
    assert drain(site) < 2 * drain(make_site())


@pytest.mark.parametrize(
    "obstacle",
    ["GRANT SELECT ON hookcron_events TO public", "LOCK TABLE hookcron_events IN SHARE UPDATE EXCLUSIVE MODE"],
)
def test_a_pass_does_not_wait_to_analyze_and_the_next_tries_again(make_site, obstacle):
    site = make_site()
    site.sql("ANALYZE")
    site.cron.schedule_many("job", [{**event, "delay": "1 day"} for event in BURST])
    for statements in (["BEGIN", obstacle], ["ROLLBACK"]):
        site.sql(*statements)
        site.cron.schedule("job", [0])
        assert site.cron.run_due().succeeded == 1
    assert site.count("SELECT reltuples FROM pg_class WHERE relname = 'hookcron_events'") >= len(BURST)


def test_a_burst_on_a_site_with_a_short_history(make_site):
    site = make_site()
    site.sql("ANALYZE")
    with site.cron.lock("keeps the connection, and so its plans"):
        for number in range(15):
            site.cron.schedule("job", [number])
            site.cron.run_due()
        site.cron.schedule_many("job", BURST)
        assert site.cron.run_due().succeeded == len(BURST)
    assert site.count(RUNS_READ) < 20 * len(BURST)


def test_a_line_leaves_no_dead_names_for_an_old_snapshot_to_keep(make_site):
    site = make_site()
    site.cron.schedule_many("job", [{"args": [number], "lock_name": f"c{number % 4}"} for number in range(200)])
    assert site.cron.run_due().succeeded == 200
    assert site.count("SELECT n_tup_ins FROM pg_stat_user_tables WHERE relname = 'hookcron_held_names'") < 20


def test_an_idle_pass_does_not_read_another_hooks_events(make_site):
    site = make_site()
    for number in range(10):
        site.cron.hook(f"idle-{number}")(lambda: None)
    site.cron.schedule_many("job", [{**event, "delay": "1 day"} for event in BURST])
    site.cron.run_due()
    site.sql("ANALYZE hookcron_events")
    assert site.blocks_to(site.cron.run_due) < 100


def test_health_after_a_burst_of_identical_events_has_drained(make_site):
    site = make_site()
    site.cron.schedule_many("job", BURST[:1] * len(BURST))
    site.sql("ANALYZE hookcron_events", "DELETE FROM hookcron_events", "VACUUM hookcron_events")
    site.cron.schedule_many("job", BURST)
    assert site.blocks_to(site.cron.health) < 10 * len(BURST)


@pytest.mark.parametrize("drained", [False, True], ids=["a new store", "a drained one"])
def test_scheduling_keyed_events_reads_only_those_with_their_keys(make_site, drained):
    site, events = make_site(), [{**event, "key": f"order:{number}"} for number, event in enumerate(BURST)]
    if drained:
        site.cron.schedule_many("job", BURST)
        site.cron.cancel("job")
        site.sql("VACUUM (ANALYZE, TRUNCATE false) hookcron_events")
    before = site.count(EVENTS_READ)
    site.cron.schedule_many("job", events)
    for number in range(10):
        site.cron.schedule("job", [number], key=f"late:{number}")
    assert site.count(EVENTS_READ) - before < len(events) / 2

    site.cron.schedule_many("job", events, if_exists="replace")
    assert site.count(EVENTS_READ) - before < 4 * len(events)
