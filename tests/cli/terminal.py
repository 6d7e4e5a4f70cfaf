"""A process on a terminal of its own."""

import contextlib
import os
import sys

from tests.support.waiting import wait_until

_LOGIN = "import os, sys; os.login_tty(os.open(sys.argv[1], os.O_RDWR)); os.execvp(sys.argv[2], sys.argv[2:])"


class Terminal:
    def __init__(self, spawn, argv):
        self._master, self._slave = os.openpty()
        os.set_blocking(self._master, False)
        self._seen = b""
        login = [sys.executable, "-c", _LOGIN, os.ttyname(self._slave), *argv]
        self.process = spawn(login, env={"TERM": "xterm", "COLUMNS": 100})

    def type(self, text):
        os.write(self._master, text.encode())

    def screen(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                self._seen += os.read(self._master, 65536)
        return self._seen.decode(errors="replace")

    def wait_for(self, text):
        wait_until(lambda: text in self.screen(), message=self.screen)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        os.close(self._slave)
        os.close(self._master)
