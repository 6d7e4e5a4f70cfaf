"""Old and new workers share one store, during the upgrade and after it."""

from itertools import pairwise

import pytest

from scheduler import LockBusy
from tests.upgrades.releases import LAST
from tests.upgrades.stores import steps_of
from tests.upgrades.workers import Workers

CASES = [(kind, None) for kind in ("sqlite", "mariadb", "mysql", "postgresql")] + [("mariadb", "lease")]


@pytest.mark.parametrize(("kind", "lock"), CASES)
def test_no_job_is_repeated_lost_or_overlapped(old, new, make_cron, make_database, tmp_path, kind, lock):
    url = make_database(kind)
    workers = Workers(tmp_path, url, lock=lock)

    def let_it_take_turns(label):
        """Until the lock has passed between this worker and the others several times."""

        def handovers():
            ours = [line.worker == label for line in workers.lines("start")]
            return sum(one != other for one, other in pairwise(ours))

        workers.wait_for(lambda: handovers() >= 6)

    workers.start(old, "before", "--feed", "--hold")
    workers.wait_for(lambda: workers.lines("holding") and workers.lines("end"))
    assert steps_of(url) == LAST
    workers.start(new, "new", "--feed")
    let_it_take_turns("new")
    workers.start(old, "after", "--feed")
    let_it_take_turns("after")
    workers.stop()

    cron = make_cron(url)
    steps = workers.lines("start", "end")
    started, left = [line.job for line in steps[::2]], [event.args[0] for event in cron.events()]
    assert [(line.what, line.job) for line in steps] == [(what, job) for job in started for what in ("start", "end")]
    assert sorted(started + left) == sorted(line.job for line in workers.lines("scheduled"))
    assert [run.status for run in cron.runs(limit=None)] == ["succeeded"] * (len(started) + 1)
    assert (len(workers.lines("holding")), workers.lines("in doubt")) == (1, [])


@pytest.mark.parametrize("kind", ["sqlite", "mariadb", "postgresql"])
def test_both_releases_take_the_same_lock(old, make_cron, make_database, kind):
    """With separate stores there is no lease in common, so only the lock can keep them apart."""
    url = make_database(kind)
    source = f"""
import scheduler, time
with scheduler.Scheduler(lock={url!r}).lock("job"):
    print("held")
    time.sleep(600)"""
    old.start("-c", source, HOOKCRON_URL=make_database("sqlite")).wait_for_output("held")
    with pytest.raises(LockBusy), make_cron(make_database("sqlite"), lock=url).lock("job"):
        pass
