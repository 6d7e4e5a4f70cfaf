"""The supervisor between a holder of the guard and the program that it runs. It ends only when the whole tree has.

A holder that is killed or frozen can end nothing, so the supervisor keeps the deadlines. It is two processes, and
each kills the tree if the other dies. This file is run as a script for every run: it imports none of hookcron,
and little else before the program has started.
"""

import ctypes
import marshal
import os
import select
import signal
import struct
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    import psutil

# What the holder sends after the job: an order, and a number that goes with it.
ORDER = struct.Struct("=Bd")
GUARDED_UNTIL, SIGNAL, STOP, LOST = range(4)
# What comes back: the program's return code, and why the tree was stopped, if it was.
REPORT = struct.Struct("=iB")
NOT_STOPPED, TIMED_OUT, SUPERVISOR_KILLED = 0, 4, 5  # or STOP, or LOST
# In place of a reason, if the program has left processes running. Only after LEFT_WAITING does another report come.
LEFT_WAITING, LEFT_DETACHED = 6, 7

# With this argument and a status, the script only kills its descendants and exits.
END = "--end"
PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

_SUBREAPER = 36  # PR_SET_CHILD_SUBREAPER
_POLL_SECONDS = 0.1
_NEVER = float("inf")


class Job:
    """What to run. Instants are on the monotonic clock, which all processes of a host share."""

    argv: list[bytes]
    env: dict[bytes, bytes]
    cwd: bytes | None
    group: int  # The process group to join; 0 for a new one.
    kept: list[int]  # Descriptors that stay open here until the tree is gone. The program does not get them.
    holder: int
    import_path: list[str]
    grace: float
    deadline: float
    guarded_until: float
    detach: bool  # What the program leaves running when it exits is let go.
    suspend: bool  # Past guarded_until the tree waits for the holder, and is not ended.


# Where orphans cannot be adopted: the processes that were once seen to be ours.
_seen: "set[psutil.Process] | None" = None
_leader = 0  # The outer supervisor's pid, in both of them.


def adopt_orphans() -> None:
    """So that whatever the program starts stays our descendant, even a daemon. Only Linux can."""
    global _seen
    adopts = sys.platform == "linux" and not ctypes.CDLL(None).prctl(_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    _seen = None if adopts else set()


def _descendants() -> "list[psutil.Process]":
    """Parents first: a shell that saw its child end before it got the signal would go on with its next command.

    Where orphans are lost to us, as when a pipeline's shell is ended, their session or an earlier look tells.
    """
    import psutil

    found = psutil.Process().children(recursive=True)
    if _seen is None:
        return found
    # The supervisor leads a session unless the program shares our terminal. In it, all other groups are the program's.
    for pid in psutil.pids() if os.getsid(0) == _leader else ():
        try:
            if os.getsid(pid) == _leader != os.getpgid(pid):
                found.append(psutil.Process(pid))
        except (OSError, psutil.Error):
            continue
    _seen.update(found)
    _seen.difference_update([process for process in _seen if not process.is_running()])
    return [process for process in dict.fromkeys([*found, *_seen]) if process in _seen]


def signal_descendants(number: int, *, spare_wardens: bool = False) -> int:
    """Returns how many live ones it reached. Wardens that outlive their worker end its runs' daemons too."""
    import psutil

    reached = 0
    for process in _descendants():
        try:
            if spare_wardens and _is_warden(process):
                continue
            process.send_signal(number)
            reached += process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            continue
    return reached


def _is_warden(process: "psutil.Process") -> bool:
    import psutil

    try:
        return os.path.join(os.path.dirname(__file__), "warden.py") in process.cmdline()
    except psutil.AccessDenied:
        return False


def kill_descendants() -> None:
    while signal_descendants(signal.SIGKILL, spare_wardens=True):  # Again, for any that was forked meanwhile.
        time.sleep(0.01)


def _reap(returncodes: dict[int, int]) -> bool:
    """Whether any descendant is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            returncodes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        return _seen is not None and signal_descendants(0) > 0
    return True


def _kill_what_is_left(report: bytes) -> None:
    """The kernel says when none is left: a listing can miss a process that keeps forking and exiting."""
    if report and REPORT.unpack(report)[1] == LEFT_DETACHED:
        return
    unreached = 0
    while _reap({}) and unreached < 50:  # Another user's process cannot be killed.
        unreached = 0 if signal_descendants(signal.SIGKILL) else unreached + 1
        time.sleep(0.01)


def _start(job: Job) -> int:
    if pid := os.fork():
        return pid
    status, problem = 126, f"cannot run {os.fsdecode(job.argv[0])!r}"
    try:
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
            signal.signal(number, signal.SIG_DFL)
        os.setpgid(0, job.group)
        if job.cwd is not None:
            os.chdir(job.cwd)
        status = 127
        os.execvpe(job.argv[0], job.argv, job.env)
    except OSError as error:
        if status == 126 and job.cwd is not None:
            problem += f" in {os.fsdecode(job.cwd)!r}"
        if not isinstance(error, FileNotFoundError):
            status = 126
        os.write(2, os.fsencode(f"Error: {problem}: {error.strerror}\n"))
    finally:
        os._exit(status)


class _Supervisor:
    def __init__(self, job: Job, channel: int, outer: int) -> None:
        self._job = job
        self._channel = channel
        self._outer = outer
        self._woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        self._program = _start(job)
        self._returncode: int | None = None
        self._reason = NOT_STOPPED
        self._suspended = False
        self._interrupted = False
        self._kill_at = _NEVER
        self._unread = b""

    def watch(self) -> bytes:
        """Until no descendant is left, the holder has died or the time to stop has run out. Returns the report."""
        while self._has_descendants() and self._reason != LEFT_DETACHED and time.monotonic() < self._kill_at:
            if os.getppid() != self._outer:
                self._reason = SUPERVISOR_KILLED
                break
            ready = select.select([self._channel, self._woken], [], [], self._seconds_to_wait())[0]
            if self._woken in ready:
                os.read(self._woken, 1024)
            if self._channel in ready and not self._read_orders():
                break
            if not ready:
                import psutil  # noqa: F401 - A short program never needs it. A long one may outlast a deploy.
            self._keep_deadlines()
        return REPORT.pack(-signal.SIGKILL if self._returncode is None else self._returncode, self._reason)

    def _seconds_to_wait(self) -> float:
        now = time.monotonic()
        coming = [at - now for at in (self._job.deadline, self._job.guarded_until) if at > now]
        return max(0, min(_POLL_SECONDS, self._kill_at - now, *coming))

    def _read_orders(self) -> bool:
        """False if the holder is gone."""
        try:
            data = os.read(self._channel, 65536)
        except ConnectionError:
            return False
        self._unread += data
        whole = len(self._unread) - len(self._unread) % ORDER.size
        for order, number in ORDER.iter_unpack(self._unread[:whole]):
            if order == GUARDED_UNTIL:
                self._job.guarded_until = number
            elif order == SIGNAL:
                self._pass_on(int(number))
            else:
                self._stop(order)
        self._unread = self._unread[whole:]
        return bool(data)

    def _keep_deadlines(self) -> None:
        now = time.monotonic()
        in_doubt = now >= self._job.guarded_until
        if now >= self._job.deadline and self._reason == NOT_STOPPED and self._has_descendants():
            self._stop(TIMED_OUT)
        if self._job.suspend:
            if in_doubt != self._suspended and self._reason != LOST:
                self._suspended = in_doubt
                signal_descendants(signal.SIGSTOP if in_doubt else signal.SIGCONT)
        elif in_doubt and self._has_descendants():
            self._stop(LOST)

    def _stop(self, reason: int) -> None:
        notice = self._job.grace / 4 if reason == LOST else self._job.grace
        self._kill_at = min(self._kill_at, time.monotonic() + notice)
        if self._reason == NOT_STOPPED:
            self._reason = reason
            signal_descendants(signal.SIGTERM)

    def _pass_on(self, number: int) -> None:
        if self._returncode is not None:
            signal_descendants(number)
            return
        self._interrupted = self._interrupted or number in (signal.SIGTERM, signal.SIGINT)
        try:
            os.kill(self._program, number)
        except PermissionError:
            return

    def _has_descendants(self) -> bool:
        """Those that outlive the program keep the guard, as they would a flock."""
        ended: dict[int, int] = {}
        left = _reap(ended)
        if self._returncode is None and self._program in ended:
            self._returncode = ended[self._program]
            # A program that is ended leaves its children behind.
            if left and self._reason == NOT_STOPPED and (self._interrupted or self._returncode < 0):
                signal_descendants(signal.SIGTERM)
                if not self._job.suspend:
                    self._kill_at = time.monotonic() + self._job.grace
            elif left and self._reason == NOT_STOPPED:
                if self._job.detach:
                    self._reason = LEFT_DETACHED
                else:
                    self._tell_holder(REPORT.pack(self._returncode, LEFT_WAITING))
        return left

    def _tell_holder(self, report: bytes) -> None:
        try:
            os.write(self._channel, report)
        except ConnectionError:  # The next look at the channel finds the holder gone.
            return


def _read_job(channel: int) -> Job:
    def read(size: int) -> bytes:
        data = b""
        while len(data) < size:
            data += os.read(channel, size - len(data)) or sys.exit(1)
        return data

    job = Job()
    vars(job).update(marshal.loads(read(int.from_bytes(read(8)))))
    return job


def _supervise(channel: int) -> None:
    for number in PASSED_ON:
        if signal.getsignal(number) != signal.SIG_IGN:  # What is ignored stays so for the program, as nohup expects.
            signal.signal(number, lambda number, frame: None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    global _leader
    job, outer = _read_job(channel), os.getpid()
    _leader = outer
    channel = os.dup(given := channel)  # A busy holder's descriptors are too high for select().
    os.close(given)
    sys.path += job.import_path
    for descriptor in job.kept:
        os.set_inheritable(descriptor, False)
    adopt_orphans()
    reports, reporter = os.pipe()
    if not (inner := os.fork()):
        try:
            adopt_orphans()
            report = _Supervisor(job, channel, outer).watch()
            _kill_what_is_left(report)
            os.write(reporter if os.getppid() == outer else channel, report)
        except BaseException as error:
            os.write(2, f"Error: the supervisor failed: {error!r}\n".encode())
        finally:
            os._exit(0)
    os.close(reporter)
    report = b""
    # By its pid too, since a fork of the holder keeps the channel open after the holder's death.
    while os.getppid() == job.holder:
        if select.select([reports], [], [], _POLL_SECONDS)[0]:
            report = os.read(reports, REPORT.size)
            os.waitpid(inner, 0)
            break
    _kill_what_is_left(report)
    if os.getppid() == job.holder:
        os.write(channel, report or REPORT.pack(-signal.SIGKILL, SUPERVISOR_KILLED))


if __name__ == "__main__":
    if sys.argv[1] == END:
        kill_descendants()
        sys.exit(int(sys.argv[2]))
    _supervise(int(sys.argv[1]))
    os._exit(0)  # Sooner than the interpreter's own shutdown.
