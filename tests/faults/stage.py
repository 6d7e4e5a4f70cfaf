"""One store, one kind of lock, their workers, and the faults that can be done to them."""

import contextlib
import itertools
import json
import os
import re
import secrets
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import sqlalchemy as sa

from scheduler import Scheduler
from scheduler.app import services_of
from scheduler.store.dialects.sqlite_connection import Connection
from tests.faults.checker import Checker
from tests.faults.journal import Journal
from tests.support.endpoint import TOKEN
from tests.support.processes import Spawner
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

SHORT = {"lease": 1.5, "heartbeat": 0.25, "grace": 0.5}
# For a worker that is not meant to lose its hook, however starved the machine.
LONG_LEASE = 120
PATIENCE = 90


class Nursery(Spawner):
    """Keeps the process that forks the workers."""

    def hatch(self, order):
        if not self.processes:
            self([sys.executable, "-m", "tests.faults.worker"], stdin=subprocess.PIPE, env={"HOOKCRON_TOKEN": TOKEN})
        parent = self.processes[0]
        before = parent.stdout_text().count("\n")
        parent.stdin.write(json.dumps(order).encode() + b"\n")
        parent.stdin.flush()
        wait_until(lambda: parent.poll() is not None or parent.stdout_text().count("\n") > before, PATIENCE)
        assert parent.poll() is None, parent.output()
        return int(parent.stdout_text().split()[-1])


def state_of(pid):
    """The states of the process's threads, such as {"T"}; {"Z"} once it is dead."""
    states = set()
    for task in Path(f"/proc/{pid}/task").glob("*"):
        with contextlib.suppress(OSError):
            states.add((task / "stat").read_text().rpartition(")")[2].split()[0])
    return states


class Stage(contextlib.ExitStack):
    def __init__(self, nursery, directory, url, *, lock="default", lock_url=None, server=None, service=None, **timings):
        """`server` is behind the store, `service` behind `lock_url`."""
        super().__init__()
        self.directory, self.url, self.server, self.service = directory, url, server, service
        self.lock = "lease" if lock == "lease" else lock_url
        self.lock_outlasts_silence = lock in ("default", "database")
        self.timings = {**SHORT, **timings}
        self.hooks = {"job": {}}
        self.workers = []
        self.proxies = []
        self._nursery = nursery
        self._numbers = itertools.count(1)
        self._scheduled = {}
        self._namespace = secrets.token_hex(8)
        directory.mkdir(exist_ok=True)
        self.journal = Journal(directory / "journal")
        self.callback(self.journal.close)
        self.cron = Scheduler(url)
        self.callback(self.cron.close)
        # Not through the scheduler, so that the store can still be left for an old release to make.
        with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
            connection.exec_driver_sql("CREATE TABLE writes (run BIGINT)")

    @property
    def settings(self):
        return {**self.timings, "lock": self.lock, "lock_namespace": self._namespace}

    @property
    def silence(self):
        return self.timings["lease"] + self.timings["grace"]

    # Events and workers

    def schedule(self, act="nothing", *, hook="job", seconds=0, **when):
        return self.schedule_many([{"act": act, "seconds": seconds}], hook=hook, **when)[0]

    def schedule_many(self, acts, *, hook="job", store=None, **when):
        """An act may also have its own `lock_name` or `key`. Returns the events' numbers."""
        events = [{"args": [next(self._numbers)], "kwargs": dict(act), **when} for act in acts]
        for event in events:
            event |= {name: event["kwargs"].pop(name) for name in ("lock_name", "key") if name in event["kwargs"]}
        (store or self.cron.schedule_many)(hook, events)
        self._scheduled |= {(hook, event["args"][0]): event for event in events}
        return [event["args"][0] for event in events]

    def worker(
        self, trigger="visits", *, hooks=None, remote=False, url=None, settings=(), interval=0.2, host=None, **tampering
    ):
        """Returns its pid. A `remote` one reaches the store and the lock through `self.proxies`.

        Workers of one `host` share a temporary folder, and so can prove each other's death. By default none does.
        """
        url, lock = url or self.url, self.lock
        if remote and self.server:
            url = self._through_proxy(url)
        if remote and self.service:
            lock = self._through_proxy(lock)
        order = {
            "directory": str(self.directory),
            "temporary": str(self.folder_of(host or secrets.token_hex(4))),
            "url": url,
            "direct_url": self.url,
            "trigger": trigger,
            "hooks": {name: self.hooks[name] for name in (self.hooks if hooks is None else hooks)},
            "settings": {**self.settings, "lock": lock, **dict(settings)},
            "interval": interval,
            **tampering,
        }
        pid = self._nursery.hatch(order)
        self.workers.append(pid)
        self.callback(self._end_group, pid)
        return pid

    def folder_of(self, host):
        (folder := self.directory / f"host-{host}").mkdir(exist_ok=True)
        return folder

    def holder(self, act="hold_then_write", *, hook="job", at=None, names=(), **options):
        """A worker in the middle of a run that lasts until `release`. Returns that run's start."""
        number = self.schedule(act, hook=hook, at=at, **dict(names))
        if act == "hog":
            os.mkfifo(self.directory / f"pipe-{number}")
        pid = self.worker("tick", hooks=[hook], **options)
        self.wait_for("holding", number=number)
        self.wait_for("pass", pid=pid)  # From here on it does nothing but hold.
        return self.wait_for("start", number=number)

    def rival(self, **options):
        return self.worker(settings={"lease": LONG_LEASE}, **options)

    def release(self, start):
        if (pipe := self.directory / f"pipe-{start.number}").exists():
            pipe.write_bytes(b"!")
        self.open_gate(start.number)

    def open_gate(self, gate):
        (self.directory / f"gate-{gate}").touch()

    # Faults

    def kill(self, pid):
        killed = time.monotonic()  # First, since a successor may start at once.
        os.kill(pid, signal.SIGKILL)
        self.wait_for_death(pid)
        self.journal.note("killed", pid=pid, at=killed)

    def freeze(self, pid):
        with contextlib.ExitStack() as stack:
            if self.server is None:
                # Frozen inside a write, it would keep the file's one write lock: a stated limit, tested apart.
                writer = sqlite3.connect(sa.make_url(self.url).database, factory=Connection)
                stack.enter_context(contextlib.closing(writer)).open_locks()
                writer.execute("BEGIN IMMEDIATE")
            os.kill(pid, signal.SIGSTOP)
            self.wait(lambda: state_of(pid) == {"T"}, "it did not stop")

    def thaw(self, pid):
        os.kill(pid, signal.SIGCONT)

    def risk_lock(self, pid=None):
        """Tells the checker of a fault that can cost a living holder, by default any, its lock."""
        self.journal.note("lock_at_risk", pid=pid)

    @contextlib.contextmanager
    def outage(self, server, *, crash=False):
        self.risk_lock()
        try:
            server.kill() if crash else server.stop()
            yield
        finally:
            server.start()
            self.journal.note("healed")

    @contextlib.contextmanager
    def partition(self, how, *pids):
        """`how` is "cut" or "blackhole"; `pids` are the remote workers."""
        for pid in pids:
            self.risk_lock(pid)
        for proxy in self.proxies:
            getattr(proxy, how)()
        yield
        for proxy in self.proxies:
            proxy.restore()
        self.journal.note("healed")

    def proxy_to(self, url):
        port = urlsplit(url).port
        if not any(proxy.target == port for proxy in self.proxies):
            self.proxies.append(self.enter_context(Proxy(port)))
        return next(proxy for proxy in self.proxies if proxy.target == port)

    # Waiting

    def wait(self, condition, message, *, interval=0.03):
        return wait_until(condition, PATIENCE, message, interval=interval)

    def feed_until_started(self, pids):
        """Adds events until each of these workers has started one, since the quickest may take all that there are."""

        def all_have_started():
            if not (done := {start.pid for start in self.journal.find("start")} >= set(pids)):
                self.schedule(seconds=0.01)
            return done

        self.wait(all_have_started, "a worker never got an event")

    def wait_for(self, kind, **wanted):
        return self.wait(lambda: self.journal.find(kind, **wanted), f"no {kind} entry with {wanted}")[0]

    def wait_for_death(self, pid):
        self.wait(lambda: state_of(pid) == {"Z"}, f"{pid} lives on")

    def let_try(self, pid, kind="pass", *, after=0, times=3, **wanted):
        """Until the worker has had several chances, all later than `after` seconds from now, or has taken one."""
        since = time.monotonic() + after

        def tried():
            chances = [entry for entry in self.journal.find(kind, pid=pid, **wanted) if entry.at > since]
            return len(chances) >= times or self.journal.find("start", pid=pid)

        self.wait(tried, f"{pid} made no {kind}")

    def settle(self, patience=PATIENCE):
        """Until nothing is due, running or held."""

        def settled():
            due = self.cron.events(due_by=time.time() + 60, limit=1)
            return not (due or self.leases() or self.cron.events(due_by=time.time() + 60, limit=1))

        wait_until(settled, patience, lambda: f"still {self.cron.events(limit=5)} and {self.leases()}", interval=0.1)

    # The verdict

    def sql(self, statement):
        with services_of(self.cron).store.session() as session:
            result = session.execute(sa.text(statement))
            return result.all() if result.returns_rows else []

    def leases(self):
        return services_of(self.cron).guard.leases()

    def held_names(self):
        return [name for (name,) in self.sql("SELECT name FROM hookcron_held_names")]

    def status_of(self, start):
        return services_of(self.cron).store.runs.get(start.run).status

    def writes(self):
        return {run for (run,) in self.sql("SELECT run FROM writes")}

    def violations(self):
        self.settle()
        # A displaced run may outlast its lease, and has yet to say whether it was told.
        self.wait(lambda: not self._alive(), lambda: f"{self._alive()} never ended")
        pending, runs = self.cron.events(), self.cron.runs(limit=None)
        # A trigger that comes too late for the last event takes the lease for a moment.
        abandoned = [lease for lease in self.leases() if lease.expired and self.journal.find("killed", pid=lease.pid)]
        return Checker(
            self.journal,
            self._scheduled,
            runs,
            pending,
            self.writes(),
            abandoned,
            self.held_names(),
            self.hooks,
            self.timings["grace"],
            self.lock_outlasts_silence,
        ).violations()

    def verify(self):
        violations = self.violations()
        assert not violations, "\n".join(f"{promise}: {detail}" for promise, detail in violations[:20])
        assert not self._tracebacks(), self._tracebacks()[0]

    def logs(self):
        return "".join(f"--- {log.name} ---\n{log.read_text()[-3000:]}" for log in self.directory.glob("*.log"))

    def _tracebacks(self):
        """Those in the workers' logs, bar a callback's or listener's that met an outage."""
        records = [record for log in self.directory.glob("*.log") for record in log.read_text().split("\n* ")]
        expected = re.compile(r'faults/(jobs|isolated_job)\.py", line|in call_hook|listener failed')
        return [record for record in records if "Traceback" in record and not expected.search(record)]

    def _alive(self):
        ended = {end.run for end in self.journal.find("end")}
        killed = {kill.pid for kill in self.journal.find("killed")}
        starts = [start for start in self.journal.find("start") if not self.hooks[start.hook].get("isolate")]
        return [start for start in starts if start.run not in ended and start.pid not in killed]

    def _through_proxy(self, url):
        proxy = self.proxy_to(url)
        return (
            proxy.url_for(url) if "sql" in urlsplit(url).scheme else url.replace(f":{proxy.target}", f":{proxy.port}")
        )

    def _end_group(self, pid):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        self.wait_for_death(pid)
