"""Uses every feature of release 1 on the store at HOOKCRON_URL, and dies in the middle of a run that holds a lock."""

import os
import signal
import time
from datetime import UTC, datetime

from apscheduler.triggers.cron import CronTrigger

from scheduler import Scheduler, current_run
from scheduler.wp import WPCron

FAR = datetime(2040, 1, 1, tzinfo=UTC)
cron = Scheduler(lease=3, heartbeat=0.2, grace=0.5)
cron.hook("declared", every="daily")(lambda: None)
cron.hook("works")(lambda *args, **kwargs: None)
cron.hook("fails", retries=2, backoff="1h")(lambda: 1 / 0)
cron.hook("expires", expires="1m")(lambda: None)
cron.hook("paused")(lambda: None)


@cron.hook("slow", timeout=0.1)
def slow():
    while not current_run().cancelled:
        time.sleep(0.02)


@cron.hook("dies", retries=1, backoff=0.01)
def dies():
    with cron.lock("held"):
        os.kill(os.getpid(), signal.SIGKILL)


cron.add_schedule("fortnightly", "14 days")
cron.schedule("works", ["Zoë", 2**53, None, {"a": [1.5]}], {"to": "日本"}, key="done")
cron.schedule("works", ["plain"], at=FAR)
cron.schedule("works", ["keyed", "🙂"], {"n": 1}, at=FAR, key="Ké y")
cron.schedule("works", ["interval"], at=FAR, every="90m")
cron.schedule("works", ["named"], at=FAR, every="fortnightly")
cron.schedule("works", ["crontab"], crontab="30 2 29 2 *", timezone="Europe/Berlin")
cron.schedule("works", ["trigger"], trigger=CronTrigger(year=2040, hour=3, timezone="Asia/Tokyo"))
cron.schedule("works", ["cancelled"], at=FAR, key="cancelled")
cron.cancel("works", key="cancelled")
WPCron(cron).schedule_event(FAR, "twicedaily", "works", ["wordpress"])
cron.schedule("fails", key="order:1")
cron.schedule("slow")
cron.schedule("expires", at=time.time() - 3600)
cron.schedule("unknown")
cron.schedule("paused")
cron.pause("paused")
cron.exclusive("report", once_per="1h")(lambda: None)()
assert not cron.run_due().errors
cron.schedule("dies")
cron.run_due()
