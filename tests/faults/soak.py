"""Many events and workers under a seeded mix of faults: `python -m tests.faults.soak STORE`."""

import argparse
import contextlib
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tests.faults import scenes
from tests.faults.matrix import LOCKS, STORES
from tests.faults.rolling_upgrade import RollingUpgrade
from tests.faults.stage import PATIENCE, Nursery, Stage
from tests.faults.tampering import STEPS
from tests.support.endpoint import Endpoint
from tests.support.servers import MariaDB, Memcached, MySQL, PostgreSQL, Redis

# `upgrade` of the events run during a rolling upgrade from the last release. `isolated` of each round's are processes.
FULL = {"events": 1_000_000, "workers": 16, "rounds": 32, "upgrade": 50_000, "isolated": 8}
SHORT = {"events": 1_600, "workers": 6, "rounds": 8}
OLD_HOOKS = {"plain": {}, "twin": {}, "retried": {"retries": 2, "backoff": 0.01}, "wide": {"concurrency": 3}}
HOOKS = {
    **OLD_HOOKS,
    "named": {"concurrency": 8},
    "bulk": {"concurrency": 16},
    "rated": {"concurrency": 2, "rate": "100/s"},
    "isolated": {"concurrency": 2, "isolate": True, "retries": 1, "backoff": 0.01},
}
# The hooks' shares of a round, so that none takes much longer than the others.
WEIGHTS = {"plain": 3, "twin": 3, "retried": 2, "wide": 7, "named": 7, "bulk": 18, "rated": 8}
MOST_RATED = 800
SLOWEST_RATE = 100  # Events a second, on a starved machine.
# These hooks' events draw on the same few lock names.
NAMED = ["named", "retried", "isolated"]
LOCK_NAMES = [f"customer:{number}" for number in range(12)]
TRIGGERS = ["visits", "tick", "start"]
PASSES_A_SECOND = 12  # Of all workers together. Many more would leave a small machine no time for the runs.
SKEWS = [0, 3600, -3600]
# What a worker may gain after its first rounds: caches fill, and SQLite's holds 2 MB for each connection.
MORE_MEGABYTES = 15
# At rest: the main thread, a ticker, a pass and the watchdog; two pooled connections to the store and to a lock.
MOST_THREADS = 4
MOST_CONNECTIONS = 4
# Redis's client keeps as many as it has used at once: one for each of a worker's four threads, and one for a sweep.
MOST_CONNECTIONS_WITH_REDIS = 2 + 5


class Usage(NamedTuple):
    megabytes: float
    threads: int
    connections: float


def usage_of(pid):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    connections = 0
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            target = os.readlink(descriptor)
            # Each SQLite connection opens the log twice, and a lock's file counts as its connection.
            connections += 0.5 if target.endswith("-wal") else target.startswith("socket:") or ".locks/" in target
    return Usage(int(status["RssAnon"].split()[0]) / 1024, int(status["Threads"]), connections)


class Soak:
    """The seed fixes the order of faults and events. Whom a fault strikes depends on who is at work just then."""

    def __init__(self, stage, *, events, workers, rounds, upgrade=0, isolated=0, seed=1):
        self.stage, self.events, self.workers, self.rounds = stage, events, workers, rounds
        self.upgrade, self.isolated = upgrade, isolated
        self.random = random.Random(seed)
        self.done = Counter()
        stage.hooks = {**HOOKS, "doomed": {}}
        # Veterans are never killed, so they show whether anything grows.
        self.remote, self.veterans, self.mortals = [], [], []

    def run(self):
        """Raises AssertionError if a promise is broken or a worker has grown. Returns a line of figures."""
        stage, began, faults, early = self.stage, time.monotonic(), [], {}
        by_old_workers = self._start_workers()
        left = self.events - len(stage.journal.find("start"))
        while len(faults) < self.rounds:
            faults += self.random.sample(kinds := self._faults(), len(kinds))
        for number, fault in enumerate(faults[: self.rounds]):
            share = left * (number + 1) // self.rounds - left * number // self.rounds
            fault(self._feed(share))
            self.done[fault.__name__] += 1
            stage.settle(PATIENCE + share / SLOWEST_RATE)
            print(f"{time.monotonic() - began:.0f} s: round {number + 1}, {fault.__name__}", file=sys.stderr)
            if number == self.rounds // 3:
                early = {pid: usage_of(pid) for pid in self.veterans}
        stage.verify()

        growth = max(self._at_rest(pid).megabytes - early[pid].megabytes for pid in self.veterans)
        assert growth < MORE_MEGABYTES, f"a worker grew by {growth:.1f} MB"
        statuses = Counter(dict(stage.sql("SELECT status, count(*) FROM hookcron_runs GROUP BY status")))
        assert statuses.total() >= self.events
        return (
            f"{self.events} events in {time.monotonic() - began:.0f} s; runs {dict(statuses)}; "
            f"{by_old_workers} by the last release; "
            f"faults {dict(self.done)}; no promise broken; memory grew by at most {growth:.1f} MB"
        )

    def _start_workers(self):
        """Returns how many runs the last release made."""
        if self.upgrade:
            return RollingUpgrade(self.stage, OLD_HOOKS).run(self.workers, self.upgrade, self._add_worker)
        for number in range(self.workers):
            self._add_worker(number)
        return 0

    def _add_worker(self, number):
        remote = len(self.remote) < max(2, self.workers // 4)
        pid = self._hire(number, remote=remote)
        self.remote += [pid] * remote
        (self.veterans if number < self.workers // 2 else self.mortals).append(pid)

    def _faults(self):
        faults = [self.kill, self.kill_at_a_step, self.freeze, self.fork_and_die]
        if self.stage.server or self.stage.service:
            faults += [self.cut, self.blackhole, self.restart]
        return faults + ([self.disconnect] if self.stage.server else [])

    def _hire(self, number, **options):
        skew = SKEWS[number // len(TRIGGERS) % len(SKEWS)] if self.stage.server else 0
        options["host"] = f"soak-{number % 5}"  # So both kinds of takeover race each other.
        options["interval"] = self.workers / PASSES_A_SECOND
        return self.stage.worker(TRIGGERS[number % len(TRIGGERS)], hooks=HOOKS, skew=skew, **options)

    def _feed(self, count):
        """Each hook's share starts with a slow run, for the fault to find. Returns who has begun one."""
        shares = Counter(self.random.choices(list(WEIGHTS), WEIGHTS.values(), k=count - self.isolated))
        too_many = max(0, shares["rated"] - MOST_RATED)
        shares.update(rated=-too_many, bulk=too_many)
        # A key can be scheduled again once its event has started.
        self.stage.wait_for("start", number=self.stage.schedule("write", hook="wide", seconds=0.5, key="same"))
        self.stage.schedule(hook="wide", key="same")
        since = time.monotonic()
        for hook, share in shares.items():
            acts = [{"act": "write"} if self.random.random() < 0.005 else {} for _ in range(share - 1)]
            acts.insert(0, {"act": "write", "seconds": 0.5})
            self._schedule(hook, acts)
        self._schedule("isolated", [{"seconds": self.random.choice([0, 0.3, 3])} for _ in range(self.isolated)])

        def at_work():
            return [start.pid for start in self.stage.journal.find("start")[-50:] if start.at > since]

        return self.stage.wait(at_work, "nobody took up the work")

    def _schedule(self, hook, acts):
        for act in acts if hook in NAMED else ():
            act["lock_name"] = self.random.choice(LOCK_NAMES)
        self.stage.schedule_many(acts, hook=hook)

    def _at_rest(self, pid):
        most = MOST_CONNECTIONS_WITH_REDIS if str(self.stage.lock).startswith("redis") else MOST_CONNECTIONS

        def at_rest():
            usage = usage_of(pid)
            return usage.threads <= MOST_THREADS and usage.connections <= most and usage

        return self.stage.wait(at_rest, lambda: f"worker {pid} keeps {usage_of(pid)}")

    def _replace(self, pid):
        self.stage.kill(pid)
        self.mortals.remove(pid)
        self.mortals.append(self._hire(len(self.stage.workers)))

    def _outlast_the_lease(self):
        time.sleep(self.stage.silence + 1)

    def kill(self, busy):
        self._replace(next((pid for pid in busy if pid in self.mortals), self.mortals[0]))

    def kill_at_a_step(self, busy):
        # The event recurs so that its claim has an inside on every store.
        step = self.random.choice([step for step in STEPS if step != "inside a takeover"])
        self._send_to_death({"every": "daily"}, die_at=step)

    def fork_and_die(self, busy):
        self._send_to_death({"act": "fork_and_die"})

    def _send_to_death(self, event, **options):
        """Only the victim and its heir know the hook, so that no veteran draws the event."""
        stage = self.stage
        stage.schedule(hook="doomed", lock_name="doomed customer", **event)
        stage.wait_for("killed", pid=stage.worker(hooks=["doomed"], **options))
        later = stage.schedule(hook="doomed", lock_name="doomed customer")
        heir = stage.worker(hooks=["doomed"])
        stage.wait_for("end", run=stage.wait_for("start", number=later).run)
        stage.wait(lambda: all(lease.name != "doomed" for lease in stage.leases()), "the heir never let go")
        stage.kill(heir)

    def freeze(self, busy):
        with scenes.frozen(self.stage, busy[-1]):
            self._outlast_the_lease()

    def cut(self, busy):
        with self.stage.partition("cut", *self.remote):
            self._outlast_the_lease()

    def blackhole(self, busy):
        with self.stage.partition("blackhole", *self.remote):
            self._outlast_the_lease()

    def restart(self, busy):
        server = self.random.choice([each for each in (self.stage.server, self.stage.service) if each])
        with self.stage.outage(server, crash=True):
            self._outlast_the_lease()

    def disconnect(self, busy):
        for _ in range(3):
            self.stage.risk_lock()
            self.stage.server.disconnect(self.stage.url)
            time.sleep(0.3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", choices=STORES)
    parser.add_argument("--lock", choices=LOCKS, default="default")
    for name, value in {**FULL, "seed": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=value)
    options = vars(parser.parse_args())
    store, lock = options.pop("store"), options.pop("lock")
    servers = {"mariadb": MariaDB, "mysql": MySQL, "postgresql": PostgreSQL}
    services = {"redis": Redis, "memcached": Memcached, "http": Endpoint, "database": PostgreSQL}

    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hookcron-soak-")))
        server = stack.enter_context(servers[store]()) if store in servers else None
        service = stack.enter_context(services[lock]()) if lock in services else None
        stage = Stage(
            stack.enter_context(Nursery(directory)),
            directory / "stage",
            server.url if server else f"sqlite:///{directory}/store.db",
            lock=lock,
            lock_url=service and service.url,
            server=server,
            service=service,
        )
        try:
            print(f"{store}, {lock} lock: {Soak(stack.enter_context(stage), **options).run()}")
        except AssertionError as failure:
            sys.exit(f"{stage.logs()}\n{failure}")


if __name__ == "__main__":
    main()
