"""A program and all that it starts, as the holder of the guard sees them: through their supervisor."""

import marshal
import math
import os
import selectors
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from types import TracebackType
from typing import Literal, NamedTuple, Self

from scheduler.execution.process import supervisor
from scheduler.system.forks import python_executable

StopReason = Literal["timed_out", "stopped", "guard_lost", "supervisor_killed"]

_REASONS: dict[int, StopReason] = {
    supervisor.TIMED_OUT: "timed_out",
    supervisor.STOP: "stopped",
    supervisor.LOST: "guard_lost",
    supervisor.SUPERVISOR_KILLED: "supervisor_killed",
}
_CHUNK_BYTES = 256 * 1024
_LAST_READS = 16  # They empty the largest pipe. A process that could not be killed may write for ever.


class TreeEnd(NamedTuple):
    returncode: int  # The program's own; negative for a signal.
    reason: StopReason | None

    @property
    def exit_code(self) -> int:
        """As a shell gives it."""
        return 128 - self.returncode if self.returncode < 0 else self.returncode


class ProcessTree:
    """Leaving the ``with`` block kills whatever is still alive, and waits until it is gone."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._selector = self._stack.enter_context(selectors.DefaultSelector())
        self._given: list[int] = []  # The program's ends of the pipes, until it has them.
        self._writing: dict[int, memoryview] = {}
        self._flags: dict[int, Callable[[], bool]] = {}  # Those that are not raised yet.
        self._process: subprocess.Popen[bytes] | None = None
        self._end: TreeEnd | None = None
        self._detached = False
        self.exited: TreeEnd | None = None  # The program's end, if it has left processes that are waited for.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        with self._stack:
            for descriptor in (*self._given, *self._writing):
                os.close(descriptor)
            if self._process is not None:
                if self._end is None:
                    with suppress(OSError):
                        self._channel.shutdown(socket.SHUT_WR)
                self._process.wait()

    def pipe_from(self, on_data: Callable[[bytes], object]) -> int:
        """A descriptor for ``start``. What the tree writes to it goes to ``on_data``, during ``wait``."""
        ours, theirs = os.pipe()
        self._given.append(theirs)
        self._stack.callback(os.close, ours)
        os.set_blocking(ours, False)
        self._selector.register(ours, selectors.EVENT_READ, on_data)
        return theirs

    def pipe_to(self, data: bytes) -> int:
        """A descriptor for ``start``, from which the tree can read ``data``."""
        theirs, ours = os.pipe()
        self._given.append(theirs)
        self._writing[ours] = memoryview(data)
        os.set_blocking(ours, False)
        self._selector.register(ours, selectors.EVENT_WRITE)
        return theirs

    def flag(self, is_raised: Callable[[], bool]) -> int:
        """A descriptor for ``start``, which becomes readable once ``wait`` finds that ``is_raised``."""
        theirs, ours = os.pipe()
        self._given.append(theirs)
        self._stack.callback(os.close, ours)
        self._flags[ours] = is_raised
        return theirs

    def start(
        self,
        argv: Sequence[str],
        *,
        grace: float,
        guarded_until: float,
        deadline: float | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        stdin: int | None = None,
        output: int | None = None,
        keep_open: Sequence[int] = (),
        attached: bool = False,
        detach: bool = False,
    ) -> None:
        """``keep_open`` are descriptors, such as of locked files, that the supervisor holds until the tree is gone.

        An ``attached`` program shares our process group, terminal and descriptors, and is suspended while we are
        frozen. Any other has a session of its own, and is ended once ``guarded_until`` has passed. With ``detach``,
        the tree counts as gone when the program exits.
        """
        job = {
            "argv": [os.fsencode(word) for word in argv],
            "env": {os.fsencode(k): os.fsencode(v) for k, v in (dict(os.environ) if env is None else env).items()},
            "cwd": None if cwd is None else os.fsencode(cwd),
            "group": os.getpgrp() if attached else 0,
            "kept": list(keep_open),
            "holder": os.getpid(),
            "import_path": [os.path.abspath(entry) for entry in sys.path],
            "grace": grace,
            "deadline": math.inf if deadline is None else deadline,
            "guarded_until": guarded_until,
            "detach": detach,
            "suspend": attached,
        }
        self._channel, theirs = socket.socketpair()
        self._stack.enter_context(self._channel)
        with theirs:
            passed = [theirs.fileno(), *keep_open, *(each for each in self._given if each not in (stdin, output))]
            for descriptor in passed if attached else ():
                os.set_inheritable(descriptor, True)
            # In a process group of its own, it outlives a kill of ours. -S saves most of Python's start.
            self._process = subprocess.Popen(
                [python_executable(), "-S", "-P", supervisor.__file__, str(theirs.fileno())],
                stdin=stdin,
                stdout=output,
                stderr=output,
                close_fds=not attached,
                pass_fds=() if attached else passed,
                process_group=0 if attached else None,
                start_new_session=not attached,
            )
        while self._given:
            os.close(self._given.pop())
        data = marshal.dumps(job)
        self._channel.settimeout(None)
        with suppress(ConnectionError):  # ``wait`` reports that the supervisor is gone.
            self._channel.sendall(len(data).to_bytes(8) + data)
        self._channel.setblocking(False)
        self._selector.register(self._channel, selectors.EVENT_READ)

    def extend_guard(self, until: float) -> None:
        self._order(supervisor.GUARDED_UNTIL, until)

    def send_signal(self, number: int) -> None:
        """To the program; once that has ended, to what it left behind."""
        self._order(supervisor.SIGNAL, number)

    def stop(self) -> None:
        """SIGTERM to the whole tree, and SIGKILL after the grace."""
        self._order(supervisor.STOP)

    def stop_for_lost_guard(self) -> None:
        """Likewise after a quarter of the grace, well before a successor can start."""
        self._order(supervisor.LOST)

    def wait(self, seconds: float) -> TreeEnd | None:
        """Serves the pipes once, waiting at most so long for them. Returns how the tree ended, once it is gone."""
        for descriptor in [each for each, is_raised in self._flags.items() if is_raised()]:
            del self._flags[descriptor]
            with suppress(BrokenPipeError):
                os.write(descriptor, b"!")
        for key, events in self._selector.select(seconds):
            if key.fileobj is self._channel:
                self._end = self._read_report()
            elif events & selectors.EVENT_WRITE:
                self._write(key.fd)
            else:
                self._read(key)
        if self._end is not None:
            for key in [key for key in self._selector.get_map().values() if key.data is not None]:
                all(self._read(key) for _ in range(_LAST_READS))
                if self._detached and key.fd in self._selector.get_map():
                    _discard_output(key.fd)
        return self._end

    def describe_processes(self) -> list[str]:
        """Those that are alive, each as "name (pid N)". Arguments may be secrets."""
        import psutil

        assert self._process is not None
        found = []
        with suppress(psutil.Error):
            for process in psutil.Process(self._process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    if process.ppid() != self._process.pid:  # That is the supervisor's inner half.
                        found.append(f"{process.name()} (pid {process.pid})")
        return found

    def _order(self, order: int, number: float = 0) -> None:
        with suppress(ConnectionError, BlockingIOError):
            self._channel.send(supervisor.ORDER.pack(order, number))

    def _read_report(self) -> TreeEnd | None:
        report = b""
        with suppress(ConnectionError):
            report = self._channel.recv(supervisor.REPORT.size)
        if not report:
            return TreeEnd(-signal.SIGKILL, "supervisor_killed")
        returncode, reason = supervisor.REPORT.unpack(report)
        end = TreeEnd(returncode, _REASONS.get(reason))
        if reason == supervisor.LEFT_WAITING:
            self.exited = end
            return None
        self._detached = reason == supervisor.LEFT_DETACHED
        return end

    def _read(self, key: selectors.SelectorKey) -> bool:
        try:
            data = os.read(key.fd, _CHUNK_BYTES)
        except BlockingIOError:
            return False
        if data:
            key.data(data)
        else:
            self._selector.unregister(key.fd)
        return bool(data)

    def _write(self, descriptor: int) -> None:
        rest = self._writing[descriptor]
        try:
            self._writing[descriptor] = rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            return
        except BrokenPipeError:
            rest = rest[:0]
        if not rest:
            self._selector.unregister(descriptor)
            del self._writing[descriptor]
            os.close(descriptor)


def _discard_output(descriptor: int) -> None:
    """For as long as anybody writes there. A pipe with no reader would kill a detached process at its next line."""
    os.set_blocking(descriptor, True)
    subprocess.run(
        ["/bin/sh", "-c", "exec 3<&0; cat <&3 &"],
        stdin=descriptor,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
        check=False,
    )
