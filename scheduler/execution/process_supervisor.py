"""The process between ``hookcron lock`` and its command. It is run as a script, and imports none of hookcron.

A wrapper that is killed can end nothing, so this one watches a pipe from it. Each byte is a heartbeat, a signal
to pass on, or a notice that the guard is lost. The pipe closes when the wrapper dies.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil

BEAT = 0
LOST = 255
# With this argument and a status, the script only kills its descendants and exits.
END = "--end"

_PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.02


def adopt_orphans() -> None:
    """So that whatever the command starts stays our descendant, even a daemon. Only Linux can."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def handle_signals(handler: Any) -> dict[signal.Signals, Any]:
    """Returns the earlier handlers. What is ignored stays so, for the command too, as nohup expects."""
    return {each: signal.signal(each, handler) for each in _PASSED_ON if signal.getsignal(each) != signal.SIG_IGN}


def shell_status(returncode: int) -> int:
    return 128 - returncode if returncode < 0 else returncode


def signal_descendants(number: int) -> int:
    """Returns how many live ones it reached."""
    reached = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.send_signal(number)
            reached += process.status() != psutil.STATUS_ZOMBIE
    return reached


def kill_descendants() -> None:
    while signal_descendants(signal.SIGKILL):  # Again, for any that was forked meanwhile.
        time.sleep(_POLL_SECONDS)


class _Supervisor:
    def __init__(self, pipe: int, command: int, lease: float, notice: float) -> None:
        self._pipe = pipe
        self._command = command
        self._lease = lease
        self._notice = notice
        self._returncode: int | None = None
        self._heard = time.monotonic()
        self._frozen = False
        self._ending = False
        self._kill_at = float("inf")

    def watch(self) -> int:
        """Until no descendant is left, the wrapper has died or the notice has run out."""
        while self._reap() and time.monotonic() < self._kill_at:
            if select.select([self._pipe], [], [], _POLL_SECONDS)[0]:
                if not (messages := os.read(self._pipe, 1024)):
                    break
                self._heard = time.monotonic()
                for message in messages:
                    self._handle_message(message)
            elif not self._frozen and time.monotonic() - self._heard > self._lease:
                # A frozen wrapper may lose the guard and could not say so. The command waits with it.
                self._frozen = True
                signal_descendants(signal.SIGSTOP)
        return 1 if self._returncode is None else shell_status(self._returncode)

    def _handle_message(self, message: int) -> None:
        if message == BEAT:
            if self._frozen:
                self._frozen = False
                signal_descendants(signal.SIGCONT)
        elif message == LOST:
            if self._kill_at == float("inf"):
                self._kill_at = time.monotonic() + self._notice
                signal_descendants(signal.SIGTERM)
        elif self._returncode is None:
            self._ending = self._ending or message in (signal.SIGTERM, signal.SIGINT)
            with suppress(PermissionError):
                os.kill(self._command, message)
        else:
            signal_descendants(message)

    def _reap(self) -> bool:
        """Whether any descendant is left. Those that outlive the command keep the guard, as they would a flock."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._command:
                    self._returncode = os.waitstatus_to_exitcode(ended[1])
                    if self._ending or self._returncode < 0:  # A shell that is ended leaves its child behind.
                        signal_descendants(signal.SIGTERM)
        except ChildProcessError:
            return False
        return True


def _main(pipe: int, group: int, lease: float, notice: float, command: Sequence[str]) -> int:
    os.set_inheritable(pipe, False)
    adopt_orphans()
    handle_signals(lambda number, frame: None)
    try:
        # In the wrapper's process group, where it can read from the terminal and gets Ctrl-C and Ctrl-Z.
        process = subprocess.Popen(command, close_fds=False, process_group=group)
    except OSError as error:
        print(f"Error: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
    try:
        return _Supervisor(pipe, process.pid, lease, notice).watch()
    finally:
        kill_descendants()


if __name__ == "__main__":
    if sys.argv[1] == END:
        kill_descendants()
        sys.exit(int(sys.argv[2]))
    sys.exit(_main(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), float(sys.argv[4]), sys.argv[5:]))
