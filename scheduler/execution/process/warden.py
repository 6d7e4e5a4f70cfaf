"""The warden of a worker's runs. If the worker ends, the processes of the runs that it had not finished are killed.

It knows them in two ways, since each has a gap: by a mark in their environment, which even a daemon inherits, and by
the pids that the worker sends. This file is also run as a script, and imports none of hookcron.
"""

import os
import signal
import struct
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from psutil import Process

MARK = "HOOKCRON_RUN_MARK"
# The worker sends a run's mark with a pid, or with one of these. A run's first message carries descriptors to hold.
MESSAGE = struct.Struct("32si")
BEGUN, FINISHED = 0, -1

_POLL_SECONDS = 0.1
_IDLE_SECONDS = 60


def import_path() -> str:
    """Where the script finds psutil, since it starts without ``site``."""
    from importlib.util import find_spec

    spec = find_spec("psutil")
    return os.path.dirname(os.path.dirname(spec.origin)) if spec and spec.origin else ""


def new_children(thread: int, since: float) -> list[int]:
    """Those that a thread of this process has started since that monotonic time. Only Linux tells."""

    def read(path: str) -> bytes:
        with open(f"/proc/{path}", "rb") as file:
            return file.read()

    found = []
    try:
        for pid in map(int, read(f"self/task/{thread}/children").split()):
            born = (int(read(f"{pid}/stat").rpartition(b")")[2].split()[19]) + 1) / os.sysconf("SC_CLK_TCK")
            is_new = time.clock_gettime(time.CLOCK_BOOTTIME) - born < time.monotonic() - since
            # The helpers of multiprocessing serve the whole process.
            if is_new and b"from multiprocessing." not in read(f"{pid}/cmdline"):
                found.append(pid)
    except OSError:
        pass
    return found


def end(mark: str, pids: "Iterable[int]", grace: float) -> None:
    """SIGTERM to these processes, the marked ones and all that they have started, and SIGKILL after the grace."""
    family, kill_at = _family(mark, _processes(pids)), time.monotonic() + grace
    _signal(family, signal.SIGTERM)
    while time.monotonic() < kill_at and _signal(family, 0):
        time.sleep(0.02)
    _kill(mark, family)


def _kill(mark: str, known: "set[Process]") -> None:
    """They are frozen first, or a shell would see its program die and go on to the next."""
    frozen: set[Process] = set()
    while new := _family(mark, known | frozen) - frozen:
        _signal(new, signal.SIGSTOP)
        frozen |= new
    while _signal(frozen, signal.SIGKILL):
        time.sleep(0.01)


def _processes(pids: "Iterable[int]") -> "set[Process]":
    import psutil

    found = set()
    for pid in pids:
        try:
            found.add(psutil.Process(pid))
        except psutil.Error:
            continue
    return found


def _family(mark: str, known: "set[Process]") -> "set[Process]":
    import psutil

    everyone = {}
    for process in _processes(psutil.pids()):
        try:
            everyone[process] = process.as_dict(["ppid", "environ"])
        except psutil.Error:
            continue
    family = {each for each, facts in everyone.items() if each in known or (facts["environ"] or {}).get(MARK) == mark}
    parents = family
    while pids := {each.pid for each in parents}:
        parents = {each for each, facts in everyone.items() if facts["ppid"] in pids} - family
        family |= parents
    return family


def _signal(processes: "Iterable[Process]", number: int) -> int:
    """Returns how many live ones it reached."""
    import psutil

    reached = 0
    for process in processes:
        try:
            process.send_signal(number)
            reached += process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            continue
    return reached


def _watch(worker: int) -> None:
    import select
    import socket
    from contextlib import suppress

    channel = socket.socket(fileno=0)
    held: dict[bytes, list[int]] = {}  # By mark, for each run that is not finished.
    told: dict[bytes, set[int]] = {}
    known: dict[bytes, set[Process]] = {}
    look_at = 0.0
    while True:
        if select.select([channel], [], [], _POLL_SECONDS if held else _IDLE_SECONDS)[0]:
            message, descriptors, _, _ = socket.recv_fds(channel, MESSAGE.size, 8)
            if not message:
                break
            mark, pid = MESSAGE.unpack(message)
            look_at = look_at if held else time.monotonic() + _POLL_SECONDS  # A short run needs no psutil.
            held.setdefault(mark, []).extend(descriptors)
            if pid == FINISHED:
                for descriptor in held.pop(mark):
                    os.close(descriptor)
                told.pop(mark, None)
                known.pop(mark, None)
            elif pid != BEGUN:
                told.setdefault(mark, set()).add(pid)
        elif not held or not _exists(worker):  # A child that C code forked may have the worker's end open.
            break
        if time.monotonic() >= look_at:  # A pid may be given out again, and a Process is not fooled by that.
            look_at = time.monotonic() + _POLL_SECONDS
            while told:
                mark, pids = told.popitem()
                known[mark] = {process for process in known.get(mark, ()) if process.is_running()} | _processes(pids)
    for mark in held:
        _kill(mark.decode(), known.get(mark, set()) | _processes(told.get(mark, ())))
    with suppress(OSError):  # A child of the worker's may have our end open, and the worker must find it closed.
        channel.shutdown(socket.SHUT_RDWR)


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def _leave_worker() -> None:
    """As the worker's child, the warden would hold up an app that waits for all of its children."""
    os.setsid()  # So that it outlives a kill of the worker's process group.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A service manager sends it to every process.
    os.closerange(3, max(map(int, os.listdir("/dev/fd"))) + 1)
    if os.fork():
        os._exit(0)


if __name__ == "__main__":
    sys.path.append(sys.argv[2])
    _leave_worker()
    _watch(int(sys.argv[1]))
