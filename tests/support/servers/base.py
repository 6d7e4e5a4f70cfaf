"""The life of a throwaway server: its directory, its port and its process."""

import contextlib
import hashlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from filelock import FileLock

from tests.support.processes import SIGKILL, WINDOWS, Process, free_port
from tests.support.waiting import wait_until

if not WINDOWS:
    import fcntl
    import pwd

LOGIN = os.environ["USERNAME"] if WINDOWS else pwd.getpwuid(os.geteuid()).pw_name
PREFIX = f"hookcron-server-{LOGIN}-"


def find_program(name, install, *directories):
    path = os.pathsep.join([*map(str, directories), os.environ["PATH"], "/usr/sbin"])
    return shutil.which(name, path=path) or pytest.skip(f"{name} is missing: install {install}")


def scratch_directory(durable):
    memory = Path("/dev/shm")
    # A container's /dev/shm is often too small for a database.
    roomy = os.access(memory, os.W_OK) and shutil.disk_usage(memory).free > 4 * 2**30
    if not durable and roomy and not os.statvfs(memory).f_flag & os.ST_NOEXEC:
        return memory
    return Path("/var/tmp")  # unlike /tmp, never held in memory


def _remove_abandoned(parent):
    """Remove what killed test runs left: a living server's directory is locked."""
    for directory in parent.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            descriptor = os.open(directory, os.O_RDONLY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            if time.time() - os.fstat(descriptor).st_mtime > 60:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(directory)


class Server:
    """Keeps its port and data across `stop()`, `kill()` and `start()`, until `close()`.

    By default data is held in memory and outlasts the server's death, though not the machine's.
    `durable=True` gives the server's own default durability on a real disk.
    `options` are further command-line arguments.
    """

    name = ""
    refuses_root = False
    stop_signal = signal.SIGTERM
    kill_signal = SIGKILL

    def __init__(self, *, durable=False, options=()):
        self.program = self._find()
        self.durable = durable
        self.options = list(options)
        self.host = "127.0.0.1"
        self.port = free_port()
        self.directory = None
        self.process = None
        self._account = pwd.getpwnam("nobody") if self.refuses_root and os.geteuid() == 0 else None

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    def start(self):
        """Return once the server answers. Does nothing if it is running."""
        if self.running:
            return self
        first = self.directory is None
        if first:
            self._create_directory()
            self._prepare()
            self._hand_over(self.directory)
        self.process = self._launch([*self._command(), *self.options], "server")
        wait_until(lambda: not self.running or self._ready(), 120, self._failure)
        assert self.running, self._failure()
        if first:
            self._provision()
        return self

    def stop(self):
        """Shut down in good order, without waiting for clients to leave."""
        self._end(self.stop_signal)

    def kill(self):
        """Crash."""
        self._end(self.kill_signal)

    def close(self):
        self.kill()
        if self.directory:
            shutil.rmtree(self.directory)
            os.close(self._directory_lock)
            self.directory = None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exception):
        self.close()

    def _find(self):
        raise NotImplementedError

    def _command(self):
        raise NotImplementedError

    def _prepare(self):
        """Fill the directory before the first start."""

    def _provision(self):
        """Set the server up after its first start."""

    def _ready(self):
        with socket.socket() as client:
            return client.connect_ex((self.host, self.port)) == 0

    def _failure(self):
        return f"{self.name} did not start:\n{self.process.output()[-4000:]}"

    def _create_directory(self):
        parent = scratch_directory(self.durable)
        _remove_abandoned(parent)
        self.directory = Path(tempfile.mkdtemp(prefix=f"{PREFIX}{self.name}-", dir=parent))
        self._directory_lock = os.open(self.directory, os.O_RDONLY)
        fcntl.flock(self._directory_lock, fcntl.LOCK_EX)

    def _hand_over(self, directory):
        if self._account:
            for path in [directory, *directory.rglob("*")]:
                os.chown(path, self._account.pw_uid, self._account.pw_gid)

    def _launch(self, argv, log):
        return Process(argv, self.directory / log, cwd=self.directory, account=self._account, death=self.kill_signal)

    def _end(self, number):
        if not self.running:
            return
        self.process.send_signal(number)
        self.process.send_signal(signal.SIGCONT)  # a test may have frozen it
        try:
            self.process.wait(60)
        except subprocess.TimeoutExpired:
            self.process.kill_group()
            raise


class DatabaseServer(Server):
    """Has one unprivileged, password-protected user, who owns each database that is created."""

    scheme = ""
    user = "hookcron"

    def __init__(self, **settings):
        super().__init__(**settings)
        self.password = secrets.token_hex(8)

    @property
    def url(self):
        """The URL of a database that lasts as long as the server."""
        return self._url_of("test_main")

    def admin(self, sql, parameters=None, *, database=None):
        """Run one statement as the superuser (placeholders are `%s`) and return its rows as tuples."""
        with contextlib.closing(self._connect(database)) as connection, connection.cursor() as cursor:
            cursor.execute(sql, parameters)
            return list(cursor.fetchall()) if cursor.description else []

    def create_database(self):
        """Return the URL of a new, empty database."""
        name = f"test_{secrets.token_hex(6)}"
        self._create(name)
        return self._url_of(name)

    def _url_of(self, database):
        return f"{self.scheme}://{self.user}:{self.password}@{self.host}:{self.port}/{database}"

    def _prepare(self):
        """Copy a pristine data directory, which is made once for each build of the server."""
        program = Path(self.program).resolve()
        recipe = repr((program, program.stat().st_mtime, self._initialisation("data")))
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hookcron-tests"
        cache.mkdir(parents=True, exist_ok=True)
        pristine = cache / f"{self.name}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
        data = self.directory / "data"
        with FileLock(f"{pristine}.lock"):
            if not pristine.exists():
                self._hand_over(self.directory)
                process = self._launch(self._initialisation(data), "initialise")
                assert process.wait() == 0, f"Could not initialise {self.name}:\n{process.output()}"
                shutil.rmtree(f"{pristine}.partial", ignore_errors=True)
                os.rename(shutil.copytree(data, f"{pristine}.partial"), pristine)
                return
        shutil.copytree(pristine, data)
