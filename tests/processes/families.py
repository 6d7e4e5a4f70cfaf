"""Runs that start processes which are hard to kill, and ways to watch those."""

import psutil

from tests.support.waiting import wait_until

# Neither process heeds SIGTERM, and one is a daemon: an orphan in a session of its own.
FAMILY = "trap '' TERM; (setsid sleep 100 & echo $! > daemon); echo $(cat daemon) $$ > new; mv new pids; exec sleep 100"

# The hook "job" as each kind of process. Its source goes after write_app's.
KINDS = {
    "command": f"cron.command('job', {FAMILY!r}, **POLICIES)",
    "isolated": f"""
import subprocess
@cron.hook(isolate=True, **POLICIES)
def job():
    subprocess.run({FAMILY!r}, shell=True)
""",
}


def family(folder):
    wait_until((folder / "pids").exists)
    return [int(pid) for pid in (folder / "pids").read_text().split()]


def alive(pids):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_alive, pids))


def ended_run(cron, hook="job"):
    return wait_until(lambda: [run for run in cron.runs(hook) if run.status != "running"])[-1]
