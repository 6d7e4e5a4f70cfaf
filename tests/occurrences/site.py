"""The hooks that the state machine drives. As a program, it answers each line of input with a worker that dies.

This process has one thread, so it can fork safely, which costs far less than a new interpreter for each crash.
"""

import json
import os
import signal
import sys

from scheduler import Scheduler, current_run
from tests.occurrences.model import BACKOFF, RETRIES, Start

POLICIES = {
    "merges": {},
    "catches up": {"catch_up": True},
    "expires": {"expires": 50},
    "catches up and expires": {"catch_up": True, "expires": 50},
}


def make_site(url, clock, callback):
    """Nobody runs the hooks `alert` and `summary`, so their events pile up for the test to read."""
    cron = Scheduler(url, clock=clock, threads=1, keep_runs="3650 days", heartbeat=0.2, grace=0.5)
    for number, (name, policies) in enumerate(POLICIES.items()):
        shared = {"retries": RETRIES, "backoff": BACKOFF, "on_failure": "alert", "concurrency": 1 + number % 2}
        cron.hook(name, **shared, **policies)(callback)
    return cron


def start_of(run, checkpoint):
    expired = run.status == "expired"
    return Start(
        run.event_id, run.args, run.attempt, int(run.scheduled_for.timestamp()), run.missed, checkpoint, expired
    )


def die_in_a_run(url, now, checkpoint):
    def callback(*args):
        run = current_run()
        print(json.dumps([run.id, run.last_checkpoint]), end="", flush=True)
        if checkpoint:
            run.checkpoint(run.id)
        os.kill(os.getpid(), signal.SIGKILL)

    make_site(url, lambda: now, callback).run_due()


if __name__ == "__main__":
    for line in sys.stdin:
        if not os.fork():
            die_in_a_run(**json.loads(line))
            os._exit(0)
        os.wait()
        print(flush=True)
