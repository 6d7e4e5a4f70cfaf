"""Real processes that cannot outlive the test run, and ports for them."""

import contextlib
import os
import queue
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import Future
from pathlib import Path

from tests.support.waiting import wait_until

ROOT = Path(__file__).resolve().parents[2]
WINDOWS = sys.platform == "win32"
# No server starts on Windows, but the tests that do run there import their classes.
SIGKILL, SIGQUIT = (None, None) if WINDOWS else (signal.SIGKILL, signal.SIGQUIT)

_SETPRIV = shutil.which("setpriv")
_reservations = []


def free_port():
    """Return a loopback port that no other test run is given while this process lives."""
    if WINDOWS:  # It has no abstract sockets to reserve one with.
        with socket.create_server(("127.0.0.1", 0)) as probe:
            return probe.getsockname()[1]
    for _ in range(1000):
        # Below the ephemeral range, so no outgoing connection takes it while its server is down.
        port = 20000 + secrets.randbelow(12000)
        reservation = socket.socket(socket.AF_UNIX)
        try:
            reservation.bind(f"\0hookcron-test-port-{port}")
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            reservation.close()
        else:
            _reservations.append(reservation.detach())
            return port
    raise RuntimeError("No free port between 20000 and 32000")


class _Parent(threading.Thread):
    """Starts every child: the kernel sends the parent-death signal when the starting *thread* ends."""

    def __init__(self):
        super().__init__(name="test-process-parent", daemon=True)
        self.requests = queue.SimpleQueue()
        self.start()

    def run(self):
        while True:
            start, started = self.requests.get()
            try:
                started.set_result(start())
            except Exception as error:
                started.set_exception(error)


_parents = {}  # by process id, as a fork leaves threads behind


def _start_from_lasting_thread(start):
    if os.getpid() not in _parents:
        _parents.setdefault(os.getpid(), _Parent())
    started = Future()
    _parents[os.getpid()].requests.put((start, started))
    return started.result()


class Process(subprocess.Popen):
    """A `Popen` that leads its own process group and writes to `<log>.out` and `<log>.err`."""

    def __init__(self, argv, log, *, env=None, cwd=None, stdin=None, account=None, death=SIGKILL):
        self._out, self._err = Path(f"{log}.out"), Path(f"{log}.err")
        # Without setpriv the tests still end their processes, unless the test run is itself killed.
        setpriv = [_SETPRIV, f"--pdeathsig={death.name.removeprefix('SIG')}", "--"] if _SETPRIV else []
        identity = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []} if account else {}
        # A console of its own, so that a test can send Ctrl-C to it alone.
        console = {"creationflags": subprocess.CREATE_NO_WINDOW} if WINDOWS else {}
        start = super().__init__
        with self._out.open("ab") as out, self._err.open("ab") as err:
            _start_from_lasting_thread(
                lambda: start(
                    [*setpriv, *map(str, argv)],
                    stdin=subprocess.DEVNULL if stdin is None else stdin,
                    stdout=out,
                    stderr=err,
                    env=env,
                    cwd=cwd,
                    start_new_session=True,
                    **identity,
                    **console,
                )
            )

    def stdout_text(self):
        return self._out.read_text("utf-8", errors="replace")

    def stderr_text(self):
        return self._err.read_text("utf-8", errors="replace")

    def output(self):
        """Return standard output so far, followed by standard error."""
        return self.stdout_text() + self.stderr_text()

    def wait_for_output(self, text, timeout=30):
        """Return the output once it holds `text`; fail at once if the process ends without it."""
        wait_until(
            lambda: self.poll() is not None or text in self.output(),
            timeout,
            lambda: f"no {text!r} in:\n{self.output()}",
        )
        output = self.output()
        assert text in output, f"Ended with status {self.returncode} and no {text!r} in:\n{output}"
        return output

    def kill_group(self):
        """Kill the process and whatever it forked, frozen or not."""
        if WINDOWS:
            self.kill()
        # Once the leader is reaped and its group is empty, the id may be given to a stranger.
        elif self.returncode is None or not Path(f"/proc/{self.pid}").exists():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self.wait()
        if self.stdin:
            with contextlib.suppress(BrokenPipeError):
                self.stdin.close()


class Spawner:
    """Starts processes when called and kills them all on exit; the `spawn` fixture is one."""

    def __init__(self, directory, cwd=None):
        self._directory = Path(directory)
        self._cwd = cwd or directory
        self.processes = []

    def __call__(self, command, *, env=None, cwd=None, stdin=None):
        """Start an argument list or Python source. `env` adds to ours; a `None` value removes a variable."""
        log = self._directory / f"process-{secrets.token_hex(4)}"
        if isinstance(command, str):
            # Indented source is accepted, so that it can stand in the test's body.
            command = [sys.executable, "-c", textwrap.dedent(command)]
        variables = {
            **os.environ,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])),
            "PYTHONUNBUFFERED": "1",
            **(env or {}),
        }
        variables = {name: str(value) for name, value in variables.items() if value is not None}
        process = Process(command, log, env=variables, cwd=cwd or self._cwd, stdin=stdin)
        self.processes.append(process)
        return process

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.processes:
            process.kill_group()
