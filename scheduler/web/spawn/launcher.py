"""``spawn="process"``: a web worker looks for work, and leaves it to a detached ``hookcron tick``.

The child takes the guard like any trigger. Nothing here is needed for safety: it only keeps children few.
"""

import logging
import os
import shlex
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from scheduler.app import Scheduler, services_of
from scheduler.dispatch.passes import Due
from scheduler.domain.registry import HookFilter
from scheduler.domain.times import SECOND
from scheduler.errors import ConfigurationError
from scheduler.operations.reports.inspection import Inspection
from scheduler.operations.reports.waiting import Waiting
from scheduler.store.leases import Lease
from scheduler.system.forks import start_thread
from scheduler.system.logs import QuietLog
from scheduler.web.spawn.command import Command
from scheduler.web.spawn.record import Attempt, Record, open_record

_BOOT_SECONDS = 60
_LONGEST_PAUSE_SECONDS = 30
# By then a child that took one lease has taken all that it has threads for.
_SETTLED = SECOND // 2
_RUN_FAILED = 1


class Launcher:
    def __init__(self, cron: Scheduler, command: Command, only: HookFilter) -> None:
        self._only = only
        self._cron = cron
        self._command = command
        # A setting or a URL may hold a password.
        self._label = shlex.join("..." if "=" in word or "://" in word else word for word in command.argv)
        self._quiet = QuietLog()

    def launch_if_due(self) -> None:
        """Called in place of a pass, in the thread that the pass would use."""
        services = services_of(self._cron)
        if not self._startable(services.dispatcher.find_work(self._only)):
            return
        with open_record(services.store.ready(), self._command) as record:
            if record is None:
                return
            # In this order, or work that a child finished just before it left would seem untouched.
            alive = record.child_is_alive()
            found = services.dispatcher.find_work(self._only)
            due, leases = self._startable(found), found.leases
            age = abs(time.time() - record.launched_at)
            booting = alive and not _holds_a_lease(record.pid, leases)
            if booting and age < _BOOT_SECONDS << record.overtaken:
                return
            tries = {hook: record.tries(hook, due_at) for hook, due_at in due.items()}
            if any(age >= _pause(count) for count in tries.values()) and not services.dispatcher.stopped:
                record.overtaken = record.overtaken + 1 if booting else 0
                record.attempts = {hook: Attempt(due[hook], count + 1) for hook, count in tries.items()}
                if not alive:
                    self._complain(tries)
                self._launch(record)

    def _startable(self, found: Due) -> dict[str, int]:
        """Each free hook's first due time, passing over the events that wait for a lock name or for its rate."""
        due, store = found.free(), services_of(self._cron).store
        if not (due and (found.leases or any(found.hooks[hook].rate_by for hook in due))):  # A holder has a lease.
            return due
        with store.session() as session:
            waiting, inspection = Waiting(store, session), Inspection(store, session)
            samples = {hook: inspection.events_due_before(hook, found.now + 1) for hook in due}
        startable = {}
        for hook, events in samples.items():
            over_rate = waiting.names_over_rate(hook, {name for _, name in events}, found.now)
            free = [due_at for due_at, name in events if not (name in over_rate or (name and waiting.is_held(name)))]
            if free:
                startable[hook] = min(free)
        return startable

    def _launch(self, record: Record) -> None:
        argv, folder = self._command
        record.launched_at = time.time()
        # A child that waits for a rate holds no lease, so it would pass for one that is booting and keep others back.
        environment = os.environ | {"HOOKCRON_RATE_WAIT": "0"}
        with record.liveness_file() as descriptor:
            try:
                # It keeps the server's standard error, which unlike a pipe to this worker outlasts the worker.
                child = subprocess.Popen(
                    argv,
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    pass_fds=[descriptor],
                    start_new_session=True,
                    env=environment,
                )
            except OSError as error:
                raise ConfigurationError(f"spawn='process' cannot start {self._label}: {error}") from None
        record.pid = child.pid
        start_thread("reaper", lambda: self._reap(child))

    def _reap(self, child: "subprocess.Popen[bytes]") -> None:
        status = child.wait()
        if status not in (0, _RUN_FAILED):
            message = "%s (pid %d) ended with status %d; its reason is on the web server's standard error"
            self._quiet.log(status, logging.ERROR, message, self._label, child.pid, status)

    def _complain(self, tries: Mapping[str, int]) -> None:
        if left := sorted(hook for hook, count in tries.items() if count >= 2):
            message = (
                "child processes keep leaving %s due. Run %s in %s to see why: it must import these hooks "
                "and reach the same store and lock. To have another command run, pass command=[...]"
            )
            self._quiet.log("left", logging.ERROR, message, left, self._label, self._command.folder)


def _pause(tries: int) -> int:
    """Seconds between children for an occurrence that this many have left where it was."""
    return tries and min(1 << min(tries, 10), _LONGEST_PAUSE_SECONDS)


def _holds_a_lease(child: int, leases: Sequence[Lease]) -> bool:
    """By session, as the command may be a wrapper around the process that takes the lease."""
    for lease in leases:
        with suppress(OSError):
            settled = lease.read_at - lease.acquired_at >= _SETTLED
            if settled and lease.host == socket.gethostname() and os.getsid(lease.pid) == child:
                return True
    return False
