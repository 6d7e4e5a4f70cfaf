"""The one callback of every hook here. It keeps the journal, and an event's `act` says what it does meanwhile."""

import contextlib
import contextvars
import ctypes
import os
import signal
import socket
import stat
import struct
import threading
import time

import sqlalchemy as sa

from scheduler import current_run
from scheduler.app import services_of
from scheduler.errors import RunDisplaced
from scheduler.execution.current_run import state_of
from tests.faults import tampering

SO_ATTACH_FILTER = 26


def _fork_outside_the_run(child):
    """As a request or a library's thread might. A child of the run's own thread would be killed with its worker."""
    thread = threading.Thread(target=contextvars.Context().run, args=[lambda: os.fork() or child()])
    thread.start()
    thread.join()


class Jobs:
    def __init__(self, cron, journal, directory, url):
        self._cron = cron
        self._journal = journal
        self._directory = directory
        self._url = url

    def callback(self, number, act="nothing", seconds=0):
        run = current_run()
        self._journal.note_start(run, number, token=state_of(run).start.token)
        try:
            if seconds:
                time.sleep(seconds)
            if run.attempt == 1:
                getattr(self, act)(number)
        finally:
            ended = time.monotonic()
            self._note("end", at=ended, cancelled=run.cancelled)

    def wait_for_gate(self, gate, each_time=lambda: None):
        while not (self._directory / f"gate-{gate}").exists():
            each_time()
            time.sleep(0.02)

    def nothing(self, number):
        pass

    def die(self, number):
        tampering.die(self._journal)

    def hold(self, number):
        told = []

        def listen():
            if not told and current_run().cancelled:
                told.append(self._note("told"))

        self._note("holding", number=number)
        self.wait_for_gate(number, listen)

    def write(self, number, meanwhile=lambda: None):
        try:
            # A reset that meets a fault would log a traceback, which the stage takes for one of the scheduler's.
            with sa.create_engine(self._url, poolclass=sa.NullPool, pool_reset_on_return=None).begin() as connection:
                current_run().fence(connection)
                connection.execute(sa.text("INSERT INTO writes VALUES (:run)"), {"run": current_run().id})
                meanwhile()
                self._note("fenced")
        except RunDisplaced:
            self._note("refused")
            raise

    def hold_then_write(self, number):
        self.hold(number)
        self.write(number)

    def hold_inside_fence(self, number):
        self._let_pass_end()
        self.write(number, lambda: self.hold(number))

    def leave_fence_open(self, number):
        """The transaction outlives the callback, until the gate opens."""
        connection = sa.create_engine(self._url, poolclass=sa.NullPool).connect()
        current_run().fence(connection)
        threading.Thread(target=lambda: (self.wait_for_gate(number), connection.close())).start()
        self._note("holding", number=number)

    def hog(self, number):
        """Keeps the GIL until the gate, a pipe, is opened."""
        self._let_pass_end()
        pipe = os.open(self._directory / f"pipe-{number}", os.O_RDWR)
        # A heartbeat that is caught halfway would keep SQLite's one write lock.
        with services_of(self._cron).guard.holder().connection().mutex:
            self._note("holding", number=number)
            ctypes.PyDLL(None).read(pipe, ctypes.create_string_buffer(1), 1)
        os.close(pipe)
        self.write(number)

    def fork(self, number):
        """The child uses the scheduler only if it had no fork handlers, and lives until the gate `child` opens."""
        _fork_outside_the_run(lambda: self._outlive(lambda: None))
        self.hold(number)

    def fork_and_die(self, number):
        _fork_outside_the_run(lambda: self._outlive(lambda: None))
        self.die(number)

    def fork_like_uwsgi(self, number):
        tampering.skip_fork_handlers()
        _fork_outside_the_run(lambda: self._outlive(self._cron.runs))
        self.hold(number)

    def fork_and_close(self, number):
        if (child := os.fork()) == 0:
            try:
                self._cron.runs()
                self._cron.close()
                self._journal.note("child")
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        self.hold(number)

    def vanish(self, number):
        """As a host whose cable is pulled: its sockets stay open, and not even its kernel answers."""
        self._let_pass_end()
        drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))
        with services_of(self._cron).guard.holder().connection().mutex:
            for descriptor in map(int, os.listdir("/proc/self/fd")):
                with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:
                    if stat.S_ISSOCK(os.stat(f"/proc/self/fd/{descriptor}").st_mode):
                        own = stack.enter_context(socket.socket(fileno=os.dup(descriptor)))
                        program = struct.pack("HP", 1, ctypes.addressof(drop_all))
                        own.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, program)
            self._note("holding", number=number)
            os.kill(os.getpid(), signal.SIGSTOP)
            self.wait_for_gate(number)

    def _let_pass_end(self):
        """Or the pass that began this run might be silenced in the middle of a write."""
        while not self._journal.find("pass", pid=os.getpid()):
            time.sleep(0.02)

    def _outlive(self, first):
        try:
            first()
            self._journal.note("child")
            self.wait_for_gate("child")
        finally:
            os._exit(0)

    def _note(self, kind, **fields):
        self._journal.note(kind, run=current_run().id, **fields)
