"""A migration beside workers of the last release: for the benchmark, and at a small size for a test."""

import time
from itertools import pairwise
from typing import NamedTuple

from tests.upgrades.stores import connect
from tests.upgrades.workers import Workers


class Figures(NamedTuple):
    schema_seconds: float
    backfill_seconds: float
    longest_between_heartbeats: float
    longest_between_runs: float
    kept_lease: bool


def migrate_beside_workers(old, new, folder, url, **settings):
    """One worker holds a lease throughout, one schedules twenty jobs a second, and both run them."""
    (folder / "empty.py").write_text("from scheduler import Scheduler\ncron = Scheduler()\n")
    workers = Workers(folder, url, **settings)
    workers.start(old, "holder", "--hold")
    workers.wait_for(lambda: workers.lines("holding"))
    workers.start(old, "feeder", "--feed")
    workers.wait_for(lambda: workers.lines("end"))
    heartbeats = set()
    with connect(url, isolation_level="AUTOCOMMIT") as connection:

        def note_heartbeat():
            query = "SELECT heartbeat_at FROM hookcron_leases WHERE name = 'hold'"
            heartbeats.update(connection.exec_driver_sql(query).scalars())
            return len(heartbeats)

        began = altered = time.monotonic()
        migration = new.start("-m", "scheduler", "--app", "empty", "migrate", HOOKCRON_URL=url)
        while migration.poll() is None:
            note_heartbeat()
            if "Added the count of steps" not in migration.stdout_text():  # It is the last change to the schema.
                altered = time.monotonic()
            time.sleep(0.05)
        ended, so_far = time.monotonic(), note_heartbeat()
        assert migration.returncode == 0 and "Added the count of steps" in migration.stdout_text(), migration.output()
        unjudged = "SELECT count(*) FROM hookcron_runs WHERE status = 'failed' AND verdict IS NULL"
        assert connection.exec_driver_sql(unjudged).scalar() == 0
        workers.wait_for(lambda: note_heartbeat() > so_far and workers.lines("end")[-1].at > ended)
        workers.stop()
        statuses = connection.exec_driver_sql("SELECT status FROM hookcron_runs WHERE hook = 'hold'").scalars().all()
    return Figures(
        altered - began,
        ended - altered,
        max(later - earlier for earlier, later in pairwise(sorted(heartbeats))) / 1e6,
        max(later.at - earlier.at for earlier, later in pairwise(workers.lines("end")) if later.at > began),
        statuses == ["succeeded"] and not workers.lines("in doubt"),
    )
