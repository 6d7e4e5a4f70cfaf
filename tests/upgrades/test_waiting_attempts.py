"""The attempts that the last release left waiting follow today's rules."""

import time

from scheduler import current_run

PROGRAM = """
from scheduler import Scheduler, Snooze

cron = Scheduler()
cron.hook("retried", retries=1, backoff=["1h"])(lambda: 1 / 0)
cron.hook("by hand")(lambda: 1 / 0)

@cron.hook("snoozed")
def snoozed():
    raise Snooze("1h")

cron.schedule("retried", every="1m")
cron.schedule("snoozed", every="1m", key="k")
cron.schedule("by hand", key="k")
cron.run_due()
cron.retry(cron.runs("by hand")[0].id)
"""


def test_a_retry_holds_no_schedule_up_a_snooze_does_and_neither_is_doubled(old, make_cron, store_url, clock):
    old.run("-c", PROGRAM, HOOKCRON_URL=store_url)
    clock.set(time.time() + 120)
    cron, seen = make_cron(store_url, clock=clock), []
    for name in ("retried", "snoozed", "by hand"):
        cron.hook(name)(lambda name=name: seen.append((name, current_run().attempt)))
    cron.schedule("snoozed", every="1m", key="k", if_exists="replace")
    cron.retry(cron.runs("by hand")[0].id)
    cron.run_due()
    cron.run_due()
    assert sorted(seen) == [("by hand", 2), ("retried", 2)]
