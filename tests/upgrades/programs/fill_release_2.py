"""Runs under release 2, and uses what that added on the store at HOOKCRON_URL. A key says what became of its work."""

import sys
import time
from datetime import UTC, datetime

from click.testing import CliRunner
from scheduler.store.manual_runs import ManualRuns
from scheduler.store.undo import Undo

from scheduler import Scheduler, Snooze, current_run
from scheduler.app import services_of
from scheduler.cli import main

FAR = datetime(2040, 1, 1, tzinfo=UTC)
behind, broken = 3600, True
cron = Scheduler(clock=lambda: time.time() - behind)
store = services_of(cron).store


def hookcron(*arguments):
    result = CliRunner().invoke(main, ["--app", "__main__:cron", *arguments])
    assert result.exit_code == 0, result.output


def wait_until_cancelled():
    while not current_run().cancelled:
        time.sleep(0.02)


def run_after(seconds):
    global behind
    behind -= seconds
    assert not cron.run_due().errors


@cron.hook(retries=3, backoff=["1 day"], concurrency=2)
def resumes(way):
    current_run().checkpoint({"after": way})
    raise Snooze("1 day") if way == "snooze" else OSError("the mail server is down")


@cron.hook(retries=1, backoff=["10s"], on_failure="alert")
def gives_up(customer):
    if current_run().key == "cancelled in its run":
        cron.cancel(gives_up, key="cancelled in its run")
    if broken:
        raise OSError("the account is locked")


@cron.hook(retries=3, backoff=["10s"], expires="1m")
def retry_expires():
    raise OSError("no answer")


@cron.hook(retries=2, timeout=0.1)
def returns_late():
    wait_until_cancelled()


@cron.hook
def is_stopped():
    cron.cancel_run(current_run().id)
    raise OSError("stopped")


@cron.hook(keep_result=True, rate="1/d")
def exports():
    current_run().progress(3, 4, "writing")
    return {"file": "Zoë.csv"}


cron.command("prints", [sys.executable, "-c", "print('a line')"])

for way in ("retry", "snooze"):
    cron.schedule(resumes, [way], key=way, priority=3, lock_name=f"customer:{way}")
cron.schedule(resumes, ["schedule"], every="7 days", key="schedule")
for key in ("given up", "dismissed", "retried", "repeated", "superseded", "cancelled in its run"):
    cron.schedule(gives_up, [key], key=key)
for hook in (returns_late, is_stopped, exports, exports, "prints"):
    cron.schedule(hook)
run_after(0)
cron.schedule(retry_expires)
run_after(20)
broken = False
cron.schedule(gives_up, ["superseded"], key="superseded")
run_after(1800)
hookcron("failures", "dismiss", "--key", "dismissed")
hookcron("failures", "retry", "--key", "retried")
cron.retry(cron.runs(gives_up, key="repeated")[0].id)

# As the dashboard's buttons do.
manual = ManualRuns(store)
early = cron.schedule("buttons", ["run now"], at=FAR, every="daily")
store.write(lambda session: manual.make_due(session, manual.lock_event(session, early.id), None))
undone = cron.schedule("buttons", ["undo"], at=FAR)
store.write(lambda session: Undo(store).keep(session, manual.lock_event(session, undone.id)))
cron.cancel("buttons", args=["undo"])
cron.close()
