"""Old and new workers share one store, during the upgrade and after it."""

import time
from itertools import pairwise

import pytest

from scheduler import LockBusy
from tests.cli.commands import hookcron, listed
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

    workers.start(old, "before", "--top-up", "--hold")
    workers.wait_for(lambda: workers.lines("holding") and workers.lines("end"))
    assert steps_of(url) == LAST
    workers.start(new, "new", "--top-up")
    let_it_take_turns("new")
    workers.start(old, "after", "--top-up")
    let_it_take_turns("after")
    workers.stop()

    cron = make_cron(url)
    steps = workers.lines("start", "end")
    started, left = [line.job for line in steps[::2]], [event.args[0] for event in cron.events()]
    assert [(line.what, line.job) for line in steps] == [(what, job) for job in started for what in ("start", "end")]
    assert sorted(started + left) == sorted(line.job for line in workers.lines("scheduled"))
    assert [run.status for run in cron.runs(limit=None)] == ["succeeded"] * (len(started) + 1)
    assert (len(workers.lines("holding")), workers.lines("in doubt")) == (1, [])


def test_a_busy_site_is_upgraded_and_rolled_back(old, new, make_cron, store_url, tmp_path):
    workers = Workers(tmp_path, store_url)

    def start(release, label, *flags):
        workers.start(release, label, *flags, program="busy_site.py")

    def let_it_work(label):
        """Until it has finished some of each kind of job from now on."""
        began = time.monotonic()

        def kinds():
            lines = (line for line in workers.lines("done", "digest") if line.worker == label and line.at > began)
            return {(line.job or line.what).split()[-1] for line in lines}

        workers.wait_for(lambda: kinds() == {"works", "fails", "snoozes", "digest"})

    start(old, "before", "--feed")
    let_it_work("before")
    start(new, "new", "--feed")
    let_it_work("new")
    workers.stop("before")
    let_it_work("new")
    start(old, "after")
    workers.wait_for(lambda: any(line.worker == "after" for line in workers.lines("start")))
    workers.stop("new")
    scheduled = sorted(line.job for line in workers.lines("scheduled"))
    workers.wait_for(lambda: len(workers.lines("done", "given up")) >= len(scheduled))
    workers.stop()

    assert sorted(line.job for line in workers.lines("done", "given up")) == scheduled
    for customer in {line.job for line in workers.lines("start")}:
        steps = [line.what for line in workers.lines("start", "end") if line.job == customer]
        assert steps == ["start", "end"] * (len(steps) // 2)
    # The second upgrade judges what the old release has done meanwhile.
    cron = make_cron(store_url)
    hookcron(cron, "migrate")
    doomed = [name for name in scheduled if name.endswith("is doomed")]
    assert sorted(listed(cron, "failures", "list", "--hook=sync", "--field=key")) == doomed
    runs = cron.runs("sync", limit=None)
    assert sorted(run.key for run in runs if run.verdict != "continued") == scheduled
    assert (
        len({run.occurrence_id for run in runs})
        == len({(run.key, run.occurrence_id) for run in runs})
        == len(scheduled)
    )
    assert [event.hook for event in cron.events() if event.recurrence] == ["digest"]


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
